"""Depthwise convolution's kernels, generated for each kernel width. As GEMMs there would be one a channel, with N = 1.

A SIMD lane is a channel, and a tile is a few neighbouring outputs of one row. For each row of the kernel, each input
under the tile is loaded once and multiplied by every tap that meets it: 49 multiply-adds for 20 loads at 7x7.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby, product
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from kilonet.backends.base import Call
from kilonet.backends.cpu.machine_code import WORD, load_function, new_function, read_words
from kilonet.backends.cpu.native_calls import native_call, words
from kilonet.backends.cpu.simd import CACHE_LINE_BYTES, VECTOR_BYTES, Value, Vectors, carried_loop, integer
from kilonet.graph.tensor import HostArray

# A tile's sums and a row of taps must fit 16 registers. At 224 px every width is a multiple of the first.
_TILE_WIDTHS = 7, 8, 6, 5
_PREFETCHED_LINES = 4  # for each tile


class _Form(NamedTuple):
    """What is compiled into a kernel. Output i and tap j meet at input i * step + j * gap."""

    dtype: np.dtype[Any]
    lanes: int
    width: int
    taps: int
    step: int
    gap: int
    is_weight_gradient: bool


def correlate(patches: HostArray, taps: HostArray, y: HostArray, prefetch: HostArray) -> list[Call]:
    """Returns calls that set y to the sum of patches * taps over R and S. They are N,H,W,R,S,C and R,S,C."""
    return list(_calls(patches, taps, y, prefetch, is_weight_gradient=False))


def add_weight_gradient(patches: HostArray, dtaps: HostArray, dy: HostArray, prefetch: HostArray) -> list[Call]:
    """Returns calls that add patches * dy, summed over the pixels, to `dtaps`."""
    return list(_calls(patches, dtaps, dy, prefetch, is_weight_gradient=True))


def _calls(
    patches: HostArray, taps: HostArray, y: HostArray, prefetch: HostArray, is_weight_gradient: bool
) -> Iterator[Call]:
    """One call takes the whole tiles and vectors. What is left along either axis gets a kernel of its own size."""
    images, rows, columns, channels = y.shape
    tile_width = next((width for width in _TILE_WIDTHS if columns % width == 0), _TILE_WIDTHS[0])
    column_stride, tap_row_stride, tap_stride = patches.strides[2:5]
    unit = math.gcd(column_stride, tap_stride)
    parts = product(_whole_and_rest(columns, tile_width), _whole_and_rest(channels, VECTOR_BYTES // y.itemsize))
    for (column, tiles, width), (channel, vectors, lanes) in parts:
        form = _Form(
            y.dtype, lanes, width, taps.shape[1], column_stride // unit, tap_stride // unit, is_weight_gradient
        )
        extents = images, rows, vectors, tiles, len(taps)
        strides = *patches.strides[:2], tap_row_stride, unit, *taps.strides[:2], *y.strides[:3]
        rate = min(prefetch.nbytes // math.prod(extents[:4]) + 1, _PREFETCHED_LINES * CACHE_LINE_BYTES)
        arrays = patches[:, :, column:, :, :, channel:], taps[..., channel:], y[:, :, column:, channel:], prefetch
        table = words(*(array.ctypes.data for array in arrays), *extents, *strides, rate)
        yield native_call(_compiled(form), table, arrays)
        prefetch = prefetch[:0]


def _whole_and_rest(extent: int, length: int) -> list[tuple[int, int, int]]:
    """Each part's start, its number of pieces, and their length."""
    whole, rest = divmod(extent, length)
    return [part for part in ((0, whole, length), (whole * length, 1, rest)) if part[1] * part[2]]


@cache
def _compiled(form: _Form) -> int:
    function = new_function("depthwise")
    _Generator(function, form).emit()
    return load_function(function)


