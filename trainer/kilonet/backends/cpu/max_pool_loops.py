"""Max pooling's compiled loops.

They use SIMD intrinsics, because the compiler vectorises their mix of bytes and floats only for many channels.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kilonet.backends.cpu.compiling import compiled, inlined
from kilonet.backends.cpu.simd import VECTOR_BYTES, Value, Vectors, carried_loop
from kilonet.graph.ops import Window
from kilonet.graph.tensor import HostArray

_LANES = VECTOR_BYTES // 4
_POSITIONS = ir.VectorType(ir.IntType(8), _LANES)


@intrinsic
def _pool_vector(_: Any, like: Any, window: Any, extents: Any, numbering: Any, best: Any, argmax: Any) -> Any:
    """Stores one vector of a window's maximum and its argmax at the addresses `best` and `argmax`.

    `window` is an address and two strides, and `extents` its rows and columns, of which there must be some.
    `numbering` is the position of its first pixel, and the step from one row's positions to the next.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: list[Value]) -> None:
        (corner, down, across), (rows, columns), (first, row_step) = (
            cgutils.unpack_tuple(builder, argument) for argument in arguments[1:4]
        )
        vectors, positions = Vectors(builder, like.dtype, _LANES), Vectors(builder, types.int32, _LANES)

        def position(value: Value) -> Value:
            return positions.broadcast(builder.trunc(value, positions.scalar))

        def scan_row(r: Value, so_far: list[Value]) -> list[Value]:
            def compare(s: Value, kept: list[Value]) -> list[Value]:
                new = vectors.load(vectors.address(vectors.address(corner, r, down), s, across))
                is_larger = builder.or_(builder.fcmp_ordered(">", new, kept[0]), builder.fcmp_unordered("!=", new, new))
                own = position(builder.add(vectors.address(first, r, row_step), s))
                return [builder.select(is_larger, new, kept[0]), builder.select(is_larger, own, kept[1])]

            return carried_loop(builder, columns, so_far, compare)

        largest, where = carried_loop(builder, rows, [vectors.constant(-np.inf), position(first)], scan_row)
        vectors.store(arguments[4], largest)
        builder.store(builder.trunc(where, _POSITIONS), builder.inttoptr(arguments[5], _POSITIONS.as_pointer()), 1)

    return types.void(like, window, extents, numbering, best, argmax), generate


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
    for image, row, column in np.ndindex(images, y.shape[1], y.shape[2]):
        best, best_position = y[image, row, column], argmax[image, row, column]
        top, left = row * rows.step - rows.pad, column * columns.step - columns.pad
        first_r, first_s = max(-top, 0), max(-left, 0)
        end_r, end_s = min(height - top, rows.span), min(width - left, columns.span)
        corner, first_position = x[image, top + first_r, left + first_s], first_r * columns.span + first_s
        extents, numbering = (end_r - first_r, end_s - first_s), (first_position, columns.span)
        in_vectors = channels - channels % _LANES if min(extents) > 0 else 0
        for c in range(0, in_vectors, _LANES):
            window = _address(corner, c), x.strides[1], x.strides[2]
            _pool_vector(x, window, extents, numbering, _address(best, c), _address(best_position, c))
        for c in range(in_vectors, channels):
            best[c], best_position[c] = -np.inf, first_position
            for r in range(first_r, end_r):
                for s in range(first_s, end_s):
                    value = x[image, top + r, left + s, c]
                    if value > best[c] or value != value:
                        best[c], best_position[c] = value, r * columns.span + s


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
