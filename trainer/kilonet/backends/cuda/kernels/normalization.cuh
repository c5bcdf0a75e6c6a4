// A batch norm as any kernel applies it, and its activation's mask.
//
// Several kernels must get the very same bits from one x: a mask is found again in backward, and a prologue stands in
// for a stored output. So the arithmetic is here alone, and leaves the compiler no product that it could contract.
#include "common.cuh"

// For one Vec of channels.
struct Affine {
    Vec gain, shift;
    Slopes slopes;

    DEVICE Vec before_slopes(Vec x) const {
        FOR_EACH_IN_VEC(i) x[i] = fmaf(x[i], gain[i], shift[i]);
        return x;
    }

    DEVICE Vec operator()(const Vec& x) const { return slopes.apply(before_slopes(x)); }
};

// `moments` is a row of means and then one of 1 / deviation. It is null where there is no batch norm.
struct Normalization {
    const float *moments, *scale, *bias;
    int channels;
    Slopes slopes;

    DEVICE explicit operator bool() const { return moments; }

    DEVICE Affine at(int channel) const {
        if (!moments) return {};
        const Vec mean = load(moments + channel), inverse_std = load(moments + channels + channel);
        Affine affine{load(scale + channel), load(bias + channel), slopes};
        FOR_EACH_IN_VEC(i) {
            affine.gain[i] *= inverse_std[i];
            affine.shift[i] = fmaf(-mean[i], affine.gain[i], affine.shift[i]);
        }
        return affine;
    }

    // The same for one float32 value.
    DEVICE float apply(float x, int channel) const {
        const float gain = scale[channel] * moments[channels + channel];
        return slopes.apply(fmaf(x, gain, fmaf(-moments[channel], gain, bias[channel])));
    }
};

DEVICE unsigned positive_bits(const Vec& values) {
    unsigned bits = 0;
    FOR_EACH_IN_VEC(i) bits |= (values[i] > 0.0f) << i;
    return bits;
}

// Takes a gradient back through the slopes. At most one of `y`, `signs` and `norm` is given; with none it is open.
struct Gate {
    Slopes slopes;
    const Operand* y;
    const unsigned char* signs;  // a byte for each Vec
    Normalization norm;

    DEVICE RawVec fetch(int offset) const {
        RawVec found = {};
        if (y) found = load_raw(y + offset);
        if (signs) found.words[0] = signs[offset / VEC_SIZE];
        return found;
    }

    // `affine` is `norm` at these channels, and x its input.
    DEVICE Vec apply(Vec gradient, const RawVec& fetched, const Affine& affine, const Vec& x) const {
        unsigned bits = fetched.words[0];
        if (y) bits = positive_bits(fetched.unpack());
        if (norm) bits = positive_bits(affine.before_slopes(x));
        FOR_EACH_IN_VEC(i) gradient[i] *= bits >> i & 1 ? slopes.above : slopes.below;
        return gradient;
    }
};
