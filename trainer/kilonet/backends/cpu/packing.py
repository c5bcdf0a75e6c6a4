"""Packs a matrix into panels, which is the layout of a GEMM's right operand, or into tiles for its left."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from kilonet.backends.base import Call
from kilonet.backends.cpu.compiling import compiled, strided_call
from kilonet.backends.cpu.gemm import TILE_ROWS, IndirectMatrix, offsets
from kilonet.backends.cpu.scratch import Scratch
from kilonet.backends.cpu.simd import Value, Vectors
from kilonet.graph.tensor import HostArray, ceil_div, round_up

# The width of every panel is a multiple of this, as long as vectors are 16 bytes or more.
COPY_BYTES = 32
_ROWS_AT_ONCE = 4


def pack(matrix: HostArray, panels: HostArray) -> Call:
    """Returns a call that copies the matrix into panels, leaving what lies past its last column as it was.

    Either the matrix's rows or its columns must be contiguous.
    """
    assert len(matrix) == panels.shape[1] and matrix.shape[1] <= len(panels) * panels.shape[2]
    by_rows = matrix.shape[1] == 1 or matrix.strides[1] == matrix.itemsize
    assert by_rows or len(matrix) == 1 or matrix.strides[0] == matrix.itemsize
    return strided_call(_copy, matrix, panels, panels.shape[2]) if by_rows else strided_call(_transpose, matrix, panels)


def pack_transposed(matrix: HostArray, scratch: Scratch, name: object) -> tuple[Call, IndirectMatrix]:
    """Returns a call that copies the matrix, and the copy's transpose as a left operand.

    Read in place, a tile of the transpose would use a few bytes from each of K cache lines. The copy has them together.
    """
    (k, columns), size = matrix.shape, matrix.itemsize
    tiles = scratch.padded_planes(name, ceil_div(columns, TILE_ROWS), k, round_up(TILE_ROWS, COPY_BYTES // size))
    tiles = tiles.view(matrix.dtype)
    rows = offsets((len(tiles), TILE_ROWS), (tiles.strides[0], size))[:columns]
    return strided_call(_copy, matrix, tiles, TILE_ROWS), IndirectMatrix(
        tiles[:1], rows, offsets((k,), tiles.strides[1:2])
    )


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
def _copy(matrix: HostArray, panels: HostArray, advance: int) -> None:
    """Each panel takes `advance` columns. It takes a few rows at a time, as panels may share their cache sets."""
    (k, columns), size = matrix.shape, matrix.itemsize
    side, source_stride, target_stride = COPY_BYTES // size, matrix.strides[0], panels.strides[1]
    for first in range(0, k, _ROWS_AT_ONCE):
        rows, panel, lane, column = min(k - first, _ROWS_AT_ONCE), 0, 0, 0
        source = np.int64(matrix.ctypes.data) + first * source_stride
        target = np.int64(panels.ctypes.data) + first * target_stride
        while column < columns:
            if column + side <= columns:
                start, place = source + column * size, target + panel * panels.strides[0] + lane * size
                if rows == _ROWS_AT_ONCE:
                    for row in range(_ROWS_AT_ONCE):
                        copy_vector(matrix, start + row * source_stride, place + row * target_stride)
                else:
                    for row in range(rows):
                        copy_vector(matrix, start + row * source_stride, place + row * target_stride)
                lane += side
            else:
                for row in range(first, first + rows):
                    panels[panel, row, lane] = matrix[row, column]
                lane += 1
            if lane >= advance:
                panel, lane = panel + 1, 0
            column = panel * advance + lane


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
