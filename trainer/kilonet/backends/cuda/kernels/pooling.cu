// Max and average pooling, and blurring. An item is one Pack of the tensor being overwritten, so the backward kernels gather.
#include "normalization.cuh"
#include "pooling.cuh"

KERNEL(BLOCK) max_pool_forward(const Operand* x, Normalization norm, Operand* y, unsigned char* argmax, Pooling pooling) {
    FOR_EACH_ITEM(item, pooling.output_items) {
        const CopySlice at = pooling.locate(item, pooling.rows.outputs, pooling.columns.outputs);
        const Affine prologue = norm.at(at.pack * PACK);
        Pack best = {};
        unsigned best_place[PACK] = {};
        bool first = true;
        pooling.for_each_input(at, [&](int row, int column) {
            Pack value = load(x + pooling.input_offset(at, row, column));
            if (norm) value = as_stored(prologue(value));
            const unsigned place = pooling.place_in_window(at.row, at.column, row, column);
            FOR_EACH_IN_PACK(i) {
                // NaN wins, so that it reaches the loss.
                if (first || value[i] > best[i] || value[i] != value[i]) best[i] = value[i], best_place[i] = place;
            }
            first = false;
        });
        Argmax word = 0;
        FOR_EACH_IN_PACK(i) word |= static_cast<Argmax>(best_place[i]) << 8 * i;
        store(y + item * PACK, best);
        *reinterpret_cast<Argmax*>(argmax + item * PACK) = word;
    }
}

KERNEL(BLOCK) max_pool_backward(const Operand* dy, const unsigned char* argmax, Operand* dx, Pooling pooling) {
    FOR_EACH_ITEM(item, pooling.input_items) store(dx + item * PACK, pooling.unpool(dy, argmax, item));
}

KERNEL(BLOCK) average_pool_forward(const Operand* x, Operand* y, Pooling pooling) {
    FOR_EACH_ITEM(item, pooling.output_items) {
        const CopySlice at = pooling.locate(item, pooling.rows.outputs, pooling.columns.outputs);
        Pack sum = {};
        pooling.for_each_input(at, [&](int row, int column) { sum += load(x + pooling.input_offset(at, row, column)); });
        const float share = pooling.share(at.row, at.column);
        FOR_EACH_IN_PACK(i) sum[i] *= share;
        store(y + item * PACK, sum);
    }
}

KERNEL(BLOCK) average_pool_backward(const Operand* dy, Operand* dx, Pooling pooling) {
    FOR_EACH_ITEM(item, pooling.input_items) {
        const CopySlice at = pooling.locate(item, pooling.rows.inputs, pooling.columns.inputs);
        Pack sum = {};
        pooling.for_each_output(at, [&](int row, int column) {
            const Pack gradient = load(dy + pooling.output_offset(at, row, column));
            const float share = pooling.share(row, column);
            FOR_EACH_IN_PACK(i) sum[i] += gradient[i] * share;
        });
        store(dx + item * PACK, sum);
    }
}

// `pooling` has windows of 3 with a stride of 1.
KERNEL(BLOCK) blur(const Operand* x, Operand* y, Pooling pooling) {
    FOR_EACH_ITEM(item, pooling.output_items) {
        const CopySlice at = pooling.locate(item, pooling.rows.outputs, pooling.columns.outputs);
        Pack sum = {};
        pooling.for_each_input(at, [&](int row, int column) {
            const Pack value = load(x + pooling.input_offset(at, row, column));
            const float share = (row == at.row ? 0.5f : 0.25f) * (column == at.column ? 0.5f : 0.25f);
            FOR_EACH_IN_PACK(i) sum[i] += value[i] * share;
        });
        store(y + item * PACK, sum);
    }
}
