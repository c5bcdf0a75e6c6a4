"""Max pooling's compiled loops.

They use SIMD intrinsics, because the compiler vectorises their mix of bytes and floats only for many channels.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kilonet.backends.cpu.compiling import compiled, inlined
from kilonet.backends.cpu.simd import VECTOR_BYTES, Value, Vectors
from kilonet.graph.ops import Window
from kilonet.graph.tensor import HostArray

_LANES = VECTOR_BYTES // 4
_POSITIONS = ir.VectorType(ir.IntType(8), _LANES)


@intrinsic
def _keep_larger(_: Any, like: Any, values: Any, best: Any, argmax: Any, position: Any) -> Any:
    """Updates one vector of the running maximum and its argmax. `values`, `best` and `argmax` are addresses."""

    def generate(context: Any, builder: Any, signature: Any, arguments: list[Value]) -> None:
        vectors, positions = (
            Vectors(builder, like.dtype, _LANES),
            builder.inttoptr(arguments[3], _POSITIONS.as_pointer()),
        )
        new, old = vectors.load(arguments[1]), vectors.load(arguments[2])
        is_larger = builder.or_(builder.fcmp_ordered(">", new, old), builder.fcmp_unordered("!=", new, new))
        vectors.store(arguments[2], builder.select(is_larger, new, old))
        builder.store(
            builder.select(is_larger, vectors.broadcast(arguments[4]), builder.load(positions, align=1)), positions, 1
        )

    return types.void(like, values, best, argmax, position), generate


@intrinsic
def _add_if_argmax(_: Any, like: Any, gradient: Any, target: Any, argmax: Any, position: Any) -> Any:
    """Adds one vector of the gradient to the target, in the lanes whose argmax is `position`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: list[Value]) -> None:
        vectors, positions = (
            Vectors(builder, like.dtype, _LANES),
            builder.inttoptr(arguments[3], _POSITIONS.as_pointer()),
        )
        is_argmax = builder.icmp_unsigned("==", builder.load(positions, align=1), vectors.broadcast(arguments[4]))
        addend = builder.select(is_argmax, vectors.load(arguments[1]), vectors.constant(0))
        vectors.store(arguments[2], builder.fadd(vectors.load(arguments[2]), addend))

    return types.void(like, gradient, target, argmax, position), generate


@inlined
def _address(row: HostArray, index: int) -> Any:
    return np.int64(row.ctypes.data) + index * row.itemsize


@compiled
def max_pool(x: HostArray, y: HostArray, argmax: HostArray, rows: Window, columns: Window) -> None:
    """Sets y and its argmax. NaN counts as the maximum, so that it reaches the loss."""
    images, height, width, channels = x.shape
    in_vectors = channels - channels % _LANES
    for image, row, column in np.ndindex(images, y.shape[1], y.shape[2]):
        best, best_position = y[image, row, column], argmax[image, row, column]
        top, left = row * rows.step - rows.pad, column * columns.step - columns.pad
        first_r, first_s = max(-top, 0), max(-left, 0)
        best[:] = -np.inf
        best_position[:] = first_r * columns.span + first_s
        for r in range(first_r, min(height - top, rows.span)):
            for s in range(first_s, min(width - left, columns.span)):
                values, position = x[image, top + r, left + s], np.uint8(r * columns.span + s)
                for c in range(0, in_vectors, _LANES):
                    _keep_larger(x, _address(values, c), _address(best, c), _address(best_position, c), position)
                for c in range(in_vectors, channels):
                    if values[c] > best[c] or values[c] != values[c]:
                        best[c], best_position[c] = values[c], position


@compiled
def max_unpool(
    dy: HostArray,
    argmax: HostArray,
    lines: HostArray,
    first_pooled_line: int,
    pooled_height: int,
    first_line: int,
    height: int,
    rows: Window,
    columns: Window,
) -> None:
    """Adds the pooled gradient dy to `lines` of the input's gradient. Lines are rows, counted through all images."""
    (_, width, channels), size, stride, pad = lines.shape, columns.span, columns.step, columns.pad
    in_vectors = channels - channels % _LANES
    for index, line in enumerate(lines):
        image, y = divmod(first_line + index, height)
        y += rows.pad
        for row in range(max((y - rows.span) // rows.step + 1, 0), min(y // rows.step + 1, pooled_height)):
            pooled = image * pooled_height + row - first_pooled_line
            gradients, positions, first_position = dy[pooled], argmax[pooled], (y - row * rows.step) * size
            for s in range(size):
                position = np.uint8(first_position + s)
                first = max((pad - s + stride - 1) // stride, 0)
                end = min((width - 1 + pad - s) // stride + 1, len(gradients))
                for column in range(first, end):
                    source, target = column * channels, (column * stride - pad + s) * channels
                    for c in range(0, in_vectors, _LANES):
                        gradient, best_position = _address(gradients, source + c), _address(positions, source + c)
                        _add_if_argmax(dy, gradient, _address(line, target + c), best_position, position)
                for c in range(in_vectors, channels):
                    for column in range(first, end):
                        if positions[column, c] == position:
                            line[column * stride - pad + s, c] += gradients[column, c]
