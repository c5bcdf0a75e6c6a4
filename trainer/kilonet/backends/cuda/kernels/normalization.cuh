// Applies a batch norm and its activation, and the activation's mask in backward. Many kernels fuse these.
//
// They must all get bitwise identical results from the same x, because backward recomputes the mask and a prologue
// replaces a stored output. So the arithmetic is written only here, with explicit fmaf calls that leave the compiler no
// multiplication to contract differently.
#include "common.cuh"

// A batch norm for one Vec of channels, reduced to activation(x * gain + shift).
struct Affine {
    Vec gain, shift;
    Slopes slopes;

    DEVICE Vec before_slopes(Vec x) const {
        FOR_EACH_IN_VEC(i) x[i] = fmaf(x[i], gain[i], shift[i]);
        return x;
    }

    DEVICE Vec operator()(const Vec& x) const { return slopes.apply(before_slopes(x)); }
};

// A batch norm's parameters. `moments` is a row of means and then a row of 1 / std, or null if there is no batch norm.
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

    // Applies the batch norm and activation to one value.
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

// The activation mask: multiplies a gradient by the activation's slope. The sign comes from the output `y`, from stored
// `signs`, or from recomputing `norm`. At most one of them is given. With none, the slopes are both 1.
struct Gate {
    Slopes slopes;
    const Operand* y;
    const unsigned char* signs;  // one bit for each value, so a byte for each Vec
    Normalization norm;

    DEVICE RawVec fetch(int offset) const {
        RawVec found = {};
        if (y) found = load_raw(y + offset);
        if (signs) found.words[0] = signs[offset / VEC_SIZE];
        return found;
    }

    // `affine` is `norm` at these channels, and x is the batch norm's input.
    DEVICE Vec apply(Vec gradient, const RawVec& fetched, const Affine& affine, const Vec& x) const {
        unsigned bits = fetched.words[0];
        if (y) bits = positive_bits(fetched.unpack());
        if (norm) bits = positive_bits(affine.before_slopes(x));
        FOR_EACH_IN_VEC(i) gradient[i] *= bits >> i & 1 ? slopes.above : slopes.below;
        return gradient;
    }
};
