"""Packs a matrix into panels, which is the layout of a GEMM's right operand."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from kilonet.backends.base import Call
from kilonet.backends.cpu.compiling import compiled, strided_call
from kilonet.backends.cpu.simd import Value, Vectors
from kilonet.graph.tensor import HostArray

# The width of every panel is a multiple of this, as long as vectors are 16 bytes or more.
COPY_BYTES = 32


def pack(matrix: HostArray, panels: HostArray) -> Call:
    """Returns a call that copies the matrix into panels, leaving what lies past its last column as it was.

    Either the matrix's rows or its columns must be contiguous.
    """
    assert len(matrix) == panels.shape[1] and matrix.shape[1] <= len(panels) * panels.shape[2]
    by_rows = matrix.shape[1] == 1 or matrix.strides[1] == matrix.itemsize
    assert by_rows or len(matrix) == 1 or matrix.strides[0] == matrix.itemsize
    return strided_call(_copy if by_rows else _transpose, matrix, panels)


@intrinsic
def copy_vector(_: Any, like: Any, source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: list[Value]) -> None:
        vectors = Vectors(builder, like.dtype, 8 * COPY_BYTES // like.dtype.bitwidth)
        vectors.store(arguments[2], vectors.load(arguments[1]))

    return types.void(like, source, target), generate


@intrinsic
def _transpose_square(_: Any, like: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: list[Value]) -> None:
        vectors = Vectors(builder, like.dtype, 8 * COPY_BYTES // like.dtype.bitwidth)
        side = vectors.lanes
        rows = [vectors.load(vectors.address(arguments[1], row, arguments[2])) for row in range(side)]
        # Each round swaps one bit of the row's number with that bit of the lane's.
        for bit in (1 << power for power in range(side.bit_length() - 1)):
            lower = [side + (lane ^ bit) if lane & bit else lane for lane in range(side)]
            upper = [side + lane if lane & bit else lane ^ bit for lane in range(side)]
            rows = [vectors.shuffle(rows[i & ~bit], rows[i | bit], upper if i & bit else lower) for i in range(side)]
        for index, row in enumerate(rows):
            vectors.store(vectors.address(arguments[3], index, arguments[4]), row)

    return types.void(like, source, source_stride, target, target_stride), generate


@compiled
def _copy(matrix: HostArray, panels: HostArray) -> None:
    (k, columns), width, size = matrix.shape, panels.shape[2], matrix.itemsize
    side = COPY_BYTES // size
    in_vectors = columns - columns % side
    for row in range(k):
        source = np.int64(matrix.ctypes.data) + row * matrix.strides[0]
        target = np.int64(panels.ctypes.data) + row * panels.strides[1]
        lane = 0
        for column in range(0, in_vectors, side):
            copy_vector(matrix, source + column * size, target + lane * size)
            lane += side
            if lane == width:
                lane, target = 0, target + panels.strides[0]
        for column in range(in_vectors, columns):
            panels[column // width, row, column % width] = matrix[row, column]


@compiled
def _transpose(matrix: HostArray, panels: HostArray) -> None:
    (k, columns), width, size = matrix.shape, panels.shape[2], matrix.itemsize
    side = COPY_BYTES // size
    for first in range(0, columns, side):
        panel, lane = divmod(first, width)
        source = np.int64(matrix.ctypes.data) + first * matrix.strides[1]
        target = np.int64(panels.ctypes.data) + panel * panels.strides[0] + lane * size
        in_squares = k - k % side if first + side <= columns else 0
        for row in range(0, in_squares, side):
            _transpose_square(
                matrix, source + row * size, matrix.strides[1], target + row * panels.strides[1], panels.strides[1]
            )
        for row in range(in_squares, k):
            for rest in range(min(side, columns - first)):
                panels[panel, row, lane + rest] = matrix[row, first + rest]
