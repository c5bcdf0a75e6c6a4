"""GEMM. The left operand is read in place, and the right one is packed into panels that are a few SIMD vectors wide.

BLAS copies both operands at every call, which costs it up to half its speed on the cache-sized problems used here. Each
output is one chain of multiply-adds along K, so results are bitwise identical for any blocking or vector width.

The operands are floats, or both are pairs of bf16 values, and then K counts pairs and the output is float32.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kilonet.backends.base import Call
from kilonet.backends.cpu.bf16 import multiply_add_pairs
from kilonet.backends.cpu.compiling import compiled, strided_call
from kilonet.backends.cpu.simd import CACHE_LINE_BYTES, REGISTERS, VECTOR_BYTES, Value, Vectors, carried_loop, integer
from kilonet.graph.tensor import HostArray, ceil_div

# A tile of accumulators takes three quarters of the registers.
TILE_ROWS = 6
_TILE_VECTORS = REGISTERS // 8
PANEL_BYTES = _TILE_VECTORS * VECTOR_BYTES
# A multiple of this many columns is whole panels on any processor.
PANEL_MULTIPLE = 64
# Cache blocking: a block of the right operand stays in L2, and a tile's rows of the left operand in L1.
_BLOCK_K, _BLOCK_K_BY_COLUMNS = 384, 96
_BLOCK_PANELS = 512 // PANEL_BYTES


def panels_shape(k: int, columns: int, dtype: np.dtype[Any]) -> tuple[int, int, int]:
    """The shape of a packed K by `columns` matrix: (panels, K, columns in a panel)."""
    width = PANEL_BYTES // dtype.itemsize
    return ceil_div(columns, width), k, width


def as_panels(rows: HostArray) -> HostArray:
    """Views a matrix, or a batch of them, as panels without packing it."""
    *batch, k, columns = rows.shape
    strides = *rows.strides[:-2], PANEL_BYTES, rows.strides[-2], rows.itemsize
    return np.lib.stride_tricks.as_strided(rows, (*batch, *panels_shape(k, columns, rows.dtype)), strides)


@dataclass(frozen=True)
class IndirectMatrix:
    """A left operand whose element i, j lies `rows[i] + columns[j]` bytes from the start of `memory`."""

    memory: HostArray  # with three axes, of which the first is the batch of GEMMs
    rows: HostArray
    columns: HostArray

    @staticmethod
    def of(matrix: "HostArray | IndirectMatrix") -> "IndirectMatrix":
        if isinstance(matrix, IndirectMatrix):
            return matrix
        memory = matrix if matrix.ndim == 3 else matrix[None]
        rows, columns = (offsets(memory.shape[axis : axis + 1], memory.strides[axis : axis + 1]) for axis in (1, 2))
        return IndirectMatrix(memory, rows, columns)


@lru_cache(1024)
def offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> HostArray:
    """The byte offset of each element of such an array, in row-major order."""
    steps = (index * stride for index, stride in zip(np.indices(shape, np.int64, sparse=True), strides, strict=True))
    return np.ravel(sum(steps))


def gemm(
    left: HostArray | IndirectMatrix,
    panels: HostArray,
    out: HostArray,
    accumulate: bool = False,
    prefetch: Sequence[HostArray] = (),
) -> Call:
    """Returns a call that sets `out` to `left @ right`, or adds that to it. `panels` is `right`, packed.

    The rows of `out` must be contiguous. All operands may have a leading batch axis. The memory bus would idle during
    the GEMM, so it prefetches the arrays of `prefetch` for the calls that follow. Each is contiguous, or a matrix whose
    rows are.
    """
    left = IndirectMatrix.of(left)
    if out.ndim == 2:
        panels, out = panels[None], out[None]
    assert (len(left.memory), len(left.rows)) == out.shape[:2] and (out.shape[2] == 1 or out.strides[2] == out.itemsize)
    assert left.memory.dtype == panels.dtype and panels.itemsize == out.itemsize
    assert panels.shape == (len(out), *panels_shape(len(left.columns), out.shape[2], out.dtype))
    fetches = np.array([_runs(array) for array in prefetch if array.size], np.int64).reshape(-1, 4)
    return strided_call(_gemm, left.memory, left.rows, left.columns, panels, out, accumulate, fetches)


def _runs(array: HostArray) -> tuple[int, int, int, int]:
    """The array as runs of memory: the first one's address, their length in bytes, their number and their stride."""
    count = 1 if array.flags.c_contiguous else len(array)
    return array.ctypes.data, array.nbytes // count, count, array.strides[0]


