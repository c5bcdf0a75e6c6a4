// Pointwise ops that run inside another kernel, on Vecs that it has in registers: an Epilogue, or a layer norm's
// residual. Their inputs broadcast to the kernel's N,H,W,C shape, and their outputs have that shape and are
// overwritten.
//
// codegen.py generates FUSED_EXPRESSIONS, which sets each y[k] from x. x[0] is the kernel's own value, and x[1 + k] is
// input k. Bit k of a mask says that input k is float32 (FLOAT), has the whole shape (WHOLE) or has one channel
// (SCALAR). If FUSED_SUMS is 1, a last expression follows the outputs', which the kernel sums over the pixels.
#include "expression.cuh"

#ifndef FUSED_EXPRESSIONS
#define FUSED_EXPRESSIONS
#define FUSED_INPUTS 0
#define FUSED_OUTPUTS 0
#define FUSED_SUMS 0
#define FLOAT_FUSED_INPUTS 0
#define WHOLE_FUSED_INPUTS 0
#define SCALAR_FUSED_INPUTS 0
#define FLOAT_FUSED_OUTPUTS 0
#endif

constexpr bool HAS_FUSED_POINTWISE = FUSED_OUTPUTS > 0;

// One of the pointers is null.
struct FusedTensor {
    Operand* operands;
    float* floats;
    int image_stride, pixel_stride;  // in values, and zero where it broadcasts
};

struct FusedPointwise {
    // C++ has no empty arrays, so each has an unused element at its end.
    FusedTensor inputs[FUSED_INPUTS + 1], outputs[FUSED_OUTPUTS + 1];
    FastDivmod image_pixels, stored_channels;
    int channels;

    // The whole inputs at one Vec. The others are small enough to stay in the cache, and are loaded when they are used.
    struct Fetched {
        RawVec operands[FUSED_INPUTS + 1];
        Vec floats[FUSED_INPUTS + 1];
    };

    DEVICE Fetched fetch(int offset) const {
        Fetched fetched = {};
#pragma unroll
        for (int k = 0; k < FUSED_INPUTS; ++k) {
            if (!(WHOLE_FUSED_INPUTS >> k & 1)) continue;
            if (FLOAT_FUSED_INPUTS >> k & 1) {
                fetched.floats[k] = load(inputs[k].floats + offset);
            } else {
                fetched.operands[k] = load_raw(inputs[k].operands + offset);
            }
        }
        return fetched;
    }

    DEVICE Vec input(int k, const Fetched& fetched, int pixel, int channel) const {
        const bool is_float = FLOAT_FUSED_INPUTS >> k & 1;
        if (WHOLE_FUSED_INPUTS >> k & 1) return is_float ? fetched.floats[k] : fetched.operands[k].unpack();
        const auto [image, within] = image_pixels.divmod(pixel);
        const int offset = image * inputs[k].image_stride + within * inputs[k].pixel_stride;
        if (SCALAR_FUSED_INPUTS >> k & 1) {
            const float value = is_float ? inputs[k].floats[offset] : load_scalar(inputs[k].operands + offset);
            return {{value, value, value, value, value, value, value, value}};
        }
        return is_float ? load(inputs[k].floats + offset + channel) : load(inputs[k].operands + offset + channel);
    }

    static DEVICE void evaluate(const Floats<FUSED_INPUTS + 1>& x, Floats<FUSED_OUTPUTS + 1>& y) { FUSED_EXPRESSIONS }

    // Stores the outputs at `offset`, with zeros in the padded channels, and adds to `sum`. Returns the first output as
    // it was stored.
    DEVICE Vec apply(const Vec& own, const Fetched& fetched, int offset, Vec* sum = nullptr) const {
        const auto [pixel, channel] = stored_channels.divmod(offset);
        Vec given[FUSED_INPUTS + 1] = {own}, results[FUSED_OUTPUTS + 1] = {};
#pragma unroll
        for (int k = 0; k < FUSED_INPUTS; ++k) given[1 + k] = input(k, fetched, pixel, channel);
        FOR_EACH_IN_VEC(i) {
            Floats<FUSED_INPUTS + 1> x;
            Floats<FUSED_OUTPUTS + 1> y;
#pragma unroll
            for (int k = 0; k <= FUSED_INPUTS; ++k) x[k] = given[k][i];
            evaluate(x, y);
#pragma unroll
            for (int k = 0; k < FUSED_OUTPUTS + FUSED_SUMS; ++k) results[k][i] = channel + i < channels ? y[k] : 0.0f;
        }
#pragma unroll
        for (int k = 0; k < FUSED_OUTPUTS; ++k) {
            if (FLOAT_FUSED_OUTPUTS >> k & 1) {
                store(outputs[k].floats + offset, results[k]);
            } else {
                store(outputs[k].operands + offset, results[k]);
            }
        }
        if (FUSED_SUMS && sum) *sum += results[FUSED_OUTPUTS];
        return FLOAT_FUSED_OUTPUTS & 1 ? results[0] : round_to_operand(results[0]);
    }
};
