// The activations that a kernel fuses: its own, and that of its prologue. Each is a function body that codegen.py
// generates, with its constants compiled in. They map zero to zero, so padded channels stay zero.
#include "expression.cuh"

#ifdef ACTIVATION
constexpr bool HAS_ACTIVATION = true;
#else
constexpr bool HAS_ACTIVATION = false;
#define ACTIVATION return x;
#endif
#ifndef PROLOGUE_ACTIVATION
#define PROLOGUE_ACTIVATION return x;
#endif

DEVICE float activation(float x) { ACTIVATION }
DEVICE float prologue_activation(float x) { PROLOGUE_ACTIVATION }

// Applies the kernel's own activation. `pre_activation`, unless null, first gets its input at `offset`, for backward.
template <int N>
DEVICE Floats<N> activate(Floats<N> z, Operand* pre_activation = nullptr, int offset = 0) {
    if (pre_activation) store(pre_activation + offset, z);
#pragma unroll
    for (int i = 0; i < N; ++i) z[i] = activation(z[i]);
    return z;
}