class _Generator:
    def __init__(self, function: ir.Function, form: _Form) -> None:
        self._builder = builder = ir.IRBuilder(function.append_basic_block())
        self._form, self._vectors = form, Vectors(builder, numba.from_dtype(form.dtype), form.lanes)
        self._x, self._taps, self._y, self._fetched, *layout = read_words(builder, function.args[0], 19)
        *self._extents, self._kernel_rows = layout[:5]
        self._x_image, self._x_row, self._x_tap_row, self._x_unit, self._tap_row, self._tap = layout[5:11]
        self._y_image, self._y_row, self._y_column, self._fetch_rate = layout[11:]

    def emit(self) -> None:
        builder, form, address = self._builder, self._form, self._vectors.address
        with cgutils.loop_nest(builder, self._extents, WORD) as indices:
            image, row, vector, tile = indices
            channel = builder.mul(vector, integer(self._vectors.nbytes))
            column = builder.mul(tile, integer(form.width))
            x = address(address(address(self._x, channel), image, self._x_image), row, self._x_row)
            y = address(address(address(self._y, channel), image, self._y_image), row, self._y_row)
            x = address(x, builder.mul(column, integer(form.step)), self._x_unit)
            y = address(y, column, self._y_column)
            self._prefetch(indices)
            tile_kernel = self._weight_gradient if form.is_weight_gradient else self._correlation
            tile_kernel(x, address(self._taps, channel), [address(y, i, self._y_column) for i in range(form.width)])
        builder.ret_void()

    def _prefetch(self, indices: Sequence[Value]) -> None:
        """Fetches this tile's share of an array that is needed next."""
        address, number = self._vectors.address, integer(0)
        for index, extent in zip(indices, self._extents, strict=True):
            number = address(index, number, extent)
        for line in range(_PREFETCHED_LINES):
            self._vectors.prefetch(address(address(self._fetched, number, self._fetch_rate), line, CACHE_LINE_BYTES))

    def _correlation(self, x: Value, taps: Value, outputs: list[Value]) -> None:
        vectors = self._vectors

        def add_row(r: Value, sums: list[Value]) -> list[Value]:
            weights = list(map(vectors.load, self._tap_addresses(taps, r)))
            for value, output, tap in self._products(x, r):
                sums[output] = vectors.multiply_add(value, weights[tap], sums[output])
            return sums

        sums = carried_loop(self._builder, self._kernel_rows, [vectors.constant(0)] * len(outputs), add_row)
        for address, total in zip(outputs, sums, strict=True):
            vectors.store(address, total)

    def _weight_gradient(self, x: Value, dtaps: Value, outputs: list[Value]) -> None:
        """A tile's sums start from zero, so that tiles need not wait for one another, and less is lost to rounding."""
        vectors, gradients = self._vectors, list(map(self._vectors.load, outputs))
        with cgutils.for_range(self._builder, self._kernel_rows) as loop:
            sums = [vectors.constant(0)] * self._form.taps
            for value, output, tap in self._products(x, loop.index):
                sums[tap] = vectors.multiply_add(value, gradients[output], sums[tap])
            for address, total in zip(self._tap_addresses(dtaps, loop.index), sums, strict=True):
                vectors.store(address, self._builder.fadd(vectors.load(address), total))

    def _tap_addresses(self, taps: Value, r: Value) -> list[Value]:
        row = self._vectors.address(taps, r, self._tap_row)
        return [self._vectors.address(row, tap, self._tap) for tap in range(self._form.taps)]

    def _products(self, x: Value, r: Value) -> Iterator[tuple[Value, int, int]]:
        """Loads the inputs of kernel row r from left to right, and yields each with every output and tap it joins."""
        form, vectors = self._form, self._vectors
        row = vectors.address(x, r, self._x_tap_row)
        pairs = sorted((i * form.step + j * form.gap, i, j) for i in range(form.width) for j in range(form.taps))
        for position, meeting in groupby(pairs, lambda pair: pair[0]):
            value = vectors.load(vectors.address(row, position, self._x_unit))
            yield from ((value, output, tap) for _, output, tap in meeting)
