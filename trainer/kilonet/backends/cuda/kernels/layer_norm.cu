// Layer norm over each pixel's channels: y = xhat * scale + bias, where xhat = (x - mean) * inverse_std.
//
// Tensors are N,H,W,C Operands, but x and dx are X_TYPE. `scale` and `bias` are float32, and null if absent. A team
// of `lanes` neighbouring threads holds one pixel in registers, VECS 16-byte-aligned Vecs to a thread, so each tensor
// is read once. Sums are float32, in an order that the shape fixes. reductions.cu finishes dscale and dbias. All
// outputs are overwritten.
#include "channel_reduce.cuh"
#include "fused_pointwise.cuh"

#define FOR_EACH_VEC(v) _Pragma("unroll") for (int v = 0; v < VECS; ++v)

// One thread's share of a pixel.
using Share = Vec[VECS];
using FetchedShare = FusedPointwise::Fetched[VECS];

struct Pixel {
    int offset;
    bool exists;
};

// Maps threads to pixels and channels. A block takes `part_pixels` pixels, the same number for each of its teams.
struct PixelTiling {
    int pixels, channels, stored_channels;
    int lanes;  // a power of two
    int part_pixels;

    DEVICE int teams() const { return THREADS / lanes; }
    DEVICE int channel(int v) const { return (v * lanes + (threadIdx.x & (lanes - 1))) * VEC_SIZE; }
    DEVICE bool is_stored(int v) const { return channel(v) < stored_channels; }

    DEVICE Vec without_padding(int v, Vec values) const {
        if (channel(v) + VEC_SIZE > channels) FOR_EACH_IN_VEC(i) if (channel(v) + i >= channels) values[i] = 0.0f;
        return values;
    }

    // The team's pixel, when the block's teams take those from `first` on. A team for which none is left must still
    // take part in `sum`, so it reads the last pixel again.
    DEVICE Pixel pixel_from(int first) const {
        const int pixel = first + threadIdx.x / lanes;
        return {min(pixel, pixels - 1) * stored_channels, pixel < pixels};
    }

    template <typename T>
    DEVICE void read(Share& share, const T* pixel) const {
        if constexpr (sizeof(T) == sizeof(float)) {
            FOR_EACH_VEC(v) share[v] = is_stored(v) ? load(pixel + channel(v)) : Vec{};
        } else {
            RawVec raw[VECS] = {};
            FOR_EACH_VEC(v) if (is_stored(v)) raw[v] = load_raw(pixel + channel(v));
            FOR_EACH_VEC(v) share[v] = raw[v].unpack();
        }
    }

    DEVICE void fetch(FetchedShare& fetched, const FusedPointwise& fused, int offset) const {
        FOR_EACH_VEC(v) if (is_stored(v)) fetched[v] = fused.fetch(offset + channel(v));
    }

    // Replaces the share by the first output of the fused pointwise ops, which store all their outputs.
    DEVICE void apply(Share& share, const FusedPointwise& fused, const FetchedShare& fetched, int offset,
                      Vec* sums = nullptr) const {
        FOR_EACH_VEC(v) {
            if (is_stored(v)) share[v] = fused.apply(share[v], fetched[v], offset + channel(v), sums ? sums + v : sums);
        }
    }

    template <typename T>
    DEVICE void write(T* pixel, const Share& share) const {
        FOR_EACH_VEC(v) if (is_stored(v)) store(pixel + channel(v), without_padding(v, share[v]));
    }

    DEVICE Vec parameter(const float* values, int v, float absent) const {
        if (values && is_stored(v)) return load(values + channel(v));
        return {{absent, absent, absent, absent, absent, absent, absent, absent}};
    }

