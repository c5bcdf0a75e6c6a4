// Accumulation into the gradient buffer, which is what the ranks allreduce. Its dtype is float or 64-bit fixed
// point.
//
// Every addition goes through GradAccumulator. One thread owns each address, so there are no atomics. In fixed point, a
// value is scaled by a power of two and rounded to the nearest integer, ties to even. A value that is not finite or
// reaches `limit` counts as zero and sets `overflow`. With floats, `overflow` is null.
#include "common.cuh"

using Fixed = long long;

// A slice of the gradient buffer. At most one pointer is set, so one compiled kernel serves both dtypes.
struct Gradient {
    Fixed* fixed;
    float* floats;

    DEVICE explicit operator bool() const { return fixed || floats; }
};

// A choice between whole structs would hide from the compiler that their pointers are to global memory.
DEVICE Gradient either(bool takes_first, Gradient first, Gradient second) {
    return {takes_first ? first.fixed : second.fixed, takes_first ? first.floats : second.floats};
}

struct GradAccumulator {
    Fixed* overflow;
    float scale, limit;

    template <int N>
    DEVICE void operator()(Gradient target, int offset, Floats<N> addend) const {
        if (target.fixed) return add_fixed(target.fixed + offset, addend);
        addend += load<N>(target.floats + offset);
        store(target.floats + offset, addend);
    }

    DEVICE void operator()(Gradient target, int offset, float addend) const {
        (*this)(target, offset, Floats<1>{{addend}});
    }

    template <int N>
    DEVICE void add_fixed(Fixed* target, const Floats<N>& addend) const {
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
