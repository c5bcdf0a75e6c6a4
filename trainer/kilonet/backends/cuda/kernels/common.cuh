// The dtypes, vectorised loads and stores, and warp helpers that all kernels share.
//
// Activations are N,H,W,C arrays of Operand (bf16 or float, set by -DOPERAND), and all arithmetic is float32. C is
// padded with zeros to a multiple of 8 (the "stored" channels), so a thread can load or store a Vec of 8 channels in
// aligned 16-byte accesses. Every kernel must write the padding too.
//
// Structs that are kernel parameters hold only pointers and 4-byte fields, and match a tuple in launchers/.
#include "ptx.cuh"

// The minimum blocks per SM for __launch_bounds__, so that one block computes while another waits for memory.
#ifndef RESIDENT_BLOCKS
#define RESIDENT_BLOCKS 2
#endif

struct bf16 {
    unsigned short bits;
};

using Operand = OPERAND;

constexpr int WARP = 32;
constexpr int VEC_SIZE = 8;
constexpr int BLOCK = 256;
constexpr float LOG2_E = 1.44269504f, LN_2 = 0.693147181f;

template <int N>
struct Floats {
    float values[N];

    DEVICE float& operator[](int i) { return values[i]; }
    DEVICE float operator[](int i) const { return values[i]; }

    DEVICE Floats& operator+=(const Floats& other) {
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] += other[i];
        return *this;
    }
};

// Eight consecutive channels, as float32 in registers.
using Vec = Floats<VEC_SIZE>;

#define FOR_EACH_IN_VEC(i) _Pragma("unroll") for (int i = 0; i < VEC_SIZE; ++i)

DEVICE Vec load_halves(const float* low_half, const float* high_half) {
    const float4 low = *reinterpret_cast<const float4*>(low_half), high = *reinterpret_cast<const float4*>(high_half);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

DEVICE void store_halves(float* low_half, float* high_half, const Vec& v) {
    *reinterpret_cast<float4*>(low_half) = float4{v[0], v[1], v[2], v[3]};
    *reinterpret_cast<float4*>(high_half) = float4{v[4], v[5], v[6], v[7]};
}

template <int N = VEC_SIZE>
DEVICE Floats<N> load(const float* source) {
    if constexpr (N == 1) {
        return {{*source}};
    } else if constexpr (N == 4) {
        const float4 four = *reinterpret_cast<const float4*>(source);
        return {{four.x, four.y, four.z, four.w}};
    } else {
        return load_halves(source, source + 4);
    }
}

DEVICE float low_bf16(unsigned pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(unsigned pair) { return __uint_as_float(pair & 0xffff0000u); }

template <int N = VEC_SIZE>
DEVICE Floats<N> load(const bf16* source) {
    if constexpr (N == 1) {
        return {{low_bf16(source->bits)}};
    } else {
        const uint4 pairs = *reinterpret_cast<const uint4*>(source);
        return {{low_bf16(pairs.x), high_bf16(pairs.x), low_bf16(pairs.y), high_bf16(pairs.y),
                 low_bf16(pairs.z), high_bf16(pairs.z), low_bf16(pairs.w), high_bf16(pairs.w)}};
    }
}

template <int N>
DEVICE void store(float* target, const Floats<N>& v) {
    if constexpr (N == 1) {
        *target = v[0];
    } else {
        store_halves(target, target + 4, v);
    }
}

template <int N>
DEVICE void store(bf16* target, const Floats<N>& v) {
    if constexpr (N == 1) {
        target->bits = static_cast<unsigned short>(pack_bf16(v[0], 0.0f));
    } else {
        *reinterpret_cast<uint4*>(target) =
            uint4{pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]), pack_bf16(v[4], v[5]), pack_bf16(v[6], v[7])};
    }
}

template <typename Stored>
DEVICE float load_scalar(const Stored* source) { return load<1>(source)[0]; }

template <typename Stored>
DEVICE void store_scalar(Stored* target, float value) { store(target, Floats<1>{{value}}); }

constexpr bool IS_BF16 = sizeof(Operand) == sizeof(bf16);

// A Vec that is loaded but not yet converted to float. A warp stalls at the first use of a load, so converting later
// lets several loads be in flight at once.
struct RawVec {
    static constexpr int WORDS = VEC_SIZE * sizeof(Operand) / 4;
    unsigned words[WORDS];

    // Rounds to Operands.
    static DEVICE RawVec of(const Vec& v) {
        RawVec raw;
#pragma unroll
        for (int i = 0; i < WORDS; ++i) {
            if constexpr (IS_BF16) {
                raw.words[i] = pack_bf16(v[2 * i], v[2 * i + 1]);
            } else {
                raw.words[i] = __float_as_uint(v[i]);
            }
        }
        return raw;
    }

    DEVICE Vec unpack() const {
        Vec v;
        FOR_EACH_IN_VEC(i) {
            const unsigned word = words[i * WORDS / VEC_SIZE];
            v[i] = !IS_BF16 ? __uint_as_float(word) : i % 2 ? high_bf16(word) : low_bf16(word);
        }
        return v;
    }
};

DEVICE RawVec load_raw(const Operand* source) {
    RawVec raw;
#pragma unroll
    for (int i = 0; i < RawVec::WORDS; i += 4) {
        const uint4 four = reinterpret_cast<const uint4*>(source)[i / 4];
        raw.words[i] = four.x, raw.words[i + 1] = four.y, raw.words[i + 2] = four.z, raw.words[i + 3] = four.w;
    }
    return raw;
}

DEVICE void store_raw(Operand* target, const RawVec& raw) {
#pragma unroll
    for (int i = 0; i < RawVec::WORDS; i += 4) {
        reinterpret_cast<uint4*>(target)[i / 4] =
            uint4{raw.words[i], raw.words[i + 1], raw.words[i + 2], raw.words[i + 3]};
    }
}

// Rounds as a store and a load of Operands would. A fused kernel calls this wherever the unfused kernels would store.
DEVICE Vec round_to_operand(const Vec& v) { return RawVec::of(v).unpack(); }

// Loops over `count` items with a one-dimensional grid of BLOCK-thread blocks.
#define GRID_STRIDE_LOOP(item, count) \
    for (int item = blockIdx.x * BLOCK + threadIdx.x; item < (count); item += gridDim.x * BLOCK)

DEVICE int lane_index() { return threadIdx.x % WARP; }
DEVICE int warp_in_grid() { return (blockIdx.x * BLOCK + threadIdx.x) / WARP; }

// A butterfly reduction over each LANES neighbouring lanes: all get the same result, added in a fixed order.
template <int LANES>
DEVICE float team_sum(float value) {
#pragma unroll
    for (int mask = LANES / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
    return value;
}

template <int LANES>
DEVICE float team_max(float value) {
#pragma unroll
    for (int mask = LANES / 2; mask > 0; mask /= 2) value = fmaxf(value, shuffle_xor(value, mask));
    return value;
}

DEVICE float negative_infinity() { return __uint_as_float(0xff800000u); }
DEVICE float not_a_number() { return __uint_as_float(0x7fc00000u); }

// Divides 0 <= n < 2^31 by a run-time constant, with a multiplication and a shift (Granlund and Montgomery 1994).
struct FastDivmod {
    int value;
    unsigned multiplier;
    int shift;

    struct Result {
        int quotient, remainder;
    };

    DEVICE Result divmod(int n) const {
        const unsigned long long product = static_cast<unsigned long long>(static_cast<unsigned>(n)) * multiplier;
        const int quotient = static_cast<int>(product >> shift);
        return {quotient, n - quotient * value};
    }
};
