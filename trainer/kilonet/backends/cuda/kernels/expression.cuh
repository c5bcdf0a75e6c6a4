// The primitives of graph/expressions.py in float32. codegen.py writes an expression as a sequence of calls to them.
//
// An expression must give the same bits in every kernel that computes it, because a prologue replaces a stored output.
// So the arithmetic uses the _rn intrinsics, which the compiler never contracts into an FMA with the code around them.
#include "common.cuh"

namespace primitive {

DEVICE float add(float a, float b) { return __fadd_rn(a, b); }
DEVICE float subtract(float a, float b) { return __fsub_rn(a, b); }
DEVICE float multiply(float a, float b) { return __fmul_rn(a, b); }
DEVICE float divide(float a, float b) { return __fdiv_rn(a, b); }
DEVICE float power(float a, float b) { return powf(a, b); }
DEVICE float exp(float a) { return expf(a); }
DEVICE float log(float a) { return logf(a); }
DEVICE float sqrt(float a) { return sqrtf(a); }
DEVICE float tanh(float a) { return tanhf(a); }
DEVICE float erf(float a) { return erff(a); }
DEVICE float abs(float a) { return fabsf(a); }
DEVICE float floor(float a) { return floorf(a); }

// An exact division calls a subroutine, which SiLU would bring into a GEMM's main loop. This one is within 2 ulp.
DEVICE float sigmoid(float a) { return __fdividef(1.0f, add(1.0f, expf(-a))); }

// Unlike fmaxf and fminf, these let a NaN through.
DEVICE float maximum(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float minimum(float a, float b) { return a < b || a != a ? a : b; }

DEVICE float greater(float a, float b) { return a > b ? 1.0f : 0.0f; }
DEVICE float greater_equal(float a, float b) { return a >= b ? 1.0f : 0.0f; }
DEVICE float equal(float a, float b) { return a == b ? 1.0f : 0.0f; }
DEVICE float where(float condition, float a, float b) { return condition != 0.0f ? a : b; }

}  // namespace primitive
