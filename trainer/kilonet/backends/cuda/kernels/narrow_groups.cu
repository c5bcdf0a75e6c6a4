// Direct convolution for groups of GROUP_WIDTH (1, 2 or 4) channels and as many filters, including depthwise. Such
// groups would leave a GEMM tile nearly empty.
//
// A Vec holds whole groups, so a thread computes a Vec of outputs from the same Vec of each tap's input pixel. Threads
// map to pixels and channels by ChannelTiling (channel_reduce.cuh). Activations are N,H,W,C Operands, weights are
// [filter][r][s][GROUP_WIDTH] with no padding, and sums are float32. A member is a channel's index in its group.
#include "activation.cuh"
#include "channel_reduce.cuh"
#include "conv_axis.cuh"

static_assert(VEC_SIZE % GROUP_WIDTH == 0, "a Vec must hold whole groups");

// Converts between a tensor's flat pixel indices and (image, y, x).
struct Image {
    FastDivmod height, width;

    struct Position {
        int image, y, x;
    };

    DEVICE Position locate(int pixel) const {
        const auto [line, x] = width.divmod(pixel);
        const auto [image, y] = height.divmod(line);
        return {image, y, x};
    }

    DEVICE bool contains(int y, int x) const { return y >= 0 && y < height.value && x >= 0 && x < width.value; }
    DEVICE int pixel(int image, int y, int x) const { return (image * height.value + y) * width.value + x; }
};

struct Geometry {
    Image input, output;
    int filters;
    ConvAxis rows, columns;

    DEVICE int taps() const { return rows.kernel * columns.kernel; }
};

// Returns the value of member j of the group that `channel` belongs to.
DEVICE float of_member(const Vec& values, int channel, int j) {
    return values[channel / GROUP_WIDTH * GROUP_WIDTH + j];
}

// The block's weights in shared memory, as [tap][member][half of a Vec][lane][4], which avoids bank conflicts.
struct StagedWeights {
    int lanes, lane;

    // In the forward pass, a thread's channel is a filter and the member is its input channel. In backward they swap.
    DEVICE StagedWeights(const Operand* weight, const Geometry& geometry, const ChannelTiling& tiling, bool forward)
        : lanes(tiling.lanes), lane(tiling.lane()) {
        const int width = lanes * VEC_SIZE;
        for (int index = threadIdx.x; index < geometry.taps() * GROUP_WIDTH * width; index += BLOCK) {
            const int tap = index / width / GROUP_WIDTH, member = index / width % GROUP_WIDTH;
            const int channel =
                blockIdx.y * width + index / 4 % lanes * VEC_SIZE + index / (4 * lanes) % 2 * 4 + index % 4;
            const int own_member = channel % GROUP_WIDTH, filter = forward ? channel : channel - own_member + member;
            const int offset = (filter * geometry.taps() + tap) * GROUP_WIDTH + (forward ? member : own_member);
            shared_memory<float>()[index] = filter < geometry.filters ? load_scalar(weight + offset) : 0.0f;
        }
        __syncthreads();
    }

    DEVICE void accumulate(Vec& sums, int tap, const Vec& values) const {
#pragma unroll
        for (int j = 0; j < GROUP_WIDTH; ++j) {
            const float* low = shared_memory<float>() + (tap * GROUP_WIDTH + j) * lanes * VEC_SIZE + 4 * lane;
            const Vec weights = load_halves(low, low + 4 * lanes);
            FOR_EACH_IN_VEC(i) sums[i] += weights[i] * of_member(values, i, j);
        }
    }
};

// Overwrites y and `pre_activation`. That and `bias` may be null.
KERNEL(BLOCK) narrow_conv_forward(const Operand* x, const Operand* weight, const float* bias, Operand* pre_activation,
                                  Operand* y, Geometry geometry, ChannelTiling tiling) {
    const StagedWeights weights(weight, geometry, tiling, true);
    if (!tiling.has_channel()) return;
    const int channel = tiling.channel();
    const Vec thread_bias = bias ? load(bias + channel) : Vec{};
    tiling.for_each_vec([&](int pixel, int offset) {
        const auto [image, row, column] = geometry.output.locate(pixel);
        const ConvAxis &rows = geometry.rows, &columns = geometry.columns;
        const int first_r = rows.taps_below(row, 0), end_r = rows.taps_below(row, geometry.input.height.value);
        const int first_s = columns.taps_below(column, 0);
        const int end_s = columns.taps_below(column, geometry.input.width.value);
        Vec sums = thread_bias;
        for (int r = first_r; r < end_r; ++r) {
#pragma unroll 3
            for (int s = first_s; s < end_s; ++s) {
                const int source = geometry.input.pixel(image, rows.input(row, r), columns.input(column, s));
                weights.accumulate(sums, r * columns.kernel + s, load(x + source * tiling.channels + channel));
            }
        }
        store(y + offset, activate(sums, pre_activation, offset));
    });
}

// Overwrites dx, and visits only the taps that reach a pixel. `addend` may be null.
KERNEL(BLOCK) narrow_conv_backward_input(const Operand* dy, const Operand* weight, const Operand* addend, Operand* dx,
                                         Geometry geometry, ChannelTiling tiling) {
    const StagedWeights weights(weight, geometry, tiling, false);
    if (!tiling.has_channel()) return;
    const int channel = tiling.channel();
    tiling.for_each_vec([&](int pixel, int offset) {
        const auto [image, y, x] = geometry.input.locate(pixel);
        const ConvAxis &rows = geometry.rows, &columns = geometry.columns;
        const ConvAxis::Taps down = rows.reaching(y), across = columns.reaching(x);
        Vec sums = addend ? load(addend + offset) : Vec{};
        for (int i = 0; i < down.count; ++i) {
            const int r = down.first + i * rows.period.value, row = down.output - i * rows.output_step;
#pragma unroll 1
            for (int j = 0; j < across.count; ++j) {
                const int s = across.first + j * columns.period.value, column = across.output - j * columns.output_step;
                if (!geometry.output.contains(row, column)) continue;
                const int source = geometry.output.pixel(image, row, column) * tiling.channels + channel;
                weights.accumulate(sums, r * columns.kernel + s, load(dy + source));
            }
        }
        store(dx + offset, sums);
    });
}

// Stage one of the weight gradient. blockIdx.z is the tap. Overwrites `partials` with a sum for each tap and member,
// which add_channel_totals finishes.
KERNEL(BLOCK) narrow_conv_backward_weights(const Operand* x, const Operand* dy, Partials partials, Geometry geometry,
                                           ChannelTiling tiling) {
    const int r = blockIdx.z / geometry.columns.kernel, s = blockIdx.z % geometry.columns.kernel;
    const int channel = tiling.channel();
    Vec sums[GROUP_WIDTH] = {};
    if (tiling.has_channel()) {
        tiling.for_each_vec([&](int pixel, int offset) {
            const auto [image, row, column] = geometry.output.locate(pixel);
            const int input_y = geometry.rows.input(row, r), input_x = geometry.columns.input(column, s);
            if (!geometry.input.contains(input_y, input_x)) return;
            const Vec gradient = load(dy + offset);
            const Vec values = load(x + geometry.input.pixel(image, input_y, input_x) * tiling.channels + channel);
#pragma unroll
            for (int j = 0; j < GROUP_WIDTH; ++j) {
                FOR_EACH_IN_VEC(i) sums[j][i] += gradient[i] * of_member(values, i, j);
            }
        });
    }
#pragma unroll
    for (int j = 0; j < GROUP_WIDTH; ++j) tiling.put_total(partials, blockIdx.z * GROUP_WIDTH + j, j, sums[j]);
}
