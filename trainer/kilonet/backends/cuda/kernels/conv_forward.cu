// y = slopes(P(prologue(x)) W^T + bias), and batch norm's moments of each tile of y. gemm.cuh has the layout.
#include "channel_sums.cuh"
#include "gemm.cuh"

struct Output {
    Operand* y;
    const float* bias;  // may be null
    Channels filters;
    Slopes slopes;

    DEVICE Operand* at(int pixel, int column) const { return y + pixel * filters.stored + filters.first() + column; }

    DEVICE void write_values(const Result& result) const {
        result.for_each_value([&](int pixel, int column, float sum) {
            store_one(at(pixel, column), slopes.apply(bias ? sum + bias[filters.first() + column] : sum));
        });
    }

    DEVICE Pack finished(Pack sums, const Pack& own_bias) const {
        sums += own_bias;
        return as_stored(slopes.apply(sums));
    }

    // The sums are of y as stored, about the tile's first row: about zero, a large mean would cancel the variance.
    DEVICE void write_packs(const Result& result, bool sums) const {
        const Pack own_bias = bias ? load(bias + filters.first() + result.column()) : Pack{};
        const Pack origin = finished(result.pack(0), own_bias);
        result.for_each_run([&](int run) {
            Spread spread = {};
            FOR_EACH_IN_RUN(i) {
                if (run + i >= result.rows) continue;
                const Pack value = finished(result.pack(run + i), own_bias);
                store(at(result.first_row + run + i, result.column()), value);
                spread.add(value, origin);
            }
            if (sums) result.keep_sum(run, 0, spread.sum), result.keep_sum(run, 1, spread.square_sum);
        });
    }
};

// Overwrites y and, unless its values are null, `moments`, with one part for each row of tiles.
KERNEL(THREADS) conv_forward(const Operand* x, Normalization norm, const Operand* weight, Output output,
                             Partials moments, Windows windows, Divisor tiles_across) {
    const Channels filters = output.filters;
    const auto [down, across] = tiles_across.divide(blockIdx.x);
    const Work work{down * TILE_ROWS, across * TILE_COLUMNS, 0, windows.size};
    const PatchMatrix<PROLOGUE> patches(x, windows, blockIdx.y, norm);
    const DenseMatrix weights{{weight + filters.first() * windows.size, filters.per_group, windows.size},
                              static_cast<unsigned>(windows.size)};
    multiply_tile<Depth::COLUMNS, Depth::COLUMNS>(patches, weights, work);

    const Result result(work, windows.count, filters.to_write());
    if (goes_by_value()) return output.write_values(result);
    if (result.has_column()) output.write_packs(result, moments.values);
    if (moments.values && result.finish_runs()) {
        const int column = result.summed_column();
        const float bias = output.bias ? output.bias[work.first_column + column] : 0.0f;
        const float origin = output.finished({{*result_at(0, column)}}, {{bias}})[0];
        moments.put_moments(down, work.first_column + column, result.rows, origin, result.total(0), result.total(1));
    }
}
