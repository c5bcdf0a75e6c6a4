// Max pooling, average pooling and blurring, on N,H,W,C Operands.
//
// Each kernel is a grid-stride loop over the Vecs of the tensor that it overwrites, so the backward kernels gather and
// need no atomics. `argmax` has one byte for each output: the position of the maximum within its window.
#include "normalization.cuh"
#include "pooling.cuh"

KERNEL(BLOCK) max_pool_forward(const Operand* x, Normalization norm, Operand* y, unsigned char* argmax,
                               Pooling pooling) {
    GRID_STRIDE_LOOP(item, pooling.output_items) {
        const Position at = pooling.locate(item, pooling.rows.outputs, pooling.columns.outputs);
        const Affine affine = norm.at(at.vec * VEC_SIZE);
        Vec best = {};
        unsigned best_position[VEC_SIZE] = {};
        bool first = true;
        pooling.for_each_input(at, [&](int row, int column) {
            Vec value = load(x + pooling.input_offset(at, row, column));
            if (norm) value = round_to_operand(affine.prologue(value));
            const unsigned position = pooling.position_in_window(at.row, at.column, row, column);
            FOR_EACH_IN_VEC(i) {
                // NaN counts as the maximum, so that it reaches the loss.
                if (first || value[i] > best[i] || value[i] != value[i]) {
                    best[i] = value[i], best_position[i] = position;
                }
            }
            first = false;
        });
        Argmax word = 0;
        FOR_EACH_IN_VEC(i) word |= static_cast<Argmax>(best_position[i]) << 8 * i;
        store(y + item * VEC_SIZE, best);
        *reinterpret_cast<Argmax*>(argmax + item * VEC_SIZE) = word;
    }
}

KERNEL(BLOCK) max_pool_backward(const Operand* dy, const unsigned char* argmax, Operand* dx, Pooling pooling) {
    GRID_STRIDE_LOOP(item, pooling.input_items) store(dx + item * VEC_SIZE, pooling.unpool(dy, argmax, item));
}

KERNEL(BLOCK) average_pool_forward(const Operand* x, Operand* y, Pooling pooling) {
    GRID_STRIDE_LOOP(item, pooling.output_items) {
        const Position at = pooling.locate(item, pooling.rows.outputs, pooling.columns.outputs);
        Vec sum = {};
        pooling.for_each_input(at, [&](int row, int column) {
            sum += load(x + pooling.input_offset(at, row, column));
        });
        const float weight = pooling.weight(at.row, at.column);
        FOR_EACH_IN_VEC(i) sum[i] *= weight;
        store(y + item * VEC_SIZE, sum);
    }
}

KERNEL(BLOCK) average_pool_backward(const Operand* dy, Operand* dx, Pooling pooling) {
    GRID_STRIDE_LOOP(item, pooling.input_items) {
        const Position at = pooling.locate(item, pooling.rows.inputs, pooling.columns.inputs);
        Vec sum = {};
        pooling.for_each_output(at, [&](int row, int column) {
            const Vec gradient = load(dy + pooling.output_offset(at, row, column));
            const float weight = pooling.weight(row, column);
            FOR_EACH_IN_VEC(i) sum[i] += gradient[i] * weight;
        });
        store(dx + item * VEC_SIZE, sum);
    }
}

// A 3x3 binomial filter. `pooling` must have windows of 3 with a stride of 1.
KERNEL(BLOCK) blur(const Operand* x, Operand* y, Pooling pooling) {
    GRID_STRIDE_LOOP(item, pooling.output_items) {
        const Position at = pooling.locate(item, pooling.rows.outputs, pooling.columns.outputs);
        Vec sum = {};
        pooling.for_each_input(at, [&](int row, int column) {
            const Vec value = load(x + pooling.input_offset(at, row, column));
            const float weight = (row == at.row ? 0.5f : 0.25f) * (column == at.column ? 0.5f : 0.25f);
            FOR_EACH_IN_VEC(i) sum[i] += value[i] * weight;
        });
        store(y + item * VEC_SIZE, sum);
    }
}
