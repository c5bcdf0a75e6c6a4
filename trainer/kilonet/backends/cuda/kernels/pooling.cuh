// The index arithmetic of pooling windows. An item is the index of one Vec of the input or of the output.
#include "common.cuh"

struct Range {
    int first, end;
};

// Pooling along one axis, as ops.Window defines it.
struct Axis {
    FastDivmod step;
    int span;
    FastDivmod divisor;
    int pad, counted_pad;
    FastDivmod inputs, outputs;

    DEVICE Range window(int output) const {
        const int start = output * step.value;
        return {divisor.divmod(start).quotient - pad, divisor.divmod(start + span).quotient - pad};
    }

    DEVICE Range inside(Range window) const { return {max(window.first, 0), min(window.end, inputs.value)}; }

    // The number of positions that an average divides by.
    DEVICE int counted(int output) const {
        const Range whole = window(output);
        return min(whole.end, inputs.value + counted_pad) - max(whole.first, -counted_pad);
    }

    // Returns the outputs whose windows contain this input.
    DEVICE Range covering(int input) const {
        const int bound = (input + pad + 1) * divisor.value;
        return {step.divmod(max(bound - span, 0) + step.value - 1).quotient,
                min(step.divmod(bound - 1).quotient + 1, outputs.value)};
    }

    // Max pooling's windows all have one size and a divisor of 1.
    DEVICE int position_in_window(int output, int input) const { return input + pad - output * step.value; }
};

// The argmax bytes of one Vec, as one 64-bit word.
using Argmax = unsigned long long;

struct Position {
    int image, row, column, vec;
};

struct Pooling {
    Axis rows, columns;
    FastDivmod vecs;
    int input_items, output_items;

    DEVICE Position locate(int item, FastDivmod height, FastDivmod width) const {
        const auto [pixel, vec] = vecs.divmod(item);
        const auto [line, column] = width.divmod(pixel);
        const auto [image, row] = height.divmod(line);
        return {image, row, column, vec};
    }

    DEVICE int input_offset(const Position& at, int row, int column) const {
        const int pixel = (at.image * rows.inputs.value + row) * columns.inputs.value + column;
        return (pixel * vecs.value + at.vec) * VEC_SIZE;
    }

    DEVICE int output_offset(const Position& at, int row, int column) const {
        const int pixel = (at.image * rows.outputs.value + row) * columns.outputs.value + column;
        return (pixel * vecs.value + at.vec) * VEC_SIZE;
    }

    // Calls visit(row, column) for each input in the window of an output.
    template <typename Visit>
    DEVICE void for_each_input(const Position& output, Visit visit) const {
        const Range down = rows.inside(rows.window(output.row)), across = columns.inside(columns.window(output.column));
        for (int row = down.first; row < down.end; ++row) {
            for (int column = across.first; column < across.end; ++column) visit(row, column);
        }
    }

    // Calls visit(row, column) for each output whose window holds an input.
    template <typename Visit>
    DEVICE void for_each_output(const Position& input, Visit visit) const {
        const Range down = rows.covering(input.row), across = columns.covering(input.column);
        for (int row = down.first; row < down.end; ++row) {
            for (int column = across.first; column < across.end; ++column) visit(row, column);
        }
    }

    DEVICE unsigned position_in_window(int output_row, int output_column, int row, int column) const {
        return rows.position_in_window(output_row, row) * columns.span +
               columns.position_in_window(output_column, column);
    }

    // The weight of each input in an output's average.
    DEVICE float weight(int output_row, int output_column) const {
        return 1.0f / (rows.counted(output_row) * columns.counted(output_column));
    }

    // Max pooling's gradient at one item of its input.
    DEVICE Vec unpool(const Operand* dy, const unsigned char* argmax, int item) const {
        const Position at = locate(item, rows.inputs, columns.inputs);
        Vec sum = {};
        for_each_output(at, [&](int row, int column) {
            const int offset = output_offset(at, row, column);
            const Vec gradient = load(dy + offset);
            const Argmax word = *reinterpret_cast<const Argmax*>(argmax + offset);
            const unsigned position = position_in_window(row, column, at.row, at.column);
            FOR_EACH_IN_VEC(i) sum[i] += (word >> 8 * i & 0xff) == position ? gradient[i] : 0.0f;
        });
        return sum;
    }
};
