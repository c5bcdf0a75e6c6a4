// The input gradient (dgrad) of a convolution: dx = mask(im2col(dy) W + addend). The epilogue can also compute batch
// norm's backward sums over each tile of dx. gemm.cuh describes the layout, dtypes and thread mapping.
//
// With a stride, the input pixels at (top + i * stride, left + j * stride) form one phase for each (top, left). The
// same filter taps reach all pixels of a phase, and a tile lies within one phase. So no zeros are multiplied, and each
// dx is written once. Consecutive blocks take the phases of the same pixels, and so share dy in L2.
#include "channel_reduce.cuh"
#include "gemm.cuh"

struct Phases {
    FastDivmod count, across, stride;
    int pad, kernel_rows, kernel_columns;
    FastDivmod more_taps_across, fewer_taps_across;  // each phase has one of these two numbers of taps per row
};

// One phase along one axis: the inputs first, first + stride, ..., and the taps that reach them.
struct PhaseAxis {
    int first, first_tap, taps;
    int origin;  // the output from which the first tap reaches the first input; later taps come from earlier outputs

    DEVICE PhaseAxis(const Phases& phases, int first, int kernel) : first(first) {
        const auto [output, tap] = phases.stride.divmod(first + phases.pad);
        origin = output, first_tap = tap;
        taps = phases.stride.divmod(kernel - tap + phases.stride.value - 1).quotient;
    }
};

constexpr int NOWHERE = -1;

// The input of a batch norm whose backward sums the epilogue computes. x is null if there is no such batch norm.
struct NormInput {
    const Operand* x;
    const float* moments;

    DEVICE Vec mean(int channel) const { return x ? load(moments + channel) : Vec{}; }
    DEVICE RawVec fetch(int offset) const { return x ? load_raw(x + offset) : RawVec{}; }
};

struct Output {
    Operand* dx;
    const Operand* addend;  // may be null
    int height, width;
    FastDivmod addend_stride;
    int addend_height, addend_width;
    Channels channels;
    Gate gate;
    NormInput norm, shortcut;
};

// Adds the addend, applies the activation mask, stores dx and takes the batch-norm sums.
struct Epilogue {
    const Output& output;
    const Windows& windows;
    int stride, top, left;

    struct Offsets {
        int dx, addend;
    };

    // Maps an element of the GEMM's output to offsets in dx and the addend. All phases use the largest phase's grid, so
    // the last row or column of a smaller phase maps to NOWHERE.
    DEVICE Offsets locate(int row, int column) const {
        const auto [line, j] = windows.columns.divmod(row);
        const auto [image, i] = windows.rows.divmod(line);
        const int y = top + i * stride, x = left + j * stride;
        if (row >= windows.count || y >= output.height || x >= output.width) return {NOWHERE, NOWHERE};
        const auto offset = [&](int pixel) {
            return pixel * output.channels.stored + output.channels.first() + column;
        };
        const auto [addend_y, y_between] = output.addend_stride.divmod(y);
        const auto [addend_x, x_between] = output.addend_stride.divmod(x);
        const bool adds = output.addend && y_between == 0 && x_between == 0;
        return {offset((image * output.height + y) * output.width + x),
                adds ? offset((image * output.addend_height + addend_y) * output.addend_width + addend_x) : NOWHERE};
    }

    DEVICE void write_scalars(const ResultTile& result) const {
        result.for_each_scalar([&](int row, int column, float sum) {
            const Offsets at = locate(row, column);
            if (at.addend != NOWHERE) sum += load_scalar(output.addend + at.addend);
            if (at.dx != NOWHERE) store_scalar(output.dx + at.dx, sum);
        });
    }

    struct Fetched {
        int offset;
        RawVec addend, mask, x, shortcut_x;
    };

    DEVICE Fetched fetch(int row, int column) const {
        const Offsets at = locate(row, column);
        Fetched found = {at.dx};
        if (at.addend != NOWHERE) found.addend = load_raw(output.addend + at.addend);
        if (at.dx != NOWHERE) {
            found.mask = output.gate.fetch(at.dx);
            found.x = output.norm.fetch(at.dx);
            found.shortcut_x = output.shortcut.fetch(at.dx);
        }
        return found;
    }

