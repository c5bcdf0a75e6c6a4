// Instructions that compute each lane's result from its own operands, as the PTX ISA defines them.
#pragma once
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <limits>
#include <utility>

#include "warp.h"

// Of a subnormal float, only the bits in `kept` stay.
template <typename T>
T flushed(T value, uint32_t kept) {
    if constexpr (std::is_same_v<T, float>) {
        const uint32_t bits = std::bit_cast<uint32_t>(value);
        return std::bit_cast<float>(bits & (bits & 0x7f800000u ? ~0u : kept));
    }
    return value;
}

// The formula's signature gives the types of the result and the operands.
template <typename Formula, typename Result, typename... Operands>
[[gnu::flatten]] void evaluate(Result (Formula::*)(Operands...) const, Warp& warp, const Instruction& instruction,
                               Mask active) {
    const uint32_t kept = instruction.flushes ? 0x80000000u : ~0u;
    const auto compute = [&](Register<Operands>... operands) {
        warp.write(instruction.operands[0], active, [=](int lane) {
            return flushed(Formula{}(flushed(operands[lane], kept)...), kept);
        });
    };
    [&]<size_t... INDEX>(std::index_sequence<INDEX...>) {
        compute(warp.read<Operands>(instruction.operands[INDEX + 1])...);
    }(std::index_sequence_for<Operands...>());
}

template <typename Formula>
void define(Operations& table, const std::string& name, Formula) {
    table[name] = [](Warp& warp, const Instruction& instruction, Mask active) {
        evaluate(&Formula::operator(), warp, instruction, active);
    };
}

// A predicate is a register of all ones or all zeros, so that the bitwise instructions serve for it too.
using Predicate = uint32_t;

inline Predicate predicate(bool holds) { return holds ? ~0u : 0u; }

template <typename T>
void define_for_any_number(Operations& table) {
    const std::string type = suffix<T>();
    define(table, "mov" + type, [](T a) { return a; });
    define(table, "selp" + type, [](T a, T b, Predicate takes_a) { return takes_a ? a : b; });
    define(table, "add" + type, [](T a, T b) -> T { return a + b; });
    define(table, "sub" + type, [](T a, T b) -> T { return a - b; });
    define(table, "neg" + type, [](T a) -> T { return -a; });
    define(table, "setp.eq" + type, [](T a, T b) { return predicate(a == b); });
    define(table, "setp.ne" + type, [](T a, T b) { return predicate(a < b || a > b); });
    define(table, "setp.lt" + type, [](T a, T b) { return predicate(a < b); });
    define(table, "setp.le" + type, [](T a, T b) { return predicate(a <= b); });
    define(table, "setp.gt" + type, [](T a, T b) { return predicate(a > b); });
    define(table, "setp.ge" + type, [](T a, T b) { return predicate(a >= b); });
}

template <typename T, typename Wide>
void define_integer(Operations& table) {
    constexpr uint32_t BITS = 8 * sizeof(T);
    const std::string type = suffix<T>();
    define_for_any_number<T>(table);
    define(table, "min" + type, [](T a, T b) { return a < b ? a : b; });
    define(table, "max" + type, [](T a, T b) { return a > b ? a : b; });
    define(table, "mul.lo" + type, [](T a, T b) -> T { return a * b; });
    define(table, "mad.lo" + type, [](T a, T b, T c) -> T { return a * b + c; });
    define(table, "mul.hi" + type, [](T a, T b) -> T { return Wide{a} * b >> BITS; });
    // Idle lanes hold anything, and a GPU does not trap on a division either.
    define(table, "div" + type, [](T a, T b) -> T { return b ? Wide{a} / b : -1; });
    define(table, "rem" + type, [](T a, T b) -> T { return b ? Wide{a} % b : -1; });
    if constexpr (BITS < 64) {
        define(table, "mul.wide" + type, [](T a, T b) { return Wide{a} * b; });
        define(table, "mad.wide" + type, [](T a, T b, Wide c) { return Wide{a} * b + c; });
    }
    if constexpr (std::is_signed_v<T>) {
        define(table, "abs" + type, [](T a) -> T { return a < 0 ? -a : a; });
        define(table, "shr" + type, [](T a, uint32_t by) -> T { return a >> std::min(by, BITS - 1); });
    } else {
        define(table, "shr" + type, [](T a, uint32_t by) -> T { return by < BITS ? a >> by : 0; });
        define(table, "shl" + type, [](T a, uint32_t by) -> T { return by < BITS ? a << by : 0; });
        define(table, "and" + type, [](T a, T b) -> T { return a & b; });
        define(table, "or" + type, [](T a, T b) -> T { return a | b; });
        define(table, "xor" + type, [](T a, T b) -> T { return a ^ b; });
        define(table, "not" + type, [](T a) -> T { return ~a; });
    }
}

template <typename T>
T low_bits(uint32_t count) {
    return count < 8 * sizeof(T) ? (T{1} << count) - 1 : ~T{0};
}

template <typename T>
void define_bit_fields(Operations& table) {
    constexpr uint32_t BITS = 8 * sizeof(T);
    define(table, "bfe" + suffix<T>(), [](T a, uint8_t start, uint8_t length) -> T {
        return start < BITS ? a >> start & low_bits<T>(length) : 0;
    });
    define(table, "bfi" + suffix<T>(), [](T field, T base, uint8_t start, uint8_t length) -> T {
        const T mask = low_bits<T>(length);
        return start < BITS ? (base & ~(mask << start)) | (field & mask) << start : base;
    });
}

