// The primitives of graph/expressions.py in float32. codegen.py writes an expression as a sequence of calls to them.
//
// An expression must give the same bits in every kernel that computes it, because a prologue replaces a stored output.
// So the arithmetic uses the _rn intrinsics, which the compiler never contracts into an FMA with the code around them.
//
// Beside bf16's rounding of 4e-3, CUDA's accurate exp and erf are wasted, and a GEMM's epilogue has no time to
// spare. So bf16 modules use shorter forms, which are good to 3e-5.
#include "common.cuh"

namespace primitive {

DEVICE float add(float a, float b) { return __fadd_rn(a, b); }
DEVICE float subtract(float a, float b) { return __fsub_rn(a, b); }
DEVICE float multiply(float a, float b) { return __fmul_rn(a, b); }
DEVICE float divide(float a, float b) { return __fdiv_rn(a, b); }
DEVICE float power(float a, float b) { return powf(a, b); }
DEVICE float exp(float a) { return IS_BF16 ? exp2f(__fmul_rn(a, LOG2_E)) : expf(a); }
DEVICE float log(float a) { return logf(a); }
DEVICE float sqrt(float a) { return sqrtf(a); }
DEVICE float tanh(float a) { return tanhf(a); }
DEVICE float abs(float a) { return fabsf(a); }
DEVICE float floor(float a) { return floorf(a); }

// An exact division calls a subroutine, which SiLU would bring into a GEMM's main loop. This one is within 2 ulp.
DEVICE float sigmoid(float a) { return __fdividef(1.0f, add(1.0f, exp(-a))); }

// The short form is 1 - 2^(-a P(a)), with P fitted to log2(erfc). Near zero that would cancel, and erf is linear there.
DEVICE float erf(float a) {
    if (!IS_BF16) return erff(a);
    const float size = fabsf(a);
    const float high_terms = fmaf(fmaf(0.0029962794f, size, -0.029797885f), size, 0.14893764f);
    const float p = fmaf(fmaf(high_terms, size, 0.91837621f), size, 1.6279082f);
    return size < 0x1p-8f ? multiply(a, 1.12837917f) : copysignf(subtract(1.0f, exp2f(multiply(p, -size))), a);
}

// Unlike fmaxf and fminf, these let a NaN through.
DEVICE float maximum(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float minimum(float a, float b) { return a < b || a != a ? a : b; }

DEVICE float greater(float a, float b) { return a > b ? 1.0f : 0.0f; }
DEVICE float greater_equal(float a, float b) { return a >= b ? 1.0f : 0.0f; }
DEVICE float equal(float a, float b) { return a == b ? 1.0f : 0.0f; }
DEVICE float where(float condition, float a, float b) { return condition != 0.0f ? a : b; }

}  // namespace primitive
