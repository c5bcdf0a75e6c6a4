// The input gradient (dgrad) of a convolution: dx = (im2col(dy) W + addend) * the activation's slope. The epilogue can
// also compute batch norm's backward sums over each tile of dx. gemm.cuh describes the layout, dtypes and thread
// mapping.
//
// With a stride, the input pixels at (top + i * stride, left + j * stride) form one phase for each (top, left). The
// same filter taps reach all pixels of a phase, and a tile lies within one phase. So no zeros are multiplied, and each
// dx is written once. Consecutive blocks take the phases of the same pixels, and so share dy in L2.
#include "activation_gradient.cuh"
#include "channel_reduce.cuh"
#include "conv_axis.cuh"
#include "gemm.cuh"

struct Phases {
    FastDivmod count, across;
    ConvAxis rows, columns;
    FastDivmod more_taps_across, fewer_taps_across;  // a phase with any taps has one of these numbers per row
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
    ActivationGradient activation_gradient;
    ImageScale image_scale;  // of the sums, and not of dx
    NormInput norm, shortcut;
};

// Adds the addend, multiplies by the activation's slope, stores dx and takes the batch-norm sums.
struct Epilogue {
    const Output& output;
    const Windows& windows;
    Pixel stride, first;

    struct Offsets {
        int dx, addend;
    };

    // Maps an element of the GEMM's output to offsets in dx and the addend. All phases use the largest phase's grid, so
    // the last row or column of a smaller phase maps to NOWHERE.
    DEVICE Offsets locate(int row, int column) const {
        const auto [line, j] = windows.columns.divmod(row);
        const auto [image, i] = windows.rows.divmod(line);
        const int y = first.y + i * stride.y, x = first.x + j * stride.x;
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
        RawVec addend, saved, x, shortcut_x;
    };

    DEVICE Fetched fetch(int row, int column) const {
        const Offsets at = locate(row, column);
        Fetched found = {at.dx};
        if (at.addend != NOWHERE) found.addend = load_raw(output.addend + at.addend);
        if (at.dx != NOWHERE) {
            found.saved = output.activation_gradient.fetch(at.dx);
            found.x = output.norm.fetch(at.dx);
            found.shortcut_x = output.shortcut.fetch(at.dx);
        }
        return found;
    }

    // With g the rounded dx times the image's scale, this also sums g, and g (x - mean) for each batch norm.
    DEVICE void write_vecs(const ResultTile& result) const {
        // Prefetch as many rows as the registers can hold.
        constexpr int PREFETCH = TENSOR_CORES ? RUN_ROWS : 1;
        const int channel = result.column();
        const Affine affine = output.activation_gradient.norm.at(channel);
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
                g = round_to_operand(output.activation_gradient.apply(g, inputs.saved, affine, x));
                store(output.dx + inputs.offset, g);
                g = output.image_scale(g, inputs.offset);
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
    const ConvAxis::Taps rows = phases.rows.reaching(top), columns = phases.columns.reaching(left);
    windows.origin = {rows.output, columns.output};
    windows.taps_across =
        columns.count == phases.more_taps_across.value ? phases.more_taps_across : phases.fewer_taps_across;
    windows.size = rows.count * columns.count * windows.channels.value;

    const int column_step = output.channels.per_group;
    const int row_step = phases.columns.kernel * column_step, filter_step = phases.rows.kernel * row_step;
    const PhaseTaps taps{rows.first * row_step + columns.first * column_step, phases.rows.period.value * row_step,
                         phases.columns.period.value * column_step, filter_step};
    const Operand* group_weight = weight + blockIdx.y * windows.channels.value * filter_step;
    const PhaseWeights weights{{group_weight, windows.size, column_step}, windows.taps_across, windows.channels, taps};
    const BlockWork work{down * TILE_ROWS, across * TILE_COLUMNS, 0, windows.size};
    gemm_mainloop<KAxis::COLUMNS, KAxis::ROWS>(Im2colMatrix<false>(dy, windows, blockIdx.y, {}), weights, work);

    const ResultTile result(work, windows.count, output.channels.to_write());
    const Epilogue epilogue{output, windows, {phases.rows.stride, phases.columns.stride}, {top, left}};
    if (uses_scalar_epilogue()) return epilogue.write_scalars(result);
    if (result.has_column()) epilogue.write_vecs(result);
    if (output.norm.x && result.finish_runs()) {
        for (int which = 0; which < (output.shortcut.x ? 3 : 2); ++which) {
            *sums.at(which, part, work.first_column + result.summed_column()) = result.total(which);
        }
    }
}
