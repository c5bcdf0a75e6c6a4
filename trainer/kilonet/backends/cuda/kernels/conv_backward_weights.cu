// dW = dy^T P(prologue(x)). gemm.cuh has the layout.
#include "gemm.cuh"
#include "gradient_buffer.cuh"

// blockIdx.z takes `split_pixels` of the pixels. If `partial` is null, there is one split and `dweight` is added to.
// Otherwise `partial` holds a dW for each split, which is overwritten and left for a second kernel to add.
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

    const auto put = [&](int filter, int entry, const auto& sums) {
        const int offset = ((blockIdx.z * gridDim.y + blockIdx.y) * filters.per_group + filter) * windows.size + entry;
        if (partial) {
            store(partial + offset, sums);
        } else {
            accumulate(dweight + offset, sums);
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
