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

// The shapes of dx, and of the addend, which has a pixel for every `addend_stride` of dx's.
struct Destination {
    int height, width;
    FastDivmod addend_stride;
    int addend_height, addend_width;
    Channels channels;
};

// Writes a tile of one phase, whose pixels lie `stride` apart from `first` on.
struct PhaseWriter {
    const InputGradient& output;
    const Destination& shape;
    const Windows& windows;
    Pixel stride, first;

    // Maps an element of the GEMM's output to offsets in dx and the addend. All phases use the largest phase's grid, so
    // the last row or column of a smaller phase maps to NOWHERE.
    DEVICE InputGradient::Fetched fetch(int row, int channel) const {
        if (DENSE) {
            const int offset = row < windows.count ? row * shape.channels.stored + channel : NOWHERE;
            return output.fetch(offset, offset);
        }
        const auto [line, j] = windows.columns.divmod(row);
        const auto [image, i] = windows.rows.divmod(line);
        const int y = first.y + i * stride.y, x = first.x + j * stride.x;
        const bool exists = row < windows.count && y < shape.height && x < shape.width;
        const auto [addend_y, y_between] = shape.addend_stride.divmod(y);
        const auto [addend_x, x_between] = shape.addend_stride.divmod(x);
        const bool adds = exists && y_between == 0 && x_between == 0;
        const int pixel = (image * shape.height + y) * shape.width + x;
        const int addend_pixel = (image * shape.addend_height + addend_y) * shape.addend_width + addend_x;
        return output.fetch(exists ? pixel * shape.channels.stored + channel : NOWHERE,
                            adds ? addend_pixel * shape.channels.stored + channel : NOWHERE);
    }

    DEVICE void write(const ResultTile& result) const {
        const int channel = shape.channels.first() + result.column();
        const InputGradient::Constants constants = output.at(channel);
        result.for_each_run([&](int run) {
            NormSums sums = {};
            InputGradient::Fetched fetched[PREFETCH];
            FOR_EACH_IN_RUN(i) {
                if (i % PREFETCH == 0) {
#pragma unroll
                    for (int next = 0; next < PREFETCH; ++next) {
                        fetched[next] = fetch(result.first_row + run + i + next, channel);
                    }
                }
                const InputGradient::Fetched& inputs = fetched[i % PREFETCH];
                if (inputs.offset != NOWHERE) output.write(result.vec(run + i), inputs, constants, sums);
            }
            if (output.sum_count() > 0) result.save_sum(run, 0, sums.g);
            if (output.sum_count() > 1) result.save_sum(run, 1, sums.gx);
            if (output.sum_count() > 2) result.save_sum(run, 2, sums.shortcut_gx);
        });
    }
};

// Overwrites dx and, if there are any, `sums`, with one part for each row of tiles. `windows` runs backward
// over dy, and the kernel sets its origin and taps for the block's phase. A phase with no taps still writes its pixels.
KERNEL(THREADS) conv_backward_input(const Operand* dy, const Operand* weight, InputGradient output, Destination shape,
                                    Partials sums, Windows windows, Phases phases, FastDivmod tiles_across) {
    const auto [part, across] = tiles_across.divmod(blockIdx.x);
    const auto [down, phase] = phases.count.divmod(part);
    const auto [top, left] = phases.across.divmod(phase);
    const ConvAxis::Taps rows = phases.rows.reaching(top), columns = phases.columns.reaching(left);
    windows.origin = {rows.output, columns.output};
    windows.taps_across =
        columns.count == phases.more_taps_across.value ? phases.more_taps_across : phases.fewer_taps_across;
    windows.size = rows.count * columns.count * windows.channels.value;

    const int column_step = shape.channels.per_group;
    const int row_step = phases.columns.kernel * column_step, filter_step = phases.rows.kernel * row_step;
    const PhaseTaps taps{rows.first * row_step + columns.first * column_step, phases.rows.period.value * row_step,
                         phases.columns.period.value * column_step, filter_step};
    const Operand* group_weight = weight + blockIdx.y * windows.channels.value * filter_step;
    const PhaseWeights weights{{group_weight, windows.size, column_step}, windows.taps_across, windows.channels, taps};
    const BlockWork work{down * TILE_ROWS, across * TILE_COLUMNS, 0, windows.size};
    gemm_mainloop<KAxis::COLUMNS, KAxis::ROWS>(Im2colMatrix<false>(dy, windows, blockIdx.y, {}), weights, work);

    const ResultTile result(work, windows.count, shape.channels.count());
    const PhaseWriter writer{output, shape, windows, {phases.rows.stride, phases.columns.stride}, {top, left}};
    if (result.has_column()) writer.write(result);
    if (output.sum_count() && result.finish_runs()) {
        const int channel = shape.channels.first() + work.first_column + result.summed_column();
        for (int which = 0; which < output.sum_count(); ++which) {
            *sums.at(which, part, channel) = result.total(which);
        }
    }
}
