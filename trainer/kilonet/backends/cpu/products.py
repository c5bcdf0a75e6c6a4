"""Matrix products. The left operand is read where it lies, and the right one as panels a few vectors wide.

BLAS copies both operands at every call, which costs it up to half its speed on the cache-sized pieces used here.
Each output is one chain of multiply-adds along the depth, so no blocking or vector width changes its bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product as combinations
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kilonet.backends.base import Call
from kilonet.backends.cpu.compiling import compiled, strided_call
from kilonet.backends.cpu.simd import CACHE_LINE_BYTES, REGISTERS, VECTOR_BYTES, Value, Vectors, integer
from kilonet.graph.tensor import HostArray, ceil_div

# A block of sums takes three quarters of the registers.
BLOCK_ROWS = 6
_BLOCK_VECTORS = REGISTERS // 8
PANEL_BYTES = _BLOCK_VECTORS * VECTOR_BYTES
# So many columns are whole panels on any processor.
WHOLE_PANELS = 64
# So much of the right operand is used at a time that it stays in L2, and a block's rows of the left one in L1.
_DEPTH_AT_A_TIME = 256
_PANELS_AT_A_TIME = 768 // PANEL_BYTES


def panels_shape(depth: int, columns: int, dtype: np.dtype[Any]) -> tuple[int, int, int]:
    width = PANEL_BYTES // dtype.itemsize
    return ceil_div(columns, width), depth, width


def as_panels(rows: HostArray) -> HostArray:
    """A view of a matrix in scratch memory, which may be read past its rows' ends."""
    shape = panels_shape(len(rows), rows.shape[1], rows.dtype)
    return np.lib.stride_tricks.as_strided(rows, shape, (PANEL_BYTES, *rows.strides))


@dataclass(frozen=True)
class Indirect:
    """A left operand whose value i, j lies `rows[i] + columns[j]` bytes from the start of `memory`."""

    memory: HostArray  # with three axes, of which the first counts products
    rows: HostArray
    columns: HostArray

    @staticmethod
    def of(matrix: "HostArray | Indirect") -> "Indirect":
        if isinstance(matrix, Indirect):
            return matrix
        memory = matrix if matrix.ndim == 3 else matrix[None]
        return Indirect(memory, *map(_offsets, memory.shape[1:], memory.strides[1:]))


@lru_cache(1024)
def _offsets(count: int, stride: int) -> HostArray:
    return np.arange(count, dtype=np.int64) * stride


def product(
    left: HostArray | Indirect,
    panels: HostArray,
    out: HostArray,
    accumulate: bool = False,
    ahead: Sequence[HostArray] = (),
) -> Call:
    """A call that sets or adds `left @ right` to `out`, whose rows must be contiguous. All may have a leading axis.

    Memory would idle meanwhile, so it brings the contiguous arrays of `ahead` into the cache for the calls that follow.
    """
    left = Indirect.of(left)
    if out.ndim == 2:
        panels, out = panels[None], out[None]
    assert (len(left.memory), len(left.rows)) == out.shape[:2] and (out.shape[2] == 1 or out.strides[2] == out.itemsize)
    assert panels.shape == (len(out), *panels_shape(len(left.columns), out.shape[2], out.dtype))
    spans = [(array.ctypes.data, array.nbytes) for array in ahead if array.flags.c_contiguous]
    fetches = np.array(spans, np.int64).reshape(-1, 2)
    return strided_call(_multiply, left.memory, left.rows, left.columns, panels, out, accumulate, fetches)