@intrinsic
def _micro_kernel(_: Any, like: Any, left: Any, right: Any, out: Any, extents: Any, accumulate: Any, fetch: Any) -> Any:
    """Computes one register tile of the output: TILE_ROWS rows of one panel.

    `like` has the operands' dtype. `left` is its address and the addresses of its row and K offsets. `right` and
    `out` are an address and a row stride. `extents` is the rows and columns that remain, and K. `fetch` is an address
    to prefetch, and how far it moves at each step along K.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: list[Value]) -> None:
        in_pairs, operands = isinstance(like.dtype, types.Integer), Vectors(builder, like.dtype)
        vectors = Vectors(builder, types.float32) if in_pairs else operands
        multiply_add = partial(multiply_add_pairs, vectors) if in_pairs else vectors.multiply_add
        (a, a_row_offsets, a_k_offsets), (b, b_k_stride), (c, c_row), (rows, columns, k) = (
            cgutils.unpack_tuple(builder, argument) for argument in arguments[1:5]
        )
        fetched, fetch_stride = cgutils.unpack_tuple(builder, arguments[6])

        def offset(table: Value, index: Value) -> Value:
            return builder.load(builder.inttoptr(vectors.address(table, index, 8), index.type.as_pointer()))

        # Rows past the last repeat it, and store the same values again.
        last = builder.sub(rows, integer(1))
        tile_rows = [integer(row) for row in range(TILE_ROWS)]
        tile_rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in tile_rows]
        a_rows = [vectors.address(a, offset(a_row_offsets, row)) for row in tile_rows]
        # The next tile would otherwise wait for its part of `out`.
        with builder.if_then(builder.icmp_signed(">", columns, integer(_TILE_VECTORS * vectors.lanes))):
            for row, line in itertools.product(range(TILE_ROWS), range(0, PANEL_BYTES, CACHE_LINE_BYTES)):
                vectors.prefetch(vectors.address(vectors.address(c, row, c_row), PANEL_BYTES + line))

        def compute_tile(width: int, is_masked: bool) -> None:
            """`width` is in vectors. Only the last can be masked, as masked stores are slow on AMD's processors."""
            mask = vectors.mask_below(columns, (width - 1) * vectors.lanes) if is_masked else None

            def row_at(start: Value) -> list[tuple[Value, Value]]:
                masks = enumerate([None] * (width - 1) + [mask])
                return [(vectors.address(start, vector, vectors.nbytes), lanes) for vector, lanes in masks]

            places = [place for row in tile_rows for place in row_at(vectors.address(c, row, c_row))]
            initial = [cgutils.alloca_once_value(builder, vectors.constant(0)) for _ in places]
            with builder.if_then(arguments[5]):
                for accumulator, place in zip(initial, places, strict=True):
                    builder.store(vectors.load(*place), accumulator)

            def step(_: Value, carried: list[Value]) -> list[Value]:
                k_offset, b_row, ahead, *sums = carried
                vectors.prefetch(ahead)
                a_column = offset(k_offset, integer(0))
                factors = [operands.load(*place) for place in row_at(b_row)]
                values = (operands.load_broadcast(vectors.address(a_row, a_column)) for a_row in a_rows)
                products = ((value, factor) for value in values for factor in factors)
                sums = [multiply_add(*product, total) for product, total in zip(products, sums, strict=True)]
                return [*map(builder.add, carried[:3], (integer(8), b_k_stride, fetch_stride)), *sums]

            totals = carried_loop(builder, k, [a_k_offsets, b, fetched, *map(builder.load, initial)], step)[3:]
            for total, (address, lanes) in zip(totals, places, strict=True):
                vectors.store(address, total, lanes)

        def choose_tile(shapes: list[tuple[int, bool]]) -> None:
            """Takes the first shape that the remaining columns fill."""
            (width, is_masked), *narrower = shapes
            if not narrower:
                return compute_tile(width, is_masked)
            least = (width - 1) * vectors.lanes + 1 if is_masked else width * vectors.lanes
            with builder.if_else(builder.icmp_signed(">=", columns, integer(least)), likely=True) as (fits, otherwise):
                with fits:
                    compute_tile(width, is_masked)
                with otherwise:
                    return choose_tile(narrower)

        choose_tile(list(itertools.product(range(_TILE_VECTORS, 0, -1), (False, True))))

    return types.void(like, left, right, out, extents, accumulate, fetch), generate


