"""Emits exp, log, tanh, sigmoid and erf for SIMD vectors.

In float32 they are branch-free formulas that are within a few ulp. float64 is the reference, so there each lane goes
through the C library.
"""

import math
from collections.abc import Callable, Sequence

from llvmlite import ir

from kilonet.backends.cpu.simd import Value, Vectors

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
# Adding this rounds a float32 to an integer, which is then in the sum's low bits.
_ROUNDER = 1.5 * 2**_MANTISSA_BITS
# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_SQRT_HALF_BITS = 0x3F3504F3
_EXP_SERIES = [1 / math.factorial(k) for k in range(8)]

# A minimax fit of erf(x) / x by a ratio of polynomials in x², with a relative error of 2e-8. Past its end, erf is 1.
_ERF_END = 3.9
_ERF_NUMERATOR = (1.12837915, 0.189667661, 0.0526681942, 0.00373838237, 0.000285063084, 2.06646762e-06)
_ERF_DENOMINATOR = (1.0, 0.50142137, 0.113819305, 0.0149143494, 0.00115738512, 3.82700089e-05)


def transcendental(vectors: Vectors, name: str, x: Value) -> Value:
    """Applies the function that the C library has under that name."""
    if vectors.scalar_bytes == 4:
        return _FLOAT32[name](vectors, x)
    builder, y = vectors.builder, x
    for lane in map(ir.IntType(32), range(vectors.lanes)):
        y = builder.insert_element(y, vectors.call(name, vectors.scalar, builder.extract_element(x, lane)), lane)
    return y


def sigmoid(vectors: Vectors, x: Value) -> Value:
    builder, one = vectors.builder, vectors.constant(1)
    if vectors.scalar_bytes == 8:
        return builder.fdiv(one, builder.fadd(one, transcendental(vectors, "exp", builder.fneg(x))))
    # Beside the 1 a tiny exponential is lost anyway, and 2^128 comes out as infinity, so one factor will do for 2^n.
    exponent, r = _reduced(vectors, _clamped(vectors, _clamped(vectors, builder.fneg(x), "<", -87), ">", 89))
    series = _polynomial(vectors, r, _EXP_SERIES)
    return builder.fdiv(one, vectors.multiply_add(series, _power_of_two(vectors, exponent), one))


def _exp(vectors: Vectors, x: Value) -> Value:
    builder = vectors.builder
    # 2^n in two factors, as it may be out of range where the result is not.
    both, r = _reduced(vectors, _clamped(vectors, _clamped(vectors, x, "<", -104), ">", 89), 2 * _EXPONENT_BIAS)
    half = builder.ashr(both, _integers(vectors, 1))
    first, second = _power_of_two(vectors, half), _power_of_two(vectors, builder.sub(both, half))
    return builder.fmul(vectors.multiply_add(_expm1(vectors, r), first, first), second)


def _tanh(vectors: Vectors, x: Value) -> Value:
    """tanh |x| = m / (m + 2), with m = exp(2 |x|) - 1 computed without cancellation."""
    builder, size = vectors.builder, _clamped(vectors, vectors.intrinsic("fabs", x), ">", 10)
    exponent, r = _reduced(vectors, builder.fadd(size, size))
    power = _power_of_two(vectors, exponent)
    m = vectors.multiply_add(_expm1(vectors, r), power, builder.fsub(power, vectors.constant(1)))
    return vectors.intrinsic("copysign", builder.fdiv(m, builder.fadd(m, vectors.constant(2))), x)


def _erf(vectors: Vectors, x: Value) -> Value:
    builder, size = vectors.builder, vectors.intrinsic("fabs", x)
    square = builder.fmul(x, x)
    numerator, denominator = (_polynomial(vectors, square, fit) for fit in (_ERF_NUMERATOR, _ERF_DENOMINATOR))
    inside = _clamped(vectors, builder.fdiv(builder.fmul(size, numerator), denominator), ">", 1)
    is_past = builder.fcmp_ordered(">", size, vectors.constant(_ERF_END))
    return vectors.intrinsic("copysign", builder.select(is_past, vectors.constant(1), inside), x)