    // With g the rounded value stored in dx, this also sums g, and g (x - mean) for each batch norm.
    DEVICE void write_vecs(const ResultTile& result) const {
        // Prefetch as many rows as the registers can hold.
        constexpr int PREFETCH = TENSOR_CORES ? RUN_ROWS : 1;
        const int channel = result.column();
        const Affine affine = output.gate.norm.at(channel);
        const Vec mean = output.norm.mean(channel), shortcut_mean = output.shortcut.mean(channel);
        result.for_each_run([&](int run) {
            Vec sum_g = {}, sum_gx = {}, shortcut_sum_gx = {};
            Fetched fetched[PREFETCH];
            FOR_EACH_IN_RUN(i) {
                if (i % PREFETCH == 0) {
#pragma unroll
                    for (int next = 0; next < PREFETCH; ++next) {
                        fetched[next] = fetch(result.first_row + run + i + next, channel);
                    }
                }
                const Fetched& inputs = fetched[i % PREFETCH];
                if (inputs.offset == NOWHERE) continue;
                const Vec x = inputs.x.unpack(), shortcut_x = inputs.shortcut_x.unpack();
                Vec g = result.vec(run + i);
                g += inputs.addend.unpack();
                g = round_to_operand(output.gate.apply(g, inputs.mask, affine, x));
                store(output.dx + inputs.offset, g);
                sum_g += g;
                FOR_EACH_IN_VEC(c) {
                    sum_gx[c] = fmaf(g[c], x[c] - mean[c], sum_gx[c]);
                    shortcut_sum_gx[c] = fmaf(g[c], shortcut_x[c] - shortcut_mean[c], shortcut_sum_gx[c]);
                }
            }
            if (output.norm.x) result.save_sum(run, 0, sum_g), result.save_sum(run, 1, sum_gx);
            if (output.shortcut.x) result.save_sum(run, 2, shortcut_sum_gx);
        });
    }
};

// Overwrites dx and, if there is a batch norm, `sums`, with one part for each row of tiles. `windows` runs backward
// over dy, and the kernel sets its origin and taps for the block's phase. A phase with no taps still writes its pixels.
KERNEL(THREADS) conv_backward_input(const Operand* dy, const Operand* weight, Output output, Partials sums,
                                    Windows windows, Phases phases, FastDivmod tiles_across) {
    const auto [part, across] = tiles_across.divmod(blockIdx.x);
    const auto [down, phase] = phases.count.divmod(part);
    const auto [top, left] = phases.across.divmod(phase);
    const PhaseAxis rows(phases, top, phases.kernel_rows), columns(phases, left, phases.kernel_columns);
    windows.top = rows.origin, windows.left = columns.origin;
    windows.taps_across =
        columns.taps == phases.more_taps_across.value ? phases.more_taps_across : phases.fewer_taps_across;
    windows.size = rows.taps * columns.taps * windows.channels.value;

    const int stride = phases.stride.value, column_step = output.channels.per_group;
    const int row_step = phases.kernel_columns * column_step, filter_step = phases.kernel_rows * row_step;
    const PhaseTaps taps{rows.first_tap * row_step + columns.first_tap * column_step, stride * row_step,
                         stride * column_step, filter_step};
    const Operand* group_weight = weight + blockIdx.y * windows.channels.value * filter_step;
    const PhaseWeights weights{{group_weight, windows.size, column_step}, windows.taps_across, windows.channels, taps};
    const BlockWork work{down * TILE_ROWS, across * TILE_COLUMNS, 0, windows.size};
    gemm_mainloop<KAxis::COLUMNS, KAxis::ROWS>(Im2colMatrix<false>(dy, windows, blockIdx.y, {}), weights, work);

    const ResultTile result(work, windows.count, output.channels.to_write());
    const Epilogue epilogue{output, windows, stride, top, left};
    if (uses_scalar_epilogue()) return epilogue.write_scalars(result);
    if (result.has_column()) epilogue.write_vecs(result);
    if (output.norm.x && result.finish_runs()) {
        for (int which = 0; which < (output.shortcut.x ? 3 : 2); ++which) {
            *sums.at(which, part, work.first_column + result.summed_column()) = result.total(which);
        }
    }
}
