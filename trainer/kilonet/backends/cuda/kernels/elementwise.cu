// Ops in which each output depends on the inputs at its own place. An item is one Pack. All outputs are overwritten.
#include "common.cuh"

KERNEL(BLOCK) add(const Operand* x, const Operand* other, Operand* y, int packs, Slopes slopes) {
    FOR_EACH_ITEM(pack, packs) {
        Pack value = load(x + pack * PACK);
        value += load(other + pack * PACK);
        store(y + pack * PACK, slopes.apply(value));
    }
}

enum Curve : int { PIECEWISE_LINEAR, LOGISTIC, TANH };

struct Function {
    Curve curve;
    Slopes slopes;

    DEVICE float apply(float x) const {
        if (curve == LOGISTIC) return 1.0f / (1.0f + expf(-x));
        return curve == TANH ? tanhf(x) : slopes.apply(x);
    }

    DEVICE float derivative_from_output(float y) const {
        if (curve == LOGISTIC) return y * (1.0f - y);
        return curve == TANH ? 1.0f - y * y : slopes.at(y);
    }
};

KERNEL(BLOCK) activate(const Operand* x, Operand* y, int packs, Divisor packs_a_pixel, int channels, Function function) {
    FOR_EACH_ITEM(pack, packs) {
        const int first_channel = packs_a_pixel.divide(pack).remainder * PACK;
        Pack value = load(x + pack * PACK);
        // The logistic function would turn the padding into halves.
        FOR_EACH_IN_PACK(i) value[i] = first_channel + i < channels ? function.apply(value[i]) : 0.0f;
        store(y + pack * PACK, value);
    }
}

KERNEL(BLOCK) activate_backward(const Operand* y, const Operand* dy, Operand* dx, int packs, Function function) {
    FOR_EACH_ITEM(pack, packs) {
        const Pack output = load(y + pack * PACK);
        Pack gradient = load(dy + pack * PACK);
        FOR_EACH_IN_PACK(i) gradient[i] *= function.derivative_from_output(output[i]);
        store(dx + pack * PACK, gradient);
    }
}

// SplitMix64, as in draws.py.
DEVICE unsigned long long derive(unsigned long long key, unsigned long long counter) {
    unsigned long long bits = key + (counter + 1) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
    return bits ^ (bits >> 31);
}

// Elements are counted without the padding, so that the mask is the CPU's.
KERNEL(BLOCK) dropout(const Operand* x, const unsigned long long* keys, Operand* y, int packs, Divisor packs_a_pixel,
                      Divisor pixels_an_image, int channels, int salt, unsigned threshold, float kept_scale) {
    FOR_EACH_ITEM(pack, packs) {
        const auto [pixel, pack_in_pixel] = packs_a_pixel.divide(pack);
        const auto [image, pixel_in_image] = pixels_an_image.divide(pixel);
        const unsigned long long key = derive(keys[image], salt);
        const int first_element = pixel_in_image * channels + pack_in_pixel * PACK;
        Pack value = load(x + pack * PACK);
        FOR_EACH_IN_PACK(i) value[i] *= derive(key, first_element + i) >> 32 >= threshold ? kept_scale : 0.0f;
        store(y + pack * PACK, value);
    }
}
