// The activations of graph/ops/activation.py, and their gradients, on N,H,W,C Operands. Each kernel is a grid-stride
// loop over Vecs. All outputs are overwritten.
#include "common.cuh"

enum Curve : int { BENDS, LOGISTIC, TANH, LOGGY, ELU, SELU, STAIR, SWISH, MISH };

constexpr float SELU_SCALE = 1.0507f, SELU_ALPHA = 1.6732f;

struct Point {
    float value, slope;
};

DEVICE float logistic(float x) { return 1.0f / (1.0f + expf(-x)); }

DEVICE Point elu(float x, float scale, float alpha) {
    if (x >= 0.0f) return {scale * x, scale};
    return {scale * alpha * expm1f(x), scale * alpha * expf(x)};
}

struct Bends {
    float low, high, inner, outer, offset;

    DEVICE Point at(float x) const {
        const float inside = fminf(fmaxf(x, low), high);
        return {offset + inner * inside + outer * (x - inside), x > low && x < high ? inner : outer};
    }
};

struct Function {
    Curve curve;
    Bends bends;

    // A kernel uses one half of the result, and the compiler drops the other.
    DEVICE Point at(float x) const {
        switch (curve) {
            case LOGISTIC: {
                const float y = logistic(x);
                return {y, y * (1.0f - y)};
            }
            case TANH: {
                const float y = tanhf(x);
                return {y, 1.0f - y * y};
            }
            case LOGGY: {
                const float y = tanhf(0.5f * x);
                return {y, 0.5f * (1.0f - y * y)};
            }
            case ELU: return elu(x, 1.0f, 1.0f);
            case SELU: return elu(x, SELU_SCALE, SELU_ALPHA);
            case STAIR: {
                const float level = floorf(0.5f * x), past_level = x - 2.0f * level - 1.0f;
                return {level + fmaxf(past_level, 0.0f), floorf(x) - 2.0f * level};
            }
            case SWISH: {
                const float gate = logistic(x);
                return {x * gate, gate * (1.0f + x * (1.0f - gate))};
            }
            case MISH: {
                // tanh(ln(1 + e^x)), with one exponential. Past 20 it is 1.
                const float power = expf(fminf(x, 20.0f)), square_less_one = power * (power + 2.0f);
                const float gate = square_less_one / (square_less_one + 2.0f);
                return {x * gate, gate + x * (1.0f - gate * gate) * power / (1.0f + power)};
            }
            default: return bends.at(x);
        }
    }
};

KERNEL(BLOCK) bend(const Operand* x, Operand* y, int vecs, FastDivmod vecs_per_pixel, int channels, Function function) {
    GRID_STRIDE_LOOP(vec, vecs) {
        const int first_channel = vecs_per_pixel.divmod(vec).remainder * VEC_SIZE;
        Vec value = load(x + vec * VEC_SIZE);
        // Some curves miss the origin, and would fill the padding.
        FOR_EACH_IN_VEC(i) value[i] = first_channel + i < channels ? function.at(value[i]).value : 0.0f;
        store(y + vec * VEC_SIZE, value);
    }
}

KERNEL(BLOCK) bend_backward(const Operand* x, const Operand* dy, Operand* dx, int vecs, Function function) {
    GRID_STRIDE_LOOP(vec, vecs) {
        const Vec input = load(x + vec * VEC_SIZE);
        Vec gradient = load(dy + vec * VEC_SIZE);
        FOR_EACH_IN_VEC(i) gradient[i] *= function.at(input[i]).slope;
        store(dx + vec * VEC_SIZE, gradient);
    }
}
