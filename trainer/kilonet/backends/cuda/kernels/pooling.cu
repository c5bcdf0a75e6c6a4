// Max and average pooling. An item is one Pack of the tensor being overwritten, so the backward kernels gather.
#include "common.cuh"

struct Range {
    int first, end;
};

// Pooling along one axis, as ops.Window defines it.
struct Axis {
    int step, span, divisor, pad, inputs, outputs;

    DEVICE Range window(int output) const {
        return {output * step / divisor - pad, (output * step + span) / divisor - pad};
    }

    DEVICE Range inside(Range window) const { return {max(window.first, 0), min(window.end, inputs)}; }

    // The outputs whose windows hold this input.
    DEVICE Range covering(int input) const {
        const int bound = (input + pad + 1) * divisor;
        return {(max(bound - span, 0) + step - 1) / step, min((bound - 1) / step + 1, outputs)};
    }
};

struct Place {
    int image, row, column, pack;
};

struct Pooling {
    Axis rows, columns;
    int images, packs;

    DEVICE int input_items() const { return images * rows.inputs * columns.inputs * packs; }
    DEVICE int output_items() const { return images * rows.outputs * columns.outputs * packs; }

    DEVICE Place locate(int item, int height, int width) const {
        const int pixel = item / packs, line = pixel / width;
        return {line / height, line % height, pixel % width, item % packs};
    }

    DEVICE int input_offset(const Place& at, int row, int column) const {
        return (((at.image * rows.inputs + row) * columns.inputs + column) * packs + at.pack) * PACK;
    }

    DEVICE int output_offset(const Place& at, int row, int column) const {
        return (((at.image * rows.outputs + row) * columns.outputs + column) * packs + at.pack) * PACK;
    }

    // Calls visit(row, column) for each input in the window of an output.
    template <typename Visit>
    DEVICE void for_each_input(const Place& output, Visit visit) const {
        const Range down = rows.inside(rows.window(output.row)), across = columns.inside(columns.window(output.column));
        for (int row = down.first; row < down.end; ++row) {
            for (int column = across.first; column < across.end; ++column) visit(row, column);
        }
    }

    // Calls visit(row, column) for each output whose window holds an input.
    template <typename Visit>
    DEVICE void for_each_output(const Place& input, Visit visit) const {
        const Range down = rows.covering(input.row), across = columns.covering(input.column);
        for (int row = down.first; row < down.end; ++row) {
            for (int column = across.first; column < across.end; ++column) visit(row, column);
        }
    }

    // Max pooling's windows all have one size and a divisor of 1.
    DEVICE unsigned place_in_window(int output_row, int output_column, int row, int column) const {
        return (row + rows.pad - output_row * rows.step) * columns.span + column + columns.pad - output_column * columns.step;
    }

    DEVICE float share(int output_row, int output_column) const {
        const Range down = rows.window(output_row), across = columns.window(output_column);
        return 1.0f / ((down.end - down.first) * (across.end - across.first));
    }
};

// A Pack's winners are the 8 bytes of one word.
using Winners = unsigned long long;

KERNEL(BLOCK) max_pool_forward(const Operand* x, Operand* y, unsigned char* winners, Pooling pooling) {
    FOR_EACH_ITEM(item, pooling.output_items()) {
        const Place at = pooling.locate(item, pooling.rows.outputs, pooling.columns.outputs);
        Pack best = {};
        unsigned best_place[PACK] = {};
        bool first = true;
        pooling.for_each_input(at, [&](int row, int column) {
            const Pack value = load(x + pooling.input_offset(at, row, column));
            const unsigned place = pooling.place_in_window(at.row, at.column, row, column);
            FOR_EACH_IN_PACK(i) {
                // NaN wins, so that it reaches the loss.
                if (first || value[i] > best[i] || value[i] != value[i]) best[i] = value[i], best_place[i] = place;
            }
            first = false;
        });
        Winners word = 0;
        FOR_EACH_IN_PACK(i) word |= static_cast<Winners>(best_place[i]) << 8 * i;
        store(y + item * PACK, best);
        *reinterpret_cast<Winners*>(winners + item * PACK) = word;
    }
}

KERNEL(BLOCK) max_pool_backward(const Operand* dy, const unsigned char* winners, Operand* dx, Pooling pooling) {
    FOR_EACH_ITEM(item, pooling.input_items()) {
        const Place at = pooling.locate(item, pooling.rows.inputs, pooling.columns.inputs);
        Pack sum = {};
        pooling.for_each_output(at, [&](int row, int column) {
            const int offset = pooling.output_offset(at, row, column);
            const Pack gradient = load(dy + offset);
            const Winners word = *reinterpret_cast<const Winners*>(winners + offset);
            const unsigned place = pooling.place_in_window(row, column, at.row, at.column);
            FOR_EACH_IN_PACK(i) sum[i] += (word >> 8 * i & 0xff) == place ? gradient[i] : 0.0f;
        });
        store(dx + item * PACK, sum);
    }
}

KERNEL(BLOCK) average_pool_forward(const Operand* x, Operand* y, Pooling pooling) {
    FOR_EACH_ITEM(item, pooling.output_items()) {
        const Place at = pooling.locate(item, pooling.rows.outputs, pooling.columns.outputs);
        Pack sum = {};
        pooling.for_each_input(at, [&](int row, int column) { sum += load(x + pooling.input_offset(at, row, column)); });
        const float share = pooling.share(at.row, at.column);
        FOR_EACH_IN_PACK(i) sum[i] *= share;
        store(y + item * PACK, sum);
    }
}

KERNEL(BLOCK) average_pool_backward(const Operand* dy, Operand* dx, Pooling pooling) {
    FOR_EACH_ITEM(item, pooling.input_items()) {
        const Place at = pooling.locate(item, pooling.rows.inputs, pooling.columns.inputs);
        Pack sum = {};
        pooling.for_each_output(at, [&](int row, int column) {
            const Pack gradient = load(dy + pooling.output_offset(at, row, column));
            const float share = pooling.share(row, column);
            FOR_EACH_IN_PACK(i) sum[i] += gradient[i] * share;
        });
        store(dx + item * PACK, sum);
    }
}
