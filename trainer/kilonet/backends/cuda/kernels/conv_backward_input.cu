// The input gradient (dgrad) of a convolution: dx = (im2col(dy) W + addend) * the activation's slope. The epilogue can
// also compute batch norm's backward sums over each tile of dx. gemm.cuh describes the layout, dtypes and thread
// mapping.
//
// With a stride, the input pixels at (top + i * stride, left + j * stride) form one phase for each (top, left). The
// same filter taps reach all pixels of a phase, and a tile lies within one phase. So no zeros are multiplied, and each
// dx is written once. Consecutive blocks take the phases of the same pixels, and so share dy in L2.
#include "channel_reduce.cuh"
#include "conv_axis.cuh"
#include "gemm.cuh"
#include "input_gradient.cuh"

struct Phases {
    FastDivmod count, across;
    ConvAxis rows, columns;
    FastDivmod more_taps_across, fewer_taps_across;  // a phase with any taps has one of these numbers per row
};

// Leaves the block's tile of the phase that starts at `first` in shared memory.
DEVICE void multiply(const Operand* dy, const Operand* weight, Windows windows, const Phases& phases, Pixel first,
                     int group_channels, BlockWork work) {
    const ConvAxis::Taps rows = phases.rows.reaching(first.y), columns = phases.columns.reaching(first.x);
    windows.origin = {rows.output, columns.output};
    windows.taps_across =
        columns.count == phases.more_taps_across.value ? phases.more_taps_across : phases.fewer_taps_across;
    work.k_end = windows.size = (DENSE ? 1 : rows.count * columns.count) * windows.channels.value;
#if DENSE
    const DenseMatrix weights{{weight, windows.size, group_channels}, group_channels};
#else
    const int row_step = phases.columns.kernel * group_channels, filter_step = phases.rows.kernel * row_step;
    const int first_filter = blockIdx.y * windows.channels.value;
    const int first_tap = first_filter * filter_step + rows.first * row_step + columns.first * group_channels;
    const PhaseTaps taps{first_tap, phases.rows.period.value * row_step, phases.columns.period.value * group_channels,
                         filter_step};
    const PhaseWeights weights{{weight, windows.size, group_channels}, windows.taps_across, windows.channels, taps};
#endif
    gemm_mainloop<KAxis::COLUMNS, KAxis::ROWS>(Im2colMatrix<false>(dy, windows, blockIdx.y, {}), weights, work);
}

// The shapes of dx, and of the addend, which has a pixel for every `addend_stride` of dx's.
struct Destination {
    int height, width;
    FastDivmod addend_stride;
    int addend_height, addend_width;
    Channels channels;
};

// Where each row of the tile starts in dx and in the addend. A block finds that once, and not for each Vec, and keeps
// it in shared memory after the result.
struct RowOffsets {
    int dx[TILE_ROWS], addend[TILE_ROWS];

    static DEVICE RowOffsets& of_block() { return *reinterpret_cast<RowOffsets*>(result_at(TILE_ROWS, 0)); }

    // All threads must call this. The phase's pixels lie `stride` apart from `first` on. All phases use the largest
    // phase's grid, so the last row or column of a smaller phase maps to NOWHERE.
    DEVICE void fill(int first_row, const Windows& windows, const Destination& shape, Pixel first, Pixel stride) {
        if (threadIdx.x < TILE_ROWS) {
            const int row = first_row + threadIdx.x;
            const auto [line, j] = windows.columns.divmod(row);
            const auto [image, i] = windows.rows.divmod(line);
            const int y = first.y + i * stride.y, x = first.x + j * stride.x;
            const bool exists = row < windows.count && y < shape.height && x < shape.width;
            const auto [addend_y, y_between] = shape.addend_stride.divmod(y);
            const auto [addend_x, x_between] = shape.addend_stride.divmod(x);
            const bool adds = exists && y_between == 0 && x_between == 0;
            const int pixel = (image * shape.height + y) * shape.width + x;
            const int addend_pixel = (image * shape.addend_height + addend_y) * shape.addend_width + addend_x;
            dx[threadIdx.x] = exists ? pixel * shape.channels.stored : NOWHERE;
            addend[threadIdx.x] = adds ? addend_pixel * shape.channels.stored : NOWHERE;
        }
        __syncthreads();  // threads read the offsets that others wrote
    }
};

DEVICE void write_tile(const ResultTile& result, const InputGradient& output, const RowOffsets& offsets, int channel) {
    // A leaky ReLU leaves enough registers to have a whole run's loads in flight.
    constexpr int ROWS_AHEAD = TENSOR_CORES && NEEDS_ONLY_SIGN && !HAS_FUSED_POINTWISE ? RUN_ROWS : PREFETCH;
    const Affine affine = output.activation_gradient.norm.at(channel);
    const auto fetch = [&](int row) { return output.fetch(offsets.dx[row] + channel, offsets.addend[row] + channel); };
    result.for_each_run([&](int run) {
        NormSums sums = {};
        for_each_in_run<ROWS_AHEAD>(run, fetch, [&](int row, const InputGradient::Fetched& inputs) {
            if (inputs.offset >= 0) output.write(result.vec(row), inputs, affine, sums);
        });
        if (output.sum_count() > 0) result.save_sum(run, 0, sums.g);
        if (output.sum_count() > 1) result.save_sum(run, 1, sums.gx);
        if (output.sum_count() > 2) result.save_sum(run, 2, sums.shortcut_gx);
    });
}

// Overwrites dx and, if there are any, `sums`, with one part for each row of tiles. `windows` runs backward
// over dy, and the kernel sets its origin and taps for the block's phase. A phase with no taps still writes its pixels.
KERNEL(THREADS) conv_backward_input(const Operand* dy, const Operand* weight, InputGradient output, Destination shape,
                                    Partials sums, Windows windows, Phases phases, FastDivmod tiles_across) {
    const auto [part, across] = tiles_across.divmod(blockIdx.x);
    const auto [down, phase] = DENSE ? FastDivmod::Result{part, 0} : phases.count.divmod(part);
    const auto [top, left] = phases.across.divmod(phase);
    const BlockWork work{down * TILE_ROWS, across * TILE_COLUMNS};
    multiply(dy, weight, windows, phases, {top, left}, shape.channels.per_group, work);

    output.drop_absent_inputs();
    RowOffsets& offsets = RowOffsets::of_block();
    offsets.fill(work.first_row, windows, shape, {top, left}, {phases.rows.stride, phases.columns.stride});
    const ResultTile result(work, windows.count, shape.channels.count());
    if (result.has_column()) write_tile(result, output, offsets, shape.channels.first() + result.column());
    if (output.sum_count() && result.finish_runs()) {
        const int channel = shape.channels.first() + work.first_column + result.summed_column();
        output.put_totals(sums, part, channel, [&](int which) { return result.total(which); });
    }
}
