// The forward pass (fprop) of a convolution: y = activation(im2col(prologue(x)) W^T + bias). The epilogue can also
// compute batch norm's moments over each tile of y. gemm.cuh describes the layout, dtypes and thread mapping.
#include "channel_reduce.cuh"
#include "gemm.cuh"

struct Output {
    Operand* y;
    Operand* pre_activation;  // may be null
    const float* bias;        // may be null
    Channels filters;

    DEVICE int offset(int pixel, int column) const { return pixel * filters.stored + filters.first() + column; }

    DEVICE void write_scalars(const ResultTile& result) const {
        result.for_each_scalar([&](int pixel, int column, float sum) {
            const Floats<1> z = {{bias ? sum + bias[filters.first() + column] : sum}};
            store(y + offset(pixel, column), activate(z, pre_activation, offset(pixel, column)));
        });
    }

    static DEVICE Vec finished(Vec acc, const Vec& thread_bias, Operand* pre_activation = nullptr, int offset = 0) {
        acc += thread_bias;
        return round_to_operand(activate(acc, pre_activation, offset));
    }

    // The statistics are of y after rounding, shifted by the tile's first row so that a large mean cannot cancel the
    // variance.
    DEVICE void write_vecs(const ResultTile& result, bool with_moments) const {
        const Vec thread_bias = bias ? load(bias + filters.first() + result.column()) : Vec{};
        const Vec origin = finished(result.vec(0), thread_bias);
        result.for_each_run([&](int run) {
            ShiftedSums shifted = {};
            FOR_EACH_IN_RUN(i) {
                if (run + i >= result.rows) continue;
                const int at = offset(result.first_row + run + i, result.column());
                const Vec value = finished(result.vec(run + i), thread_bias, pre_activation, at);
                store(y + at, value);
                shifted.add(value, origin);
            }
            if (with_moments) result.save_sum(run, 0, shifted.sum), result.save_sum(run, 1, shifted.square_sum);
        });
    }
};

// Overwrites the outputs and, unless `moments.values` is null, `moments`, with one part for each row of tiles.
KERNEL(THREADS) conv_forward(const Operand* x, Normalization norm, const Operand* weight, Output output,
                             Partials moments, Windows windows, FastDivmod tiles_across) {
    const Channels filters = output.filters;
    const auto [down, across] = tiles_across.divmod(blockIdx.x);
    const BlockWork work{down * TILE_ROWS, across * TILE_COLUMNS, 0, windows.size};
    const Im2colMatrix<PROLOGUE> patches(x, windows, blockIdx.y, norm);
    const DenseMatrix weights{{weight + filters.first() * windows.size, filters.per_group, windows.size},
                              static_cast<unsigned>(windows.size)};
    gemm_mainloop<KAxis::COLUMNS, KAxis::COLUMNS>(patches, weights, work);

    const ResultTile result(work, windows.count, filters.to_write());
    if (uses_scalar_epilogue()) return output.write_scalars(result);
    if (result.has_column()) output.write_vecs(result, moments.values);
    if (moments.values && result.finish_runs()) {
        const int column = result.summed_column();
        const float bias = output.bias ? output.bias[work.first_column + column] : 0.0f;
        const float origin = output.finished({{*result_at(0, column)}}, {{bias}})[0];
        moments.put_moments(down, work.first_column + column, result.rows, origin, result.total(0), result.total(1));
    }
}
