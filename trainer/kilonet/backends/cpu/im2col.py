"""im2col: the patch matrix, whose row p holds all the inputs of output pixel p, for one group of a convolution."""

from functools import lru_cache, partial

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu.batch_norm_loops import normalize
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.compiling import compiled, inlined
from kilonet.backends.cpu.gemm import IndirectMatrix
from kilonet.backends.cpu.packing import COPY_BYTES, copy_vector
from kilonet.graph.ops import Normalization
from kilonet.graph.tensor import HostArray

# With fewer channels, as a first layer has, the runs that im2col copies are too short to be worth copying.
_MIN_GATHERED_CHANNELS = 8


class PatchMatrix:
    """Builds the patch matrix of one group from x, whole or in chunks, and applies the prologue on the way.

    For a 1x1 convolution x already is that matrix, and `in_place` is a view of it.
    """

    def __init__(
        self, binder: Binder, geometry: ConvGeometry, x: HostArray, group: int, prologue: Normalization | None
    ) -> None:
        self.geometry = g = geometry
        self._binder, self._norm = binder, binder.norm(prologue) if prologue else None
        self._x, self._first_channel = x.reshape(-1, g.channels), group * g.group_channels
        self._group_x = self._x[:, self._first_channel : self._first_channel + g.group_channels]
        self._is_pointwise = (g.kernel_rows, g.kernel_columns, g.stride, g.pad) == (1, 1, 1, 0)
        self.in_place = self._group_x if self._is_pointwise and not prologue else None
        self.is_indirect = g.channels < _MIN_GATHERED_CHANNELS and not (self._is_pointwise or prologue)

    def workspace(self, name: object, rows: int) -> HostArray:
        """Scratch memory for that many rows. Each row is padded beyond the patch size."""
        return self._binder.scratch.padded_rows(name, rows, self.geometry.patch_size)

    def chunk(self, task: int, rows: slice) -> tuple[list[Call], HostArray]:
        """Returns the calls that build those rows, and the array that will hold them."""
        if self.in_place is not None:
            return [], self.in_place[rows]
        if self._is_pointwise:
            return self._normalized(task, rows)
        workspace = self.workspace(("left", self._binder.threads.thread_of(task)), rows.stop - rows.start)
        return self._gathering(task, rows, workspace), workspace[:, : self.geometry.patch_size]

    def source(self, rows: slice) -> HostArray:
        """The part of x that those rows are built from, for prefetching."""
        return self._x[rows if self._is_pointwise or rows.start == rows.stop else self._input_pixels(rows)]

    def indirect(self) -> tuple[Call, IndirectMatrix]:
        """Returns the call that makes a padded copy of x, and the whole matrix as offsets into that copy."""
        g = self.geometry
        padded = self._binder.scratch.take(
            "input", g.images, g.height + 2 * g.pad, g.width + 2 * g.pad, g.group_channels
        )
        inside = padded[:, g.pad : g.pad + g.height, g.pad : g.pad + g.width]
        group_x = self._group_x.reshape(inside.shape)

        def calls_for(task: int, images: slice) -> list[Call]:
            return [partial(padded[images].fill, 0), partial(np.copyto, inside[images], group_x[images])]

        offsets = _patch_offsets(g, padded.strides)
        return self._binder.by_chunks(padded.shape, calls_for), IndirectMatrix(
            padded.reshape(1, g.images, -1), *offsets
        )

    def whole(self) -> tuple[list[Call], HostArray]:
        """Returns the calls that build the whole matrix, and the array that will hold it."""
        if self.in_place is not None:
            return [], self.in_place
        workspace = self.workspace("left", self.geometry.pixels)
        gathering = self._binder.by_chunks(
            workspace.shape, lambda task, rows: self._gathering(task, rows, workspace[rows])
        )
        return [gathering], workspace[:, : self.geometry.patch_size]

    def clear(self, pixels: slice) -> Call:
        """Returns a call that zeroes the group's channels in those pixels of x."""
        return partial(self._group_x[pixels].fill, 0)

    def scatter(self, workspace: HostArray, rows: slice) -> Call:
        """Returns a call that adds those rows of patches to x: col2im, the transpose of gathering."""
        return partial(_scatter_add, self._x.reshape(-1), workspace, rows.start, self._first_channel, self.geometry)

    def _gathering(self, task: int, rows: slice, workspace: HostArray) -> list[Call]:
        if self._norm is None:
            return [partial(_gather, self._x.reshape(-1), workspace, rows.start, self._first_channel, self.geometry)]
        seen = self._input_pixels(rows)
        calls, x = self._normalized(task, seen)
        return [*calls, partial(_gather, x.reshape(-1), workspace, rows.start, -seen.start * x.shape[1], self.geometry)]

    def _normalized(self, task: int, pixels: slice) -> tuple[list[Call], HostArray]:
        assert self._norm
        workspace = self._binder.scratch.take(("input", self._binder.threads.thread_of(task)), *self._x[pixels].shape)
        return [partial(normalize, self._x[pixels], None, workspace, self._norm)], workspace

    def _input_pixels(self, rows: slice) -> slice:
        g = self.geometry

        def line_start(pixel: int, taps: int) -> int:
            image, row = divmod(pixel // g.columns, g.rows)
            return (image * g.height + min(max(row * g.stride - g.pad + taps, 0), g.height)) * g.width

        return slice(line_start(rows.start, 0), line_start(rows.stop - 1, g.kernel_rows))


@lru_cache(8)
def _patch_offsets(g: ConvGeometry, strides: tuple[int, ...]) -> tuple[HostArray, HostArray]:
    """The byte offsets of each patch's corner in a padded x, and of a patch's values from its corner."""
    image, row, column, channel = strides
    images, rows, columns = np.ogrid[: g.images, : g.rows, : g.columns]
    r, s, c = np.ogrid[: g.kernel_rows, : g.kernel_columns, : g.group_channels]
    corners = images * image + (rows * row + columns * column) * g.stride
    return corners.ravel(), (r * row + s * column + c * channel).ravel()


@compiled
def _gather(x: HostArray, patches: HostArray, first_pixel: int, shift: int, g: ConvGeometry) -> None:
    """Fills rows of the patch matrix from the flat x. `shift` is added to every index into x."""
    height, width, channels, rows, columns = g.height, g.width, g.channels, g.rows, g.columns
    kernel_rows, kernel_columns, stride, pad = g.kernel_rows, g.kernel_columns, g.stride, g.pad
    group_channels = g.group_channels
    line = kernel_columns * group_channels
    image, row, column = first_pixel // (rows * columns), first_pixel // columns % rows, first_pixel % columns
    for target in patches:
        top, left = row * stride - pad, column * stride - pad
        corner = ((image * height + top) * width + left) * channels + shift
        is_inside = 0 <= top <= height - kernel_rows and 0 <= left <= width - kernel_columns
        if is_inside and group_channels == channels:  # the taps of a kernel row are one run of memory
            for r in range(kernel_rows):
                _copy(x, corner + r * width * channels, target, r * line, line)
        else:
            if not is_inside:
                target[:] = 0
            for r in range(max(-top, 0), min(height - top, kernel_rows)):
                for s in range(max(-left, 0), min(width - left, kernel_columns)):
                    _copy(x, corner + (r * width + s) * channels, target, r * line + s * group_channels, group_channels)
        image, row, column = _next_pixel(image, row, column, rows, columns)


@compiled
def _scatter_add(dx: HostArray, patches: HostArray, first_pixel: int, first_channel: int, g: ConvGeometry) -> None:
    height, width, channels, rows, columns = g.height, g.width, g.channels, g.rows, g.columns
    kernel_rows, kernel_columns, stride, pad = g.kernel_rows, g.kernel_columns, g.stride, g.pad
    group_channels = g.group_channels
    line = kernel_columns * group_channels
    image, row, column = first_pixel // (rows * columns), first_pixel // columns % rows, first_pixel % columns
    for source in patches:
        top, left = row * stride - pad, column * stride - pad
        first_tap, end_tap = max(-left, 0), min(width - left, kernel_columns)
        taps_per_run = max(end_tap - first_tap, 1) if group_channels == channels else 1
        for r in range(max(-top, 0), min(height - top, kernel_rows)):
            origin = ((image * height + top + r) * width + left) * channels + first_channel
            for s in range(first_tap, end_tap, taps_per_run):
                _add(source, r * line + s * group_channels, dx, origin + s * channels, taps_per_run * group_channels)
        image, row, column = _next_pixel(image, row, column, rows, columns)


@inlined
def _next_pixel(image: int, row: int, column: int, rows: int, columns: int) -> tuple[int, int, int]:
    if column + 1 < columns:
        return image, row, column + 1
    return (image, row + 1, 0) if row + 1 < rows else (image + 1, 0, 0)


@inlined
def _copy(source: HostArray, origin: int, target: HostArray, start: int, length: int) -> None:
    """Copies a run of values. A first layer's are too short for the compiler's loop, so the last vector overlaps."""
    size = source.itemsize
    side = COPY_BYTES // size
    if length < side:
        for i in range(length):
            target[start + i] = source[origin + i]
        return
    source_at, target_at = np.int64(source.ctypes.data) + origin * size, np.int64(target.ctypes.data) + start * size
    last, offset = (length - side) * size, 0
    while offset < last:
        copy_vector(source, source_at + offset, target_at + offset)
        offset += COPY_BYTES
    copy_vector(source, source_at + last, target_at + last)


@inlined
def _add(source: HostArray, origin: int, target: HostArray, start: int, length: int) -> None:
    # max(index, 0) tells the compiler that no index counts from the end, and only then does it vectorise.
    origin, start = max(origin, 0), max(start, 0)
    for i in range(length):
        target[start + i] += source[origin + i]
