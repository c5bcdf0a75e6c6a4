// The weight gradient (wgrad) of a convolution: dW = dy^T im2col(prologue(x)), with split-K over the pixels. gemm.cuh
// describes the layout, dtypes and thread mapping.
#include "gemm.cuh"
#include "gradient_buffer.cuh"

// blockIdx.z selects the split, of `split_pixels` pixels. If `partial` is null, there is one split, which is
// accumulated into `dweight`. Otherwise each split overwrites its own float32 dW in `partial`, and reductions.cu adds
// those.
KERNEL(THREADS) conv_backward_weights(const Operand* x, Normalization norm, const Operand* dy, GradValue* dweight,
                                      float* partial, GradAccumulator accumulate, Windows windows, Channels filters,
                                      int split_pixels, FastDivmod tiles_across) {
    const auto [down, across] = tiles_across.divmod(blockIdx.x);
    const int first_pixel = blockIdx.z * split_pixels;
    const BlockWork work{down * TILE_ROWS, across * TILE_COLUMNS, first_pixel,
                         min(first_pixel + split_pixels, windows.count)};
    const DenseMatrix gradients{{dy + filters.first(), windows.count, filters.per_group},
                                static_cast<unsigned>(filters.stored)};
    gemm_mainloop<KAxis::ROWS, KAxis::ROWS>(gradients, Im2colMatrix<PROLOGUE>(x, windows, blockIdx.y, norm), work);

    const auto put = [&](int filter, int entry, const auto& acc) {
        const int offset = ((blockIdx.z * gridDim.y + blockIdx.y) * filters.per_group + filter) * windows.size + entry;
        if (partial) {
            store(partial + offset, acc);
        } else {
            accumulate(dweight + offset, acc);
        }
    };
    const ResultTile result(work, filters.per_group, windows.size);
    if (uses_scalar_epilogue()) {
        result.for_each_scalar([&](int filter, int entry, float sum) { put(filter, entry, Floats<1>{{sum}}); });
    } else if (result.has_column()) {
        result.for_each_run([&](int run) {
            FOR_EACH_IN_RUN(i) {
                if (run + i < result.rows) put(result.first_row + run + i, result.column(), result.vec(run + i));
            }
        });
    }
}
