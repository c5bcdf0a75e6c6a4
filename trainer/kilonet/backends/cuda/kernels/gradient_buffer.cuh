// Accumulation into the gradient buffer, which is what the ranks allreduce. Its dtype, set by -DGRAD_TYPE, is float or
// 64-bit fixed point.
//
// Every addition goes through GradAccumulator. One thread owns each address, so there are no atomics. In fixed point, a
// value is scaled by a power of two and rounded to the nearest integer, ties to even. A value that is not finite or
// reaches `limit` counts as zero and sets `overflow`. With floats, `overflow` is null.
#include "common.cuh"

using Fixed = long long;
using GradValue = GRAD_TYPE;

struct GradAccumulator {
    Fixed* overflow;
    float scale, limit;

    template <int N>
    DEVICE void operator()(float* target, Floats<N> addend) const {
        addend += load<N>(target);
        store(target, addend);
    }

    template <int N>
    DEVICE void operator()(Fixed* target, const Floats<N>& addend) const {
        if constexpr (N == 1) {
            *target += to_fixed(addend[0]);
        } else {
            longlong2* pairs = reinterpret_cast<longlong2*>(target);
#pragma unroll
            for (int i = 0; i < N / 2; ++i) {
                const longlong2 old = pairs[i];
                pairs[i] = longlong2{old.x + to_fixed(addend[2 * i]), old.y + to_fixed(addend[2 * i + 1])};
            }
        }
    }

    DEVICE void operator()(GradValue* target, float addend) const { (*this)(target, Floats<1>{{addend}}); }

    DEVICE Fixed to_fixed(float value) const {
        const float scaled = value * scale;
        if (fabsf(scaled) < limit) return llrintf(scaled);
        raise_flag(overflow);
        return 0;
    }
};

// Reads a Vec from the gradient buffer, still scaled, and zeroes it.
DEVICE Vec read_and_clear(float* gradients) {
    const Vec values = load(gradients);
    store(gradients, Vec{});
    return values;
}

DEVICE Vec read_and_clear(Fixed* gradients) {
    longlong2* pairs = reinterpret_cast<longlong2*>(gradients);
    Vec values;
#pragma unroll
    for (int i = 0; i < VEC_SIZE / 2; ++i) {
        const longlong2 pair = pairs[i];
        values[2 * i] = static_cast<float>(pair.x);
        values[2 * i + 1] = static_cast<float>(pair.y);
        pairs[i] = longlong2{0, 0};
    }
    return values;
}
