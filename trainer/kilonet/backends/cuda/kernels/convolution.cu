// Convolution as three implicit GEMMs. With P(t) the patch matrix of a tensor t:
//
//   forward           y  = P(x) W^T     pixels  x filters,  summed over taps and channels
//   input gradient    dx = P(dy) W      pixels  x channels, summed over taps and filters
//   weight gradient   dW = dy^T P(x)    filters x taps and channels, summed over pixels
//
// Weights are K,R,S,C. blockIdx.x is the output tile, columns first so that neighbours share rows in L2;
// blockIdx.y is the group. The launcher sets the tile's shape, and whether it runs on tensor cores, by defines.
#include "matrices.cuh"
#include "sums.cuh"
#if TENSOR_CORES
#include "gemm_tensor_core.cuh"
#else
#include "gemm_plain.cuh"
#endif

DEVICE Work own_work(Divisor tiles_across, int first_depth, int end_depth) {
    const auto [down, across] = tiles_across.divide(blockIdx.x);
    return {down * TILE_ROWS, across * TILE_COLUMNS, first_depth, end_depth};
}

// The channels of an activation, shared between the groups.
struct Channels {
    int per_group, stored;

    DEVICE int first() const { return blockIdx.y * per_group; }

    // The last group also writes the padding. Its sums there are zero, as they lie outside the weights.
    DEVICE int to_write() const { return blockIdx.y + 1 == gridDim.y ? stored - first() : per_group; }
};

struct ForwardOutput {
    int rows, columns;
    Operand* y;
    const float* bias;
    Channels filters;
    Slopes slopes;

    template <int N>
    DEVICE void put(int pixel, int column, Floats<N> sums) const {
        const int filter = filters.first() + column;
        if (bias) sums += load<N>(bias + filter);
#pragma unroll
        for (int i = 0; i < N; ++i) sums[i] = slopes.apply(sums[i]);
        store(y + pixel * filters.stored + filter, sums);
    }
};

// Overwrites y. `bias` may be null.
KERNEL(THREADS) conv_forward(const Operand* x, const Operand* weight, const float* bias, Operand* y, Windows windows,
                             Channels filters, Slopes slopes, Divisor tiles_across) {
    const PatchMatrix patches(x, windows, blockIdx.y);
    const DenseMatrix weights{{weight + filters.first() * windows.size, filters.per_group, windows.size},
                              static_cast<unsigned>(windows.size)};
    const ForwardOutput output{windows.count, filters.to_write(), y, bias, filters, slopes};
    multiply_tile<Depth::COLUMNS, Depth::COLUMNS>(patches, weights, output, own_work(tiles_across, 0, windows.size));
}

// The input pixels at (top + i * stride, left + j * stride). The same taps reach all of them,
// so one launch for each phase multiplies no zeros and gathers each dx exactly once.
struct Phase {
    int height, width, stride, top, left;
};

struct InputGradientOutput {
    int rows, columns;
    Operand* dx;
    const Operand* addend;
    Divisor grid_rows, grid_columns;
    Phase phase;
    Channels channels;

    template <int N>
    DEVICE void put(int row, int column, Floats<N> sums) const {
        const auto [line, j] = grid_columns.divide(row);
        const auto [image, i] = grid_rows.divide(line);
        const int pixel = (image * phase.height + phase.top + i * phase.stride) * phase.width + phase.left + j * phase.stride;
        const int offset = pixel * channels.stored + channels.first() + column;
        if (addend) sums += load<N>(addend + offset);
        store(dx + offset, sums);
    }
};

// Overwrites one phase of dx. `windows` runs backward over dy, and `addend` may be null.
KERNEL(THREADS) conv_backward_input(const Operand* dy, const Operand* weight, const Operand* addend, Operand* dx,
                                    Windows windows, PhaseTaps taps, Phase phase, Channels channels,
                                    Divisor tiles_across) {
    const PatchMatrix patches(dy, windows, blockIdx.y);
    const Operand* group_weight = weight + blockIdx.y * windows.channels.value * taps.filter_step;
    const PhaseWeights weights{{group_weight, windows.size, channels.per_group}, windows.taps_across, windows.channels, taps};
    const InputGradientOutput output{windows.count, channels.to_write(), dx, addend, windows.rows, windows.columns, phase, channels};
    multiply_tile<Depth::COLUMNS, Depth::ROWS>(patches, weights, output, own_work(tiles_across, 0, windows.size));
}

struct WeightGradientOutput {
    int rows, columns;
    Sum* dweight;
    float* partial;
    Adder add_to_sums;

    template <int N>
    DEVICE void put(int filter, int entry, Floats<N> sums) const {
        const int offset = ((blockIdx.z * gridDim.y + blockIdx.y) * rows + filter) * columns + entry;
        if (partial) {
            store(partial + offset, sums);
        } else {
            add_to_sums(dweight + offset, sums);
        }
    }
};

// blockIdx.z takes `split_pixels` of the pixels. With one split, `partial` is null and `dweight` is added to.
// With more, `partial` holds a dW for each, which is overwritten and left for add_partial_sums.
KERNEL(THREADS) conv_backward_weights(const Operand* x, const Operand* dy, Sum* dweight, float* partial, Fixed* overflow,
                                      FixedPoint format, Windows windows, Channels filters, int split_pixels,
                                      Divisor tiles_across) {
    const DenseMatrix gradients{{dy + filters.first(), windows.count, filters.per_group}, static_cast<unsigned>(filters.stored)};
    const PatchMatrix patches(x, windows, blockIdx.y);
    const WeightGradientOutput output{filters.per_group, windows.size, dweight, partial, {overflow, format}};
    const int first_pixel = blockIdx.z * split_pixels;
    const Work work = own_work(tiles_across, first_pixel, min(first_pixel + split_pixels, windows.count));
    multiply_tile<Depth::ROWS, Depth::ROWS>(gradients, patches, output, work);
}
