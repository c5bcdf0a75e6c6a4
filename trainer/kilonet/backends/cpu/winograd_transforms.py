"""The transforms of Winograd's minimal filtering (Lavin and Gray 2016), on N,H,W,C arrays cut into tiles.

A tile of m x m outputs of an r x r kernel is A^T [(G g G^T) * (B^T d B)] A, with n = m + r - 1 values each way between
the brackets. Its weight gradient is G^T [(A dy A^T) * (B^T d B)] G.
"""

from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kilonet.backends.base import Call
from kilonet.backends.cpu.bf16 import BITS, is_bf16, vectors_of
from kilonet.backends.cpu.compiling import compiled, strided_call
from kilonet.backends.cpu.gemm import PANEL_BYTES
from kilonet.backends.cpu.simd import VECTOR_BYTES, Value, Vectors
from kilonet.graph.tensor import HostArray

# The interpolation points beside infinity, by tile side. With 6, the error is about half that of the usual 0, ±1, ±2.
POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}
_MAX_TILE_VALUES = max(POINTS) ** 2


class Step(IntEnum):
    """Which of the transforms to apply."""

    INPUT = 0  # B^T
    WEIGHTS = 1  # G
    OUTPUT = 2  # A^T
    OUTPUT_GRADIENT = 3  # A
    WEIGHT_GRADIENT = 4  # G^T


class Scheme(NamedTuple):
    """F(m x m, r x r), given as the side n of a transformed tile and the side r of the kernel."""

    side: int  # n
    kernel: int  # r

    @property
    def outputs(self) -> int:
        return self.side - self.kernel + 1


class Tiling(NamedTuple):
    """How each image is cut into tiles. By default an image is one tile."""

    down: int = 1
    across: int = 1
    step: int = 0
    pad: int = 0
    first: int = 0  # the tile to start from, counting through all images


_WHOLE_IMAGE = Tiling()


@cache
def matrix_of(scheme: Scheme, step: Step) -> HostArray:
    """The matrix of a transform, by Toom and Cook's construction."""
    points = np.array(POINTS[scheme.side], np.float64)
    others = [np.delete(points, index) for index in range(len(points))]

    def powers(count: int) -> HostArray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    if step is Step.INPUT:
        return np.array([*([*np.poly(roots)[::-1], 0] for roots in others), np.poly(points)[::-1]])
    if step in (Step.OUTPUT, Step.OUTPUT_GRADIENT):
        return powers(scheme.outputs).T if step is Step.OUTPUT else powers(scheme.outputs)
    divisors = np.array([*(np.prod(point - roots) for point, roots in zip(points, others, strict=True)), 1])
    weights: HostArray = powers(scheme.kernel) / divisors[:, None]
    return weights if step is Step.WEIGHTS else weights.T


def transform(
    scheme: Scheme,
    step: Step,
    source: HostArray,
    target: HostArray,
    tiles: int,
    outside: tuple[HostArray, HostArray],
    *,
    read: Tiling = _WHOLE_IMAGE,
    written: Tiling = _WHOLE_IMAGE,
    panel_stride: int = PANEL_BYTES,
) -> Call:
    """Returns a call that transforms that many tiles of `source` into `target`.

    Channels must be contiguous and fill whole vectors. The target's may be packed as panels, and then `target` is a
    view of the first panel. `outside` is two rows of channels: zeros to read for pixels outside the source, and a dummy
    to write for pixels outside the target. Those have the dtype of the arithmetic, while the others may be bf16.
    """
    assert outside[0].nbytes % VECTOR_BYTES == 0
    source, target = (array.view(BITS) if is_bf16(array.dtype) else array for array in (source, target))
    rows, columns = matrix_of(scheme, step).shape
    arguments = source, read, columns, target, written, rows, panel_stride, tiles, *outside
    return strided_call(_transform, *scheme, int(step), *arguments, constants=3)


