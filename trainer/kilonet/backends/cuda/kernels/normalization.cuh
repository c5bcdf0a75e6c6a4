// Applies a batch norm, and drop path's factor. Many kernels fuse these.
//
// They must all get bitwise identical results from the same x, because backward recomputes the activation's input and a
// prologue replaces a stored output. So the arithmetic is written only here, with explicit fmaf calls that leave the
// compiler no multiplication to contract differently.
#include "activation.cuh"

// A batch norm for one Vec of channels, reduced to x * gain + shift.
struct Affine {
    Vec gain, shift;

    DEVICE Vec operator()(Vec x) const {
        FOR_EACH_IN_VEC(i) x[i] = fmaf(x[i], gain[i], shift[i]);
        return x;
    }

    // The batch norm and the prologue's activation.
    DEVICE Vec prologue(const Vec& x) const {
        Vec z = (*this)(x);
        FOR_EACH_IN_VEC(i) z[i] = prologue_activation(z[i]);
        return z;
    }
};

// A batch norm's parameters. `moments` is a row of means and then a row of 1 / std, or null if there is no batch norm.
struct Normalization {
    const float *moments, *scale, *bias;
    int channels;

    DEVICE explicit operator bool() const { return moments; }

    DEVICE Affine at(int channel) const { return moments ? at_present(channel) : Affine{}; }

    // As `at`, where there must be a batch norm.
    DEVICE Affine at_present(int channel) const {
        const Vec mean = load(moments + channel), inverse_std = load(moments + channels + channel);
        Affine affine{load(scale + channel), load(bias + channel)};
        FOR_EACH_IN_VEC(i) {
            affine.gain[i] *= inverse_std[i];
            affine.shift[i] = fmaf(-mean[i], affine.gain[i], affine.shift[i]);
        }
        return affine;
    }

    // As Affine::prologue, for one value.
    DEVICE float prologue(float x, int channel) const {
        const float gain = scale[channel] * moments[channels + channel];
        return prologue_activation(fmaf(x, gain, fmaf(-moments[channel], gain, bias[channel])));
    }
};

// Drop path's factor for each image. `factors` is N,1,1,1 and so padded to a Vec an image, or null if there are none.
struct ImageScale {
    const float* factors;
    FastDivmod image_size;  // in stored values

    // Scales the Vec that lies at `offset` in an activation.
    DEVICE Vec operator()(Vec values, int offset) const {
        if (factors) {
            const float factor = factors[image_size.divmod(offset).quotient * VEC_SIZE];
            FOR_EACH_IN_VEC(i) values[i] *= factor;
        }
        return values;
    }
};
