"""Batch norm's loops, on matrices of pixels by channels.

A mask is found again in backward, and a prologue stands in for a stored output, so all normalise by `normalized`.
Gradients are gated in place: the compiler will not vectorise a loop whose output may be its input under another name.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kilonet.backends.cpu.compiling import compiled
from kilonet.backends.cpu.simd import Value, Vectors
from kilonet.graph.tensor import HostArray

# Moments, scale, bias, and the slopes above and below zero.
Norm = tuple[HostArray, HostArray, HostArray, Any, Any]


@compiled
def normalized(x: float, c: int, norm: Norm) -> Any:
    moments, scale, bias, _, _ = norm
    return (x - moments[0, c]) * (moments[1, c] * scale[c]) + bias[c]


@compiled
def activated(value: float, norm: Norm) -> Any:
    return value * (norm[3] if value > 0 else norm[4])


@compiled
def normalize(x: HostArray, residual: HostArray | None, y: HostArray, norm: Norm) -> None:
    for pixel in range(x.shape[0]):
        for c in range(x.shape[1]):
            value = normalized(x[pixel, c], c, norm)
            if residual is not None:
                value += residual[pixel, c]
            y[pixel, c] = activated(value, norm)


@compiled
def sum_values_and_squares(x: HostArray, sums: HostArray) -> None:
    """Adds to the float64 sums, four pixels at a time to spare their loads and stores."""
    values, squares, in_fours = sums[0], sums[1], len(x) // 4 * 4
    for pixel in range(0, in_fours, 4):
        four = x[pixel : pixel + 4]
        for c in range(x.shape[1]):
            p, q, r, s = np.float64(four[0, c]), np.float64(four[1, c]), np.float64(four[2, c]), np.float64(four[3, c])
            values[c] += (p + q) + (r + s)
            squares[c] += (p * p + q * q) + (r * r + s * s)
    for pixel in range(in_fours, len(x)):
        for c in range(x.shape[1]):
            values[c] += x[pixel, c]
            squares[c] += np.float64(x[pixel, c]) ** 2


@compiled
def sum_gradients(x: HostArray, g: HostArray, mean: HostArray, sums: HostArray) -> None:
    """Adds g, and g (x - mean), in the same way."""
    plain, weighted, in_fours = sums[0], sums[1], len(x) // 4 * 4
    for pixel in range(0, in_fours, 4):
        xs, gs = x[pixel : pixel + 4], g[pixel : pixel + 4]
        for c in range(x.shape[1]):
            first = gs[0, c] * (xs[0, c] - mean[c]) + gs[1, c] * (xs[1, c] - mean[c])
            second = gs[2, c] * (xs[2, c] - mean[c]) + gs[3, c] * (xs[3, c] - mean[c])
            plain[c] += (gs[0, c] + gs[1, c]) + (gs[2, c] + gs[3, c])
            weighted[c] += first + second
    for pixel in range(in_fours, len(x)):
        for c in range(x.shape[1]):
            plain[c] += g[pixel, c]
            weighted[c] += g[pixel, c] * (x[pixel, c] - mean[c])


@compiled
def input_gradient(
    x: HostArray, g: HostArray, dx: HostArray, moments: HostArray, means: HostArray, scale: HostArray
) -> None:
    mean, inverse_std, plain, weighted = moments[0], moments[1], means[0], means[1]
    for pixel in range(x.shape[0]):
        for c in range(x.shape[1]):
            xhat = (x[pixel, c] - mean[c]) * inverse_std[c]
            dx[pixel, c] = scale[c] * inverse_std[c] * (g[pixel, c] - plain[c] - xhat * weighted[c])


@compiled
def gate_by_output(g: HostArray, y: HostArray, above: float, below: float) -> None:
    for pixel in range(g.shape[0]):
        for c in range(g.shape[1]):
            g[pixel, c] *= above if y[pixel, c] > 0 else below


@compiled
def gate_by_input(g: HostArray, x: HostArray, norm: Norm) -> None:
    for pixel in range(g.shape[0]):
        for c in range(g.shape[1]):
            g[pixel, c] *= norm[3] if normalized(x[pixel, c], c, norm) > 0 else norm[4]


@intrinsic
def _positive_bits(_: Any, like: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: list[Value]) -> Value:
        vectors = Vectors(context, builder, like, lanes=8)
        is_positive = builder.fcmp_ordered(">", vectors.load(arguments[1]), vectors.constant(0))
        return builder.bitcast(is_positive, ir.IntType(8))

    return types.uint8(like, address), generate


@intrinsic
def _scale_by_bits(_: Any, like: Any, address: Any, bits: Any, above: Any, below: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: list[Value]) -> None:
        vectors = Vectors(context, builder, like, lanes=8)
        is_positive = builder.bitcast(arguments[2], ir.VectorType(ir.IntType(1), 8))
        slopes = builder.select(is_positive, *map(vectors.spread, arguments[3:]))
        vectors.store(arguments[1], builder.fmul(vectors.load(arguments[1]), slopes))

    return types.void(like, address, bits, above, below), generate


@compiled
def note_signs(y: HostArray, signs: HostArray) -> None:
    whole = y.shape[1] // 8
    for pixel in range(y.shape[0]):
        start, own = np.int64(y[pixel].ctypes.data), signs[pixel]
        for byte in range(whole):
            own[byte] = _positive_bits(y, start + 8 * byte * y.itemsize)
        own[whole:] = 0
        for c in range(8 * whole, y.shape[1]):
            own[whole] |= (y[pixel, c] > 0) << c % 8


@compiled
def gate_by_signs(g: HostArray, signs: HostArray, above: float, below: float) -> None:
    whole = g.shape[1] // 8
    for pixel in range(g.shape[0]):
        start, own = np.int64(g[pixel].ctypes.data), signs[pixel]
        for byte in range(whole):
            _scale_by_bits(g, start + 8 * byte * g.itemsize, own[byte], above, below)
        for c in range(8 * whole, g.shape[1]):
            g[pixel, c] *= above if own[whole] >> c % 8 & 1 else below