def _combine(vectors: Vectors, matrix: HostArray, values: list[Value]) -> list[Value]:
    """Emits matrix @ values. Rows for opposite points differ only in signs, so they share their even and odd sums."""
    builder = vectors.builder

    def dot(terms: list[tuple[float, Value]]) -> Value:
        (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = total if factor == 1 else builder.fmul(total, vectors.constant(factor))
        for factor, value in rest:
            total = vectors.multiply_add(value, vectors.constant(factor), total)
        return total

    def terms(row: HostArray, start: int = 0, stride: int = 1) -> list[tuple[float, Value]]:
        return [term for term in list(zip(row.tolist(), values, strict=True))[start::stride] if term[0]]

    results: list[Value] = []
    while len(results) < len(matrix):
        row, *later = matrix[len(results) :]
        even, odd = terms(row, 0, 2), terms(row, 1, 2)
        signs = (-1) ** np.arange(len(row))
        if later and even and odd and np.array_equal(later[0], row * signs):
            halves = dot(even), dot(odd)
            results += builder.fadd(*halves), builder.fsub(*halves)
        else:
            results.append(dot(terms(row)))
    return results


@intrinsic(prefer_literal=True)
def _transform_vector(
    _: Any, side: Any, kernel: Any, step: Any, likes: Any, sources: Any, source_offset: Any, targets: Any, offset: Any
) -> Any:
    """Computes M tile M^T for one vector of channels.

    `likes` have the dtypes of the arithmetic, the source and the target. `sources` and `targets` hold the address of
    each pixel of the tile.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: list[Value]) -> None:
        vectors = Vectors(builder, likes[0].dtype)
        read, written = (vectors_of(builder, np.dtype(likes[i].dtype.name), vectors.lanes) for i in (1, 2))
        matrix = matrix_of(Scheme(side.literal_value, kernel.literal_value), Step(step.literal_value))
        outputs, inputs = matrix.shape

        def address(table: Value, index: int, offset: Value) -> Value:
            return builder.add(builder.load(cgutils.gep(builder, table, index)), offset)

        def row(i: int) -> list[Value]:
            return [read.load(address(arguments[4], i * inputs + j, arguments[5])) for j in range(inputs)]

        halfway = [_combine(vectors, matrix, row(i)) for i in range(inputs)]
        for j in range(outputs):
            for i, value in enumerate(_combine(vectors, matrix, [partial_row[j] for partial_row in halfway])):
                written.store(address(arguments[6], i * outputs + j, arguments[7]), value)

    return types.void(side, kernel, step, likes, sources, source_offset, targets, offset), generate


@intrinsic
def _address_table(_: Any) -> Any:
    """Allocates a table of one tile's addresses on the stack."""

    def generate(context: Any, builder: Any, signature: Any, arguments: list[Value]) -> Value:
        return cgutils.alloca_once(builder, context.get_value_type(types.int64), size=_MAX_TILE_VALUES)

    return types.CPointer(types.int64)(), generate


@compiled
def _locate(table: Any, array: HostArray, tiling: Tiling, tile: int, side: int, outside: Any) -> None:
    """Fills `table` with the address of each pixel of a tile, or with `outside` for a pixel beyond the image."""
    line, across = divmod(tiling.first + tile, tiling.across)
    image, down = divmod(line, tiling.down)
    top, left = down * tiling.step - tiling.pad, across * tiling.step - tiling.pad
    start = np.int64(array.ctypes.data) + image * array.strides[0]
    for i in range(side):
        for j in range(side):
            is_inside = 0 <= top + i < array.shape[1] and 0 <= left + j < array.shape[2]
            inside = start + (top + i) * array.strides[1] + (left + j) * array.strides[2]
            table[i * side + j] = inside if is_inside else outside


@compiled
def _transform(
    side: int,
    kernel: int,
    step: int,
    source: HostArray,
    read: Tiling,
    read_side: int,
    target: HostArray,
    written: Tiling,
    written_side: int,
    panel_stride: int,
    tiles: int,
    zeros: HostArray,
    spare: HostArray,
) -> None:
    sources, targets = _address_table(), _address_table()
    likes, lanes = (zeros, source, target), VECTOR_BYTES // zeros.itemsize
    for tile in range(tiles):
        _locate(sources, source, read, tile, read_side, np.int64(zeros.ctypes.data))
        _locate(targets, target, written, tile, written_side, np.int64(spare.ctypes.data))
        for channel in range(0, source.shape[3], lanes):
            offset = channel * target.itemsize
            placed = offset // PANEL_BYTES * panel_stride + offset % PANEL_BYTES
            _transform_vector(side, kernel, step, likes, sources, channel * source.itemsize, targets, placed)