def _log(vectors: Vectors, x: Value) -> Value:
    """With x = 2^n (1 + f) and s = f / (2 + f), ln(1 + f) = 2 atanh(s) = f - s (f - 2 s² / 3 - 2 s⁴ / 5 - ...)."""
    builder, constant = vectors.builder, vectors.constant
    is_subnormal, shift = builder.fcmp_ordered("<", x, constant(2.0**-126)), _integers(vectors, _MANTISSA_BITS)
    normal = builder.select(is_subnormal, builder.fmul(x, constant(2.0**_MANTISSA_BITS)), x)
    bits = builder.bitcast(normal, shift.type)
    exponent = builder.ashr(builder.sub(bits, _integers(vectors, _SQRT_HALF_BITS)), shift)
    f = builder.fsub(builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), vectors.type), constant(1))
    n = builder.sitofp(builder.select(is_subnormal, builder.sub(exponent, shift), exponent), vectors.type)
    s = builder.fdiv(f, builder.fadd(f, constant(2)))
    square = builder.fmul(s, s)
    series = vectors.multiply_add(square, _polynomial(vectors, square, [-2 / k for k in (3, 5, 7, 9)]), f)
    small = builder.fsub(f, vectors.multiply_add(s, series, builder.fmul(n, constant(-_LN2_LOW))))
    y = vectors.multiply_add(n, constant(_LN2_HIGH), small)
    y = builder.select(builder.fcmp_ordered("<", x, constant(math.inf)), y, x)
    y = builder.select(builder.fcmp_ordered("==", x, constant(0)), constant(-math.inf), y)
    return builder.select(builder.fcmp_ordered("<", x, constant(0)), constant(math.nan), y)


_FLOAT32: dict[str, Callable[[Vectors, Value], Value]] = {"exp": _exp, "log": _log, "tanh": _tanh, "erf": _erf}


def _reduced(vectors: Vectors, x: Value, bias: int = _EXPONENT_BIAS) -> tuple[Value, Value]:
    """Writes x as n ln 2 + r, with |r| at most ln 2 / 2. Returns integers whose low bits are n + bias, and r."""
    builder, constant = vectors.builder, vectors.constant
    rounded = vectors.multiply_add(x, constant(1 / math.log(2)), constant(_ROUNDER + bias))
    n = builder.fsub(rounded, constant(_ROUNDER + bias))
    r = vectors.multiply_add(n, constant(-_LN2_LOW), vectors.multiply_add(n, constant(-_LN2_HIGH), x))
    return builder.bitcast(rounded, _integers(vectors, 0).type), r


def _expm1(vectors: Vectors, r: Value) -> Value:
    return vectors.multiply_add(vectors.builder.fmul(r, r), _polynomial(vectors, r, _EXP_SERIES[2:]), r)


def _polynomial(vectors: Vectors, x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The coefficients start with the constant term."""
    *lower, total = map(vectors.constant, coefficients)
    for coefficient in reversed(lower):
        total = vectors.multiply_add(total, x, coefficient)
    return total


def _power_of_two(vectors: Vectors, exponent: Value) -> Value:
    """2^n, from integers whose low bits are n + the exponent's bias."""
    return vectors.builder.bitcast(vectors.builder.shl(exponent, _integers(vectors, _MANTISSA_BITS)), vectors.type)


def _clamped(vectors: Vectors, x: Value, comparison: str, limit: float) -> Value:
    """x, or the limit where x compares so with it. A NaN stays."""
    bound = vectors.constant(limit)
    return vectors.builder.select(vectors.builder.fcmp_ordered(comparison, x, bound), bound, x)


def _integers(vectors: Vectors, value: int) -> Value:
    return ir.VectorType(ir.IntType(32), vectors.lanes)([value] * vectors.lanes)