// Each nibble chooses one of the eight bytes, and its top bit asks for that byte's sign in all eight bits.
inline uint32_t permuted(uint32_t low, uint32_t high, uint32_t choices) {
    uint32_t result = 0;
    for (int byte = 0; byte < 4; ++byte, choices >>= 4) {
        const uint8_t chosen = (uint64_t{high} << 32 | low) >> 8 * (choices & 7);
        result |= uint32_t{choices & 8 ? static_cast<uint8_t>(chosen & 128 ? 255 : 0) : chosen} << 8 * byte;
    }
    return result;
}

template <typename T>
void define_floating(Operations& table) {
    const std::string type = suffix<T>();
    define_for_any_number<T>(table);
    define(table, "mul" + type, [](T a, T b) { return a * b; });
    define(table, "div" + type, [](T a, T b) { return a / b; });
    define(table, "fma" + type, [](T a, T b, T c) { return std::fma(a, b, c); });
    define(table, "abs" + type, [](T a) { return std::fabs(a); });
    define(table, "min" + type, [](T a, T b) { return a < b || b != b ? a : b; });
    define(table, "max" + type, [](T a, T b) { return a > b || b != b ? a : b; });
    define(table, "copysign" + type, [](T sign, T size) { return std::copysign(size, sign); });
    define(table, "rcp" + type, [](T a) { return 1 / a; });
    // The "u" comparisons also hold where either side is NaN.
    define(table, "setp.equ" + type, [](T a, T b) { return predicate(!(a < b || a > b)); });
    define(table, "setp.neu" + type, [](T a, T b) { return predicate(a != b); });
    define(table, "setp.ltu" + type, [](T a, T b) { return predicate(!(a >= b)); });
    define(table, "setp.leu" + type, [](T a, T b) { return predicate(!(a > b)); });
    define(table, "setp.gtu" + type, [](T a, T b) { return predicate(!(a <= b)); });
    define(table, "setp.geu" + type, [](T a, T b) { return predicate(!(a < b)); });
    define(table, "setp.nan" + type, [](T a, T b) { return predicate(a != a || b != b); });
    define(table, "setp.num" + type, [](T a, T b) { return predicate(a == a && b == b); });
}

// An .approx instruction gets the host's result, which is within the error that PTX allows.
inline void define_functions(Operations& table) {
    define(table, "sqrt.f32", [](float a) { return std::sqrt(a); });
    define(table, "rsqrt.f32", [](float a) { return 1 / std::sqrt(a); });
    define(table, "ex2.f32", [](float a) { return std::exp2(a); });
    define(table, "lg2.f32", [](float a) { return std::log2(a); });
}

template <typename To, typename... From>
void define_casts_to(Operations& table) {
    (define(table, "cvt" + suffix<To>() + suffix<From>(), [](From a) { return static_cast<To>(a); }), ...);
}

// Rounds as the instruction says, and saturates. NaN gives zero.
template <typename To, typename From = float>
void define_rounding_to(Operations& table) {
    define(table, "cvt.integral" + suffix<To>() + suffix<From>(), [](From a) -> To {
        using Limits = std::numeric_limits<To>;
        const From whole = std::nearbyint(a);
        if (whole != whole) return 0;
        if (whole >= static_cast<From>(Limits::max())) return Limits::max();
        return whole <= static_cast<From>(Limits::min()) ? Limits::min() : static_cast<To>(whole);
    });
}

// The nearer of the two bf16 values beside it, or on a tie the one whose last bit is zero.
inline uint32_t nearest_bf16(float value) {
    const uint32_t bits = std::bit_cast<uint32_t>(value), below = bits >> 16, excess = bits & 0xffff;
    const bool rounds_up = excess > 0x8000 || (excess == 0x8000 && below % 2 == 1);
    return value != value ? 0x7fff : below + rounds_up;
}

template <typename... To>
void define_conversions_to(Operations& table) {
    (define_casts_to<To, int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t, int64_t, uint64_t>(table), ...);
}

inline void define_arithmetic(Operations& table) {
    define_integer<int16_t, int32_t>(table);
    define_integer<uint16_t, uint32_t>(table);
    define_integer<int32_t, int64_t>(table);
    define_integer<uint32_t, uint64_t>(table);
    define_integer<int64_t, __int128>(table);
    define_integer<uint64_t, unsigned __int128>(table);
    define_bit_fields<uint32_t>(table);
    define_bit_fields<uint64_t>(table);
    define(table, "prmt.u32", [](uint32_t a, uint32_t b, uint32_t choices) { return permuted(a, b, choices); });
    define(table, "dp2a.lo.u32.u32", [](uint32_t halves, uint32_t bytes, uint32_t sum) {
        return sum + (halves & 0xffff) * (bytes & 255) + (halves >> 16) * (bytes >> 8 & 255);
    });
    define(table, "pack.u64", [](uint32_t low, uint32_t high) { return uint64_t{high} << 32 | low; });
    define_floating<float>(table);
    define_floating<double>(table);
    define_functions(table);
    define_conversions_to<uint16_t, int32_t, uint32_t, int64_t, uint64_t, float>(table);
    define_rounding_to<int32_t>(table);
    define_casts_to<double, int16_t, uint16_t, int32_t, uint32_t, float>(table);
    define_casts_to<float, double>(table);
    define_rounding_to<int32_t, double>(table);
    define_rounding_to<uint32_t>(table);
    define_rounding_to<int64_t>(table);
    define(table, "cvt.integral.f32.f32", [](float a) { return std::nearbyint(a); });
    define(table, "cvt.sat.f32.f32", [](float a) { return a > 0 ? std::min(a, 1.0f) : 0.0f; });
    define(table, "cvt.bf16x2.f32", [](float upper, float lower) {
        return nearest_bf16(upper) << 16 | nearest_bf16(lower);
    });
}
