// The weight gradient (wgrad) of a convolution: dW = dy^T im2col(prologue(x)), with split-K over the pixels. With BIAS
// it also sums dy over the pixels. gemm.cuh describes the layout, dtypes and thread mapping.
#include "gemm.cuh"
#include "gradient_buffer.cuh"
#include "norm_backward_finish.cuh"

// If `splits` is null, there is one split, which is accumulated into dweight and dbias. Otherwise each overwrites its
// own float32 values there, `weights` and then `biases` of them, and split_k.cuh adds those.
struct Gradients {
    Gradient dweight, dbias;
    float* splits;
    int split_count, weights, biases;
    GradAccumulator accumulate;

    template <int N>
    DEVICE void put(Gradient target, int start_in_split, int offset, const Floats<N>& values) const {
        if (splits) {
            store(splits + blockIdx.z * (weights + biases) + start_in_split + offset, values);
        } else {
            accumulate(target, offset, values);
        }
    }
};

struct BiasGradient {
    const Gradients& gradients;
    int first_filter, end_filter;

    static constexpr bool ARE_WANTED = BIAS;

    DEVICE void put(int row, float sum) const {
        if (BIAS && first_filter + row < end_filter) {
            gradients.put(gradients.dbias, gradients.weights, first_filter + row, Floats<1>{{sum}});
        }
    }
};

// blockIdx.z selects the split, of `split_pixels` pixels. Any blocks after the splits' run `guest` instead, which is
// independent work that would leave most of the GPU idle in a launch of its own.
KERNEL(THREADS) conv_backward_weights(NormBackwardFinish guest, const Operand* x, Normalization norm, const Operand* dy,
                                      Gradients gradients, Windows windows, Channels filters, int split_pixels,
                                      FastDivmod tiles_across) {
    if (const int past = blockIdx.z - gradients.split_count; past >= 0) {
        return guest.run((past * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x);
    }
    const auto [down, across] = tiles_across.divmod(blockIdx.x);
    const int first_pixel = blockIdx.z * split_pixels;
    windows.count = min(first_pixel + split_pixels, windows.count);
    const BlockWork work{down * TILE_ROWS, across * TILE_COLUMNS, first_pixel, windows.count};
    const DenseMatrix dy_matrix{{dy, windows.count, filters.count()}, filters.stored, filters.first()};
    const int first_filter = filters.first() + work.first_row;
    gemm_mainloop<KAxis::ROWS, KAxis::ROWS>(dy_matrix, Im2colMatrix<PROLOGUE>(x, windows, blockIdx.y, norm), work,
                                            BiasGradient{gradients, first_filter, filters.first() + filters.count()});

    const ResultTile result(work, filters.count(), windows.size);
    if (!result.has_column()) return;
    result.for_each_run([&](int run) {
#pragma unroll
        for (int i = 0; i < RUN_ROWS; ++i) {
            const int offset = (first_filter + run + i) * windows.size + result.column();
            if (run + i < result.rows) gradients.put(gradients.dweight, 0, offset, result.vec(run + i));
        }
    });
}