    // The sum over the team, for each of its threads. All threads of the block must call it.
    DEVICE float sum(float value) const {
        for (int mask = min(lanes, WARP) / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
        if (lanes <= WARP) return value;
        float* by_warp = shared_memory<float>();
        if (lane_index() == 0) by_warp[threadIdx.x / WARP] = value;
        __syncthreads();
        const int first_warp = (threadIdx.x & ~(lanes - 1)) / WARP;
        float total = 0.0f;
        for (int warp = 0; warp < lanes / WARP; ++warp) total += by_warp[first_warp + warp];
        __syncthreads();
        return total;
    }

    DEVICE float mean(float value) const { return sum(value) / channels; }

    // Turns x into xhat, and returns inverse_std. The variance is summed about the mean, so that a large mean cannot
    // cancel it.
    DEVICE float normalize(Share& x, float epsilon) const {
        float total = 0.0f, squares = 0.0f;
        FOR_EACH_VEC(v) FOR_EACH_IN_VEC(i) total += x[v][i];
        const float centre = mean(total);
        FOR_EACH_VEC(v) {
            FOR_EACH_IN_VEC(i) x[v][i] -= centre;
            x[v] = without_padding(v, x[v]);
            FOR_EACH_IN_VEC(i) squares = fmaf(x[v][i], x[v][i], squares);
        }
        const float inverse_std = 1.0f / sqrtf(mean(squares) + epsilon);
        FOR_EACH_VEC(v) FOR_EACH_IN_VEC(i) x[v][i] *= inverse_std;
        return inverse_std;
    }

    // Adds up the teams' shares, and stores them as the block's part of a sum. All threads of the block must call it.
    DEVICE void put_total(const Partials& partials, int which, const Share& share) const {
        const int width = lanes * VEC_SIZE;
        FOR_EACH_VEC(v) {
            const float* staged = stage_in_shared(0, share[v]);
            for (int c = threadIdx.x; c < min(width, stored_channels - v * width); c += THREADS) {
                float total = 0.0f;
                for (int index = c; index < THREADS * VEC_SIZE; index += width) total += staged[index];
                *partials.at(which, blockIdx.x, v * width + c) = total;
            }
            __syncthreads();
        }
    }
};

// Each team takes one pixel. With a `residual`, that computes and stores x, which is then null here.
KERNEL(THREADS) layer_norm_forward(const X_TYPE* x, FusedPointwise residual, const float* scale, const float* bias,
                                   Operand* y, float epsilon, PixelTiling tiling) {
    const auto [offset, exists] = tiling.pixel_from(blockIdx.x * tiling.teams());
    Share values = {};
    if constexpr (HAS_FUSED_POINTWISE) {
        FetchedShare fetched = {};
        tiling.fetch(fetched, residual, offset);
        if (exists) tiling.apply(values, residual, fetched, offset);
    } else {
        tiling.read(values, x + offset);
    }
    tiling.normalize(values, epsilon);
    FOR_EACH_VEC(v) {
        const Vec scales = tiling.parameter(scale, v, 1.0f), biases = tiling.parameter(bias, v, 0.0f);
        FOR_EACH_IN_VEC(i) values[v][i] = fmaf(values[v][i], scales[i], biases[i]);
    }
    if (exists) tiling.write(y + offset, values);
}

// dx = inverse_std * (g - mean(g) - xhat * mean(g * xhat)), with g = dy * scale. It is also stage one of dscale, which
// is sum 0 of `partials`, and of dbias, which is sum 1. Either `dx` or `partials.values` may be null. An
// `epilogue` takes the place of dx, and its channel sum is sum 2.
KERNEL(THREADS) layer_norm_backward(const X_TYPE* x, const Operand* dy, const float* scale, X_TYPE* dx,
                                    FusedPointwise epilogue, float epsilon, Partials partials, PixelTiling tiling) {
    Share dscale = {}, dbias = {}, epilogue_sum = {};
    const int start = blockIdx.x * tiling.part_pixels, end = min(start + tiling.part_pixels, tiling.pixels);
#pragma unroll 1
    for (int first = start; first < end; first += tiling.teams()) {
        const auto [offset, exists] = tiling.pixel_from(first);
        Share xhat, g;
        FetchedShare fetched = {};
        tiling.fetch(fetched, epilogue, offset), tiling.read(xhat, x + offset), tiling.read(g, dy + offset);
        const float inverse_std = tiling.normalize(xhat, epsilon);
        float sum_g = 0.0f, sum_g_xhat = 0.0f;
        FOR_EACH_VEC(v) {
            const Vec scales = tiling.parameter(scale, v, 1.0f);
            FOR_EACH_IN_VEC(i) {
                if (exists) dscale[v][i] = fmaf(g[v][i], xhat[v][i], dscale[v][i]), dbias[v][i] += g[v][i];
                g[v][i] *= scales[i];
                sum_g += g[v][i], sum_g_xhat = fmaf(g[v][i], xhat[v][i], sum_g_xhat);
            }
        }
        const float mean_g = tiling.mean(sum_g), mean_g_xhat = tiling.mean(sum_g_xhat);
        FOR_EACH_VEC(v) FOR_EACH_IN_VEC(i) g[v][i] = inverse_std * (g[v][i] - mean_g - xhat[v][i] * mean_g_xhat);
        if (HAS_FUSED_POINTWISE && exists) tiling.apply(g, epilogue, fetched, offset, epilogue_sum);
        if (!HAS_FUSED_POINTWISE && dx && exists) tiling.write(dx + offset, g);
    }
    if (partials.values) tiling.put_total(partials, 0, dscale), tiling.put_total(partials, 1, dbias);
    if (FUSED_SUMS) tiling.put_total(partials, 2, epilogue_sum);
}
