"""Matrix products. The left operand is read where it lies, and the right one as panels a few vectors wide.

BLAS copies both operands at every call, which costs it up to half its speed on the cache-sized pieces used here.
Each output is one chain of multiply-adds along the depth, so no blocking or vector width changes its bits.
"""

from itertools import product as combinations
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kilonet.backends.base import Call
from kilonet.backends.cpu.compiling import compiled, on_views
from kilonet.backends.cpu.simd import REGISTERS, VECTOR_BYTES, Value, Vectors, integer
from kilonet.graph.tensor import HostArray, ceil_div

# A block of sums takes three quarters of the registers.
BLOCK_ROWS = 6
_BLOCK_VECTORS = REGISTERS // 8
PANEL_BYTES = _BLOCK_VECTORS * VECTOR_BYTES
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


def product(left: HostArray, panels: HostArray, out: HostArray, accumulate: bool = False) -> Call:
    """A call that sets or adds `left @ right` to `out`, whose rows must be contiguous. All may have a leading axis."""
    if out.ndim == 2:
        left, panels, out = left[None], panels[None], out[None]
    assert left.shape[:2] == out.shape[:2] and (out.shape[2] == 1 or out.strides[2] == out.itemsize)
    assert panels.shape == (len(out), *panels_shape(left.shape[2], out.shape[2], out.dtype))
    return on_views(_multiply, left, panels, out, accumulate)


@intrinsic
def _multiply_block(_: Any, like: Any, left: Any, right: Any, out: Any, extents: Any, accumulate: Any) -> Any:
    """Operands are an address and their strides, and `extents` the rows, columns and depth that there are."""

    def generate(context: Any, builder: Any, signature: Any, arguments: list[Value]) -> None:
        vectors = Vectors(context, builder, like)
        (a, a_row, a_depth), (b, b_depth), (c, c_row), (rows, columns, depth) = (
            cgutils.unpack_tuple(builder, argument) for argument in arguments[1:5]
        )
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
        a_rows = [vectors.address(a, row, a_row) for row in own_rows]
        with cgutils.for_range(builder, depth) as loop:
            b_row = vectors.address(b, loop.index, b_depth)
            factors = [vectors.load(vectors.address(b_row, vector, vectors.nbytes)) for vector in range(_BLOCK_VECTORS)]
            for row in range(BLOCK_ROWS):
                value = vectors.load_spread(vectors.address(a_rows[row], loop.index, a_depth))
                for vector, factor in enumerate(factors):
                    total = sums[row, vector]
                    builder.store(vectors.multiply_add(value, factor, builder.load(total)), total)
        move_sums(storing=True)

    return types.void(like, left, right, out, extents, accumulate), generate


@compiled
def _multiply(left: HostArray, panels: HostArray, out: HostArray, accumulate: bool) -> None:
    planes, rows, columns = out.shape
    _, panel_count, depth, width = panels.shape
    a_plane, a_row, a_depth = left.strides
    b_plane, b_panel, b_depth, _ = panels.strides
    c_plane, c_row, _ = out.strides
    for plane in range(planes):
        a = np.int64(left.ctypes.data) + plane * a_plane
        b = np.int64(panels.ctypes.data) + plane * b_plane
        c = np.int64(out.ctypes.data) + plane * c_plane
        for first_panel in range(0, panel_count, _PANELS_AT_A_TIME):
            for first in range(0, depth, _DEPTH_AT_A_TIME):
                for row in range(0, rows, BLOCK_ROWS):
                    for panel in range(first_panel, min(first_panel + _PANELS_AT_A_TIME, panel_count)):
                        _multiply_block(
                            out,
                            (a + row * a_row + first * a_depth, a_row, a_depth),
                            (b + panel * b_panel + first * b_depth, b_depth),
                            (c + row * c_row + panel * PANEL_BYTES, c_row),
                            (rows - row, columns - panel * width, min(depth - first, _DEPTH_AT_A_TIME)),
                            accumulate or first > 0,
                        )
