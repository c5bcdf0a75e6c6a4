// The layout ops of graph/ops/layout.py, on N,H,W,C Operands: copy a slice, crop and flatten.
//
// Each kernel is a grid-stride loop over the Vecs of y, which it overwrites. A thread gathers its values from x, with
// one aligned load where the channels line up, and otherwise one value at a time.
#include "rng.cuh"

struct Position {
    int image, row, column, channel;
};

struct Shape {
    FastDivmod height, width, vecs;
    int channels;  // without the padding

    DEVICE Position locate(int item) const {
        const auto [pixel, vec] = vecs.divmod(item);
        const auto [line, column] = width.divmod(pixel);
        const auto [image, row] = height.divmod(line);
        return {image, row, column, vec * VEC_SIZE};
    }

    DEVICE int offset(Position at) const {
        return ((at.image * height.value + at.row) * width.value + at.column) * vecs.value * VEC_SIZE + at.channel;
    }
};

constexpr int OUTSIDE = -1;

// One axis of a copied slice: x[x_start + i * x_step] goes to y[y_start + i * y_step], for i < length.
struct Span {
    int length, x_start, y_start, x_step;
    FastDivmod y_step;

    DEVICE int source_of(int target) const {
        if (target < y_start) return OUTSIDE;
        const auto [index, between] = y_step.divmod(target - y_start);
        return between || index >= length ? OUTSIDE : x_start + index * x_step;
    }
};

struct Region {
    Span rows, columns, channels;
};

// y = base_scale * base + scale * x inside the region, and base outside it. A null `base` counts as zeros.
KERNEL(BLOCK) copy_slice(const Operand* x, const Operand* base, Operand* y, int vecs, Shape x_shape, Shape base_shape,
                         Shape y_shape, Region region, float scale, float base_scale) {
    const int shift = region.channels.x_start - region.channels.y_start;
    const int first = region.channels.y_start, end = first + region.channels.length;
    GRID_STRIDE_LOOP(item, vecs) {
        const Position at = y_shape.locate(item);
        Vec value = {};
        if (base && at.channel < base_shape.channels) value = load(base + base_shape.offset(at));
        const int row = region.rows.source_of(at.row), column = region.columns.source_of(at.column);
        if (row != OUTSIDE && column != OUTSIDE && at.channel + VEC_SIZE > first && at.channel < end) {
            const int source = x_shape.offset({at.image, row, column, at.channel + shift});
            const bool is_aligned = shift % VEC_SIZE == 0;
            Vec whole = {};
            if (is_aligned) whole = load(x + source);
            FOR_EACH_IN_VEC(i) {
                if (at.channel + i >= first && at.channel + i < end) {
                    value[i] = base_scale * value[i] + scale * (is_aligned ? whole[i] : load_scalar(x + (source + i)));
                }
            }
        }
        store(y + item * VEC_SIZE, value);
    }
}

struct Cropping {
    float scale, shift;
    int flip, salt, reverse;
};

// A random integer in [0, choices), from the top 32 bits of the generator's output.
DEVICE int choose(unsigned long long key, int counter, int choices) {
    return (derive(key, counter) >> 32) * choices >> 32;
}

// Crops each image at a random position, with a random flip, or in the centre if `keys` is null. With `reverse`, this
// is the backward pass, which scatters the gradient back into the larger image.
KERNEL(BLOCK) crop(const Operand* x, const unsigned long long* keys, Operand* y, int vecs, Shape x_shape, Shape y_shape,
                   Cropping cropping) {
    const int direction = cropping.reverse ? -1 : 1, width = min(x_shape.width.value, y_shape.width.value);
    const int spare_rows = direction * (x_shape.height.value - y_shape.height.value);
    const int spare_columns = direction * (x_shape.width.value - y_shape.width.value);
    GRID_STRIDE_LOOP(item, vecs) {
        Position at = y_shape.locate(item);
        int top = spare_rows / 2, left = spare_columns / 2;
        bool is_mirrored = false;
        if (keys) {
            const unsigned long long key = derive(keys[at.image], cropping.salt);
            top = choose(key, 0, spare_rows + 1), left = choose(key, 1, spare_columns + 1);
            is_mirrored = choose(key, 2, 1 + cropping.flip);
        }
        at.row += direction * top;
        at.column = is_mirrored ? left + width - 1 - at.column : at.column + direction * left;
        Vec value = {};
        if (at.row >= 0 && at.row < x_shape.height.value && at.column >= 0 && at.column < x_shape.width.value) {
            value = load(x + x_shape.offset(at));
            FOR_EACH_IN_VEC(i) {
                value[i] = at.channel + i < y_shape.channels ? cropping.scale * value[i] + cropping.shift : 0.0f;
            }
        }
        store(y + item * VEC_SIZE, value);
    }
}

// Flattens each image in C,H,W order, as PyTorch does, or with `reverse` restores it.
KERNEL(BLOCK) flatten(const Operand* x, Operand* y, int vecs, Shape x_shape, Shape y_shape, int reverse) {
    GRID_STRIDE_LOOP(item, vecs) {
        const Position at = y_shape.locate(item);
        Vec value = {};
        FOR_EACH_IN_VEC(i) {
            if (at.channel + i >= y_shape.channels) continue;
            Position source;
            if (reverse) {
                source = {at.image, 0, 0,
                          ((at.channel + i) * y_shape.height.value + at.row) * y_shape.width.value + at.column};
            } else {
                const auto [line, column] = x_shape.width.divmod(at.channel + i);
                const auto [channel, row] = x_shape.height.divmod(line);
                source = {at.image, row, column, channel};
            }
            value[i] = load_scalar(x + x_shape.offset(source));
        }
        store(y + item * VEC_SIZE, value);
    }
}