@intrinsic
def _multiply_block(
    _: Any, like: Any, left: Any, right: Any, out: Any, extents: Any, accumulate: Any, fetch: Any
) -> Any:
    """Operands are an address and their strides, or for the left one the addresses of its offsets.

    `extents` are the rows, columns and depth that there are. `fetch` is an address, and its stride along the depth.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: list[Value]) -> None:
        vectors = Vectors(context, builder, like)
        (a, a_row_offsets, a_depth_offsets), (b, b_depth), (c, c_row), (rows, columns, depth) = (
            cgutils.unpack_tuple(builder, argument) for argument in arguments[1:5]
        )
        fetched, fetch_stride = cgutils.unpack_tuple(builder, arguments[6])

        def offset(table: Value, index: Value) -> Value:
            return builder.load(builder.inttoptr(vectors.address(table, index, 8), index.type.as_pointer()))

        # Rows past the last repeat it, and store the same values again.
        last = builder.sub(rows, integer(1))
        own_rows = [integer(row) for row in range(BLOCK_ROWS)]
        own_rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in own_rows]
        places = list(combinations(range(BLOCK_ROWS), range(_BLOCK_VECTORS)))
        sums = {place: cgutils.alloca_once_value(builder, vectors.constant(0)) for place in places}

        def move_sums(storing: bool) -> None:
            is_whole = builder.icmp_signed(">=", columns, integer(_BLOCK_VECTORS * vectors.lanes))
            with builder.if_else(is_whole, likely=True) as branches:
                for branch, is_masked in zip(branches, (False, True), strict=True):
                    with branch:
                        for row, vector in places:
                            address = vectors.address(vectors.address(c, own_rows[row], c_row), vector, vectors.nbytes)
                            mask = vectors.lanes_before(columns, vector * vectors.lanes) if is_masked else None
                            if storing:
                                vectors.store(address, builder.load(sums[row, vector]), mask)
                            else:
                                builder.store(vectors.load(address, mask), sums[row, vector])

        with builder.if_then(arguments[5]):
            move_sums(storing=False)
        a_rows = [vectors.address(a, offset(a_row_offsets, row)) for row in own_rows]
        with cgutils.for_range(builder, depth) as loop:
            vectors.prefetch(vectors.address(fetched, loop.index, fetch_stride))
            a_column, b_row = offset(a_depth_offsets, loop.index), vectors.address(b, loop.index, b_depth)
            factors = [vectors.load(vectors.address(b_row, vector, vectors.nbytes)) for vector in range(_BLOCK_VECTORS)]
            for row in range(BLOCK_ROWS):
                value = vectors.load_spread(vectors.address(a_rows[row], a_column))
                for vector, factor in enumerate(factors):
                    total = sums[row, vector]
                    builder.store(vectors.multiply_add(value, factor, builder.load(total)), total)
        move_sums(storing=True)

    return types.void(like, left, right, out, extents, accumulate, fetch), generate


@compiled
def _multiply(
    left: HostArray,
    row_offsets: HostArray,
    depth_offsets: HostArray,
    panels: HostArray,
    out: HostArray,
    accumulate: bool,
    fetches: HostArray,
) -> None:
    planes, rows, columns = out.shape
    _, panel_count, depth, width = panels.shape
    a_rows, a_depths = np.int64(row_offsets.ctypes.data), np.int64(depth_offsets.ctypes.data)
    b_plane, b_panel, b_depth, _ = panels.strides
    c_plane, c_row, _ = out.strides
    # The fetching is spread evenly over the product, at no more than a line for each step along the depth.
    turns = planes * (rows // BLOCK_ROWS + 1) * panel_count * depth
    fetch_bytes = 0
    for span in range(len(fetches)):  # not `sum`: see `compiled`
        fetch_bytes += fetches[span, 1]
    pace = min(fetch_bytes // turns + 1, CACHE_LINE_BYTES)
    span, fetched, unfetched = 0, np.int64(out.ctypes.data), 0
    for plane in range(planes):
        a = np.int64(left.ctypes.data) + plane * left.strides[0]
        b = np.int64(panels.ctypes.data) + plane * b_plane
        c = np.int64(out.ctypes.data) + plane * c_plane
        for first_panel in range(0, panel_count, _PANELS_AT_A_TIME):
            for first in range(0, depth, _DEPTH_AT_A_TIME):
                own_depth = min(depth - first, _DEPTH_AT_A_TIME)
                for row in range(0, rows, BLOCK_ROWS):
                    for panel in range(first_panel, min(first_panel + _PANELS_AT_A_TIME, panel_count)):
                        if unfetched <= 0 and span < len(fetches):
                            span, fetched, unfetched = span + 1, fetches[span, 0], fetches[span, 1]
                        stride = pace if unfetched > 0 else 0
                        _multiply_block(
                            out,
                            (a, a_rows + 8 * row, a_depths + 8 * first),
                            (b + panel * b_panel + first * b_depth, b_depth),
                            (c + row * c_row + panel * PANEL_BYTES, c_row),
                            (rows - row, columns - panel * width, own_depth),
                            accumulate or first > 0,
                            (fetched, stride),
                        )
                        fetched, unfetched = fetched + stride * own_depth, unfetched - stride * own_depth
