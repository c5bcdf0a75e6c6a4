// The forward pass (fprop) of a convolution: y = epilogue(activation(im2col(prologue(x)) W^T + bias)). It can also
// compute batch norm's moments over each tile of y. gemm.cuh describes the layout, dtypes and thread mapping.
#include "channel_reduce.cuh"
#include "conv_output.cuh"
#include "gemm.cuh"

// The statistics are of y after rounding, shifted by the tile's first row so that a large mean cannot cancel the
// variance. A row past the end takes the first's place, and so adds zero.
DEVICE void write_tile(const ResultTile& result, const ConvOutput& output, Channels filters, bool with_moments) {
    const int channel = filters.first() + result.column();
    const auto offset = [&](int row) { return (result.first_row + row) * filters.stored + channel; };
    const auto fetch = [&](int row) { return output.epilogue.fetch(offset(min(row, result.rows - 1))); };
    const Vec biases = output.bias_at(channel), origin = output.activated(result.vec(0), biases).unpack();
    result.for_each_run([&](int run) {
        RawVec values[RUN_ROWS];
        for_each_in_run<PREFETCH>(run, fetch, [&](int row, const FusedPointwise::Fetched& fetched) {
            const bool exists = row < result.rows;
            values[row - run] = output.write(result.vec(exists ? row : 0), biases, fetched, offset(row), exists);
        });
        if (!with_moments) return;
        ShiftedSums shifted = ShiftedSums::of(values[0].unpack(), origin);
#pragma unroll
        for (int i = 1; i < RUN_ROWS; ++i) shifted.add(values[i].unpack(), origin);
        result.save_sum(run, 0, shifted.sum), result.save_sum(run, 1, shifted.square_sum);
    });
}

// Overwrites the outputs and, unless `moments.values` is null, `moments`, with one part for each row of tiles.
KERNEL(THREADS) conv_forward(const Operand* x, Normalization norm, const Operand* weight, ConvOutput output,
                             Channels filters, Partials moments, Windows windows, FastDivmod tiles_across) {
    const auto [down, across] = tiles_across.divmod(blockIdx.x);
    const BlockWork work{down * TILE_ROWS, across * TILE_COLUMNS, 0, windows.size};
    const Im2colMatrix<PROLOGUE> patches(x, windows, blockIdx.y, norm);
    const DenseMatrix weights{{weight, filters.per_group, windows.size}, windows.size, filters.first() * windows.size};
    gemm_mainloop<KAxis::COLUMNS, KAxis::COLUMNS>(patches, weights, work);

    const ResultTile result(work, windows.count, filters.count());
    const bool with_moments = !HAS_FUSED_POINTWISE && moments.values;
    if (result.has_column()) write_tile(result, output, filters, with_moments);
    if (with_moments && result.finish_runs()) {
        const int column = result.summed_column(), channel = filters.first() + work.first_column + column;
        const float origin = output.activated_at(channel, *result_at(0, column));
        moments.put_moments(down, channel, result.rows, origin, result.total(0), result.total(1));
    }
}
