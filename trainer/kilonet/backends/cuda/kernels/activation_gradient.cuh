// An activation's backward, fused into another kernel: multiplies a gradient by the slope at the activation's input z.
//
// codegen.py generates SLOPE, and sets NEEDS_ONLY_SIGN for a leaky ReLU.
#include "normalization.cuh"

DEVICE float slope(float x) { SLOPE }

// z is read from `saved`, stood in for by `signs`, or recomputed by `norm`. With none of them there is no activation.
struct ActivationGradient {
    const Operand* saved;
    const unsigned char* signs;  // one bit for each value, so a byte for each Vec
    Normalization norm;

    DEVICE RawVec fetch(int offset) const {
        RawVec found = {};
        if (saved) found = load_raw(saved + offset);
        if (NEEDS_ONLY_SIGN && signs) found.words[0] = signs[static_cast<unsigned>(offset) / VEC_SIZE];
        return found;
    }

    // `affine` is `norm` at these channels, and x is the batch norm's input.
    DEVICE Vec apply(Vec gradient, const RawVec& fetched, const Affine& affine, const Vec& x) const {
        if (NEEDS_ONLY_SIGN && signs) {
            FOR_EACH_IN_VEC(i) gradient[i] *= fetched.words[0] >> i & 1 ? slope(1.0f) : slope(-1.0f);
        } else if (saved || norm) {
            // A recomputed z is rounded as a saved one would be, unless that cannot change the slope.
            const Vec z = saved ? fetched.unpack() : NEEDS_ONLY_SIGN ? affine(x) : round_to_operand(affine(x));
            FOR_EACH_IN_VEC(i) gradient[i] *= slope(z[i]);
        }
        return gradient;
    }
};
