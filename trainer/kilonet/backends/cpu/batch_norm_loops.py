"""Batch norm's compiled loops, on matrices of pixels by channels.

Backward recomputes the activation mask, and a prologue recomputes an output that was not stored. Both must match the
forward pass bitwise, so all of them call `normalized`. Gradients are masked in place, because the compiler will not
vectorise a loop whose output may alias its input.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kilonet.backends.cpu.compiling import compiled
from kilonet.backends.cpu.simd import Value, Vectors
from kilonet.graph.tensor import HostArray


class Norm(NamedTuple):
    """A batch norm's arrays, and the slopes of its activation above and below zero."""

    moments: HostArray
    scale: HostArray
    bias: HostArray
    above: Any
    below: Any


@compiled
def normalized(x: float, c: int, norm: Norm) -> Any:
    return (x - norm.moments[0, c]) * (norm.moments[1, c] * norm.scale[c]) + norm.bias[c]


@compiled
def activated(value: float, norm: Norm) -> Any:
    return value * (norm.above if value > 0 else norm.below)


@compiled
def normalize(x: HostArray, residual: HostArray | None, y: HostArray, norm: Norm) -> None:
    """Sets y = activation(batch_norm(x) + residual)."""
    for pixel in range(x.shape[0]):
        for c in range(x.shape[1]):
            value = normalized(x[pixel, c], c, norm)
            if residual is not None:
                value += residual[pixel, c]
            y[pixel, c] = activated(value, norm)


@compiled
def sum_values_and_squares(x: HostArray, sums: HostArray) -> None:
    """Adds each channel's sum of x and of x^2 to the float64 `sums`, four pixels at a time to save loads and stores."""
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
    """Adds each channel's sum of g and of g * (x - mean) to the float64 `sums`, four pixels at a time."""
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
            g[pixel, c] *= norm.above if normalized(x[pixel, c], c, norm) > 0 else norm.below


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
        slopes = builder.select(is_positive, *map(vectors.broadcast, arguments[3:]))
        vectors.store(arguments[1], builder.fmul(vectors.load(arguments[1]), slopes))

    return types.void(like, address, bits, above, below), generate


@compiled
def store_signs(y: HostArray, signs: HostArray) -> None:
    """Packs y > 0 into `signs`, eight channels to a byte."""
    whole = y.shape[1] // 8
    for pixel in range(y.shape[0]):
        start, sign_bytes = np.int64(y[pixel].ctypes.data), signs[pixel]
        for byte in range(whole):
            sign_bytes[byte] = _positive_bits(y, start + 8 * byte * y.itemsize)
        sign_bytes[whole:] = 0
        for c in range(8 * whole, y.shape[1]):
            sign_bytes[whole] |= (y[pixel, c] > 0) << c % 8


@compiled
def gate_by_signs(g: HostArray, signs: HostArray, above: float, below: float) -> None:
    whole = g.shape[1] // 8
    for pixel in range(g.shape[0]):
        start, sign_bytes = np.int64(g[pixel].ctypes.data), signs[pixel]
        for byte in range(whole):
            _scale_by_bits(g, start + 8 * byte * g.itemsize, sign_bytes[byte], above, below)
        for c in range(8 * whole, g.shape[1]):
            g[pixel, c] *= above if sign_bytes[whole] >> c % 8 & 1 else below
