// Evaluates a generated expression, a Vec at a time, on inputs that broadcast to one N,H,W,C shape.
//
// codegen.py generates EXPRESSION. INPUTS, CONSTANTS and MASKS are the numbers of each that it reads. Bit k of
// FLOAT_INPUTS is set if input k is float32, and otherwise it holds Operands.
#include "expression.cuh"
#include "rng.cuh"

struct Position {
    int image, row, column, vec;

    DEVICE Position operator+(const Position& other) const {
        return {image + other.image, row + other.row, column + other.column, vec + other.vec};
    }
};

// Numbers the Vecs of an N,H,W,C shape in memory order.
struct Extents {
    int count;
    FastDivmod height, width, vecs;

    DEVICE Position locate(int item) const {
        const auto [pixel, vec] = vecs.divmod(item);
        const auto [line, column] = width.divmod(pixel);
        const auto [image, row] = height.divmod(line);
        return {image, row, column, vec};
    }
};

struct Input {
    const Operand* operands;
    const float* floats;
    Position strides;  // in values, and zero along an axis of extent 1

    DEVICE Vec at(const Position& at, bool is_float) const {
        const int offset =
            at.image * strides.image + at.row * strides.row + at.column * strides.column + at.vec * strides.vec;
        Vec values = is_float ? load(floats + offset) : load(operands + offset);
        FOR_EACH_IN_VEC(i) values[i] = strides.vec ? values[i] : values[0];
        return values;
    }
};

struct DropoutMask {
    int salt;
    unsigned threshold;

    DEVICE float keep(unsigned long long key, int element) const {
        return derive(derive(key, salt), element) >> 32 >= threshold ? 1.0f : 0.0f;
    }
};

struct Expression {
    // C++ has no empty arrays, so each has an unused element at its end.
    Input inputs[INPUTS + 1];
    float constants[CONSTANTS + 1];
    DropoutMask masks[MASKS + 1];
    const unsigned long long* keys;  // one for each image, or null if the expression is not random
    int width, channels;             // of the whole shape, without padding

    DEVICE float evaluate(const Floats<INPUTS + 1>& x, unsigned long long key, int element) const { EXPRESSION }

    // Padded channels are zero, whatever the expression gives there.
    DEVICE Vec at(const Position& at) const {
        Vec loaded[INPUTS + 1];
#pragma unroll
        for (int k = 0; k < INPUTS; ++k) loaded[k] = inputs[k].at(at, FLOAT_INPUTS >> k & 1);
        const unsigned long long key = keys ? keys[at.image] : 0;
        // Elements are numbered without the padding, so that the masks match the CPU's.
        const int channel = at.vec * VEC_SIZE, element = (at.row * width + at.column) * channels + channel;
        Vec result;
        FOR_EACH_IN_VEC(i) {
            Floats<INPUTS + 1> x = {};
#pragma unroll
            for (int k = 0; k < INPUTS; ++k) x[k] = loaded[k][i];
            const float value = evaluate(x, key, element + i);
            result[i] = channel + i < channels ? value : 0.0f;
        }
        return result;
    }
};

// An output in the arena. One of the pointers is null.
struct Output {
    Operand* operands;
    float* floats;

    template <int N>
    DEVICE void put(int offset, const Floats<N>& values) const {
        if (floats) {
            store(floats + offset, values);
        } else {
            store(operands + offset, values);
        }
    }
};