@compiled
def _gemm(
    left: HostArray,
    row_offsets: HostArray,
    k_offsets: HostArray,
    panels: HostArray,
    out: HostArray,
    accumulate: bool,
    fetches: HostArray,
) -> None:
    """Runs the micro-kernel over a batch of GEMMs. Each row of `fetches` has the `_runs` of an array to prefetch."""
    planes, rows, columns = out.shape
    _, panel_count, k, width = panels.shape
    a_rows, a_ks = np.int64(row_offsets.ctypes.data), np.int64(k_offsets.ctypes.data)
    b_plane, b_panel, b_k_stride, _ = panels.strides
    c_plane, c_row, _ = out.strides
    # Prefetches are spread evenly over the GEMM, at no more than one cache line for each step along K.
    k_steps = planes * (rows // TILE_ROWS + 1) * panel_count * k
    fetch_bytes = 0
    for span in range(len(fetches)):  # not `sum`: see `compiled`
        fetch_bytes += fetches[span, 1] * fetches[span, 2]
    bytes_per_step = min(fetch_bytes // k_steps + 1, CACHE_LINE_BYTES)
    span, run, fetched, unfetched = 0, 0, np.int64(out.ctypes.data), 0
    # A left operand that is read by columns brings a cache line into L1 at each step.
    is_by_columns = k > 1 and k_offsets[1] - k_offsets[0] >= CACHE_LINE_BYTES
    longest_k = _BLOCK_K_BY_COLUMNS if is_by_columns else _BLOCK_K
    for plane in range(planes):
        a = np.int64(left.ctypes.data) + plane * left.strides[0]
        b = np.int64(panels.ctypes.data) + plane * b_plane
        c = np.int64(out.ctypes.data) + plane * c_plane
        for first_panel in range(0, panel_count, _BLOCK_PANELS):
            for first in range(0, k, longest_k):
                block_k = min(k - first, longest_k)
                for row in range(0, rows, TILE_ROWS):
                    for panel in range(first_panel, min(first_panel + _BLOCK_PANELS, panel_count)):
                        if unfetched <= 0 and span < len(fetches):
                            fetched, unfetched = fetches[span, 0] + run * fetches[span, 3], fetches[span, 1]
                            span, run = (span, run + 1) if run + 1 < fetches[span, 2] else (span + 1, 0)
                        stride = bytes_per_step if unfetched > 0 else 0
                        _micro_kernel(
                            panels,
                            (a, a_rows + 8 * row, a_ks + 8 * first),
                            (b + panel * b_panel + first * b_k_stride, b_k_stride),
                            (c + row * c_row + panel * PANEL_BYTES, c_row),
                            (rows - row, columns - panel * width, block_k),
                            accumulate or first > 0,
                            (fetched, stride),
                        )
                        fetched, unfetched = fetched + stride * block_k, unfetched - stride * block_k
