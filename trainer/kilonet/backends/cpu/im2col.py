"""im2col: the patch matrix, whose row p holds all the inputs of output pixel p, where there is one group."""

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu import simd
from kilonet.backends.cpu.bf16 import PAIR
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.compiling import compiled, inlined, loop_call
from kilonet.backends.cpu.expression_loop import clear, copy
from kilonet.backends.cpu.gemm import IndirectMatrix, offsets
from kilonet.backends.cpu.packing import COPY_BYTES, copy_vector
from kilonet.backends.cpu.row_operands import prologue_loop
from kilonet.graph.ops import Normalization
from kilonet.graph.tensor import HostArray

# With fewer channels, as a first layer has, the runs that im2col copies are too short to be worth copying.
_MIN_GATHERED_CHANNELS = 8


def multiplies_pairs(binder: Binder, g: ConvGeometry) -> bool:
    """Whether the direct method's GEMMs take pairs of bf16 values. Otherwise bf16 is widened for them."""
    has_whole_pairs = g.channels % 2 == g.filters % 2 == 0
    return binder.in_bf16 and simd.HAS_BF16_PRODUCTS and has_whole_pairs and g.channels >= _MIN_GATHERED_CHANNELS


class PatchMatrix:
    """Builds the patch matrix from x, whole or in chunks, and applies the prologue on the way.

    For a 1x1 convolution x already is that matrix, and `in_place` is a view of it. One that is built is bf16 only if
    the GEMMs take pairs, so that each value of x is widened once, and not for every patch.
    """

    def __init__(self, binder: Binder, geometry: ConvGeometry, x: HostArray, prologue: Normalization | None) -> None:
        self.geometry = g = geometry
        self._binder, self._normalize = binder, prologue_loop(binder, prologue) if prologue else None
        self._x, self.in_pairs = x.reshape(-1, g.channels), multiplies_pairs(binder, g)
        self._dtype = x.dtype if self.in_pairs else np.dtype(binder.float_type)
        is_unpadded = g.row_pad == g.column_pad == 0
        self._is_pointwise = is_unpadded and g.kernel_rows == g.kernel_columns == g.row_stride == g.column_stride == 1
        self.in_place = self._x if self._is_pointwise and not prologue else None
        self.is_indirect = g.channels < _MIN_GATHERED_CHANNELS and not (self._is_pointwise or prologue)

    def chunk(self, task: int, rows: slice) -> tuple[list[Call], HostArray]:
        """Returns the calls that build those rows, and the array that will hold them."""
        if self.in_place is not None:
            return [], self.in_place[rows]
        if self._is_pointwise:
            return self._prepared(task, rows)
        workspace = self._workspace(("left", self._binder.threads.thread_of(task)), rows.stop - rows.start)
        return self._gathering(task, rows, workspace), workspace[:, : self.geometry.patch_size]

    def source(self, rows: slice) -> HostArray:
        """The part of x that those rows are built from, for prefetching."""
        return self._x[rows if self._is_pointwise or rows.start == rows.stop else self._input_pixels(rows)]

    def indirect(self) -> tuple[Call, IndirectMatrix]:
        """Returns the call that makes a padded copy of x, and the whole matrix as offsets into that copy."""
        g = self.geometry
        padded = self._binder.scratch.take(
            "input", g.images, g.height + 2 * g.row_pad, g.width + 2 * g.column_pad, g.channels
        )
        inside = padded[:, g.row_pad : g.row_pad + g.height, g.column_pad : g.column_pad + g.width]
        inside = inside.reshape(g.images, g.height, -1)
        x = self._x.reshape(inside.shape)

        def calls_for(task: int, images: slice) -> list[Call]:
            return [clear(padded[images]), copy(x[images], inside[images])]

        image, row, column, channel = padded.strides
        corners = offsets((g.images, g.rows, g.columns), (image, g.row_stride * row, g.column_stride * column))
        patch_shape = g.kernel_rows, g.kernel_columns, g.channels
        values = offsets(patch_shape, (g.row_dilation * row, g.column_dilation * column, channel))
        matrix = IndirectMatrix(padded.reshape(1, g.images, -1), corners, values)
        return self._binder.by_chunks(padded.shape, calls_for), matrix

    def whole(self) -> tuple[list[Call], HostArray]:
        """Returns the calls that build the whole matrix, and the array that will hold it."""
        if self.in_place is not None:
            return [], self.in_place
        workspace = self._workspace("left", self.geometry.pixels)
        gathering = self._binder.by_chunks(
            workspace.shape, lambda task, rows: self._gathering(task, rows, workspace[rows])
        )
        return [gathering], workspace[:, : self.geometry.patch_size]

    def _workspace(self, name: object, rows: int) -> HostArray:
        """Scratch memory for that many rows. Each row is padded beyond the patch size."""
        words = self.geometry.patch_size // (2 if self.in_pairs else 1)
        return self._binder.scratch.padded_rows(name, rows, words).view(self._dtype)

    def _gathering(self, task: int, rows: slice, workspace: HostArray) -> list[Call]:
        g, seen = self.geometry, self._input_pixels(rows)
        calls, x = self._prepared(task, seen)
        if self.in_pairs:
            g, x, workspace = g._replace(channels=g.channels // 2), x.view(PAIR), workspace.view(PAIR)
        return [*calls, loop_call(_gather, x.reshape(-1), workspace, rows.start, -seen.start * g.channels, g)]

    def _prepared(self, task: int, pixels: slice) -> tuple[list[Call], HostArray]:
        """Those pixels of x after the prologue, in the dtype of the patches, and the calls that make them so."""
        x = self._x[pixels]
        if self._normalize is None and x.dtype == self._dtype:
            return [], x
        name = "input", self._binder.threads.thread_of(task)
        workspace = self._binder.scratch.take(name, *x.shape, dtype=self._dtype)
        return self._normalize(pixels, x, [workspace]) if self._normalize else [copy(x, workspace)], workspace

    def _input_pixels(self, rows: slice) -> slice:
        g = self.geometry

        def line_start(pixel: int, below: int) -> int:
            image, row = divmod(pixel // g.columns, g.rows)
            return (image * g.height + min(max(row * g.row_stride - g.row_pad + below, 0), g.height)) * g.width

        return slice(line_start(rows.start, 0), line_start(rows.stop - 1, (g.kernel_rows - 1) * g.row_dilation + 1))


def scatter(g: ConvGeometry, patches: HostArray, first_pixel: int, dx: HostArray) -> Call:
    """Returns a call that adds rows of patches to whole images: col2im, the transpose of gathering.

    `patches` is contiguous, and its rows may be padded. `first_pixel` is counted from the first of those images.
    """
    return loop_call(_scatter_add, dx.reshape(-1), patches, first_pixel, g)


@compiled
def _gather(x: HostArray, patches: HostArray, first_pixel: int, shift: int, g: ConvGeometry) -> None:
    """Fills rows of the patch matrix from the flat x. `shift` is added to every index into x."""
    height, width, channels, rows, columns = g.height, g.width, g.channels, g.rows, g.columns
    kernel_rows, kernel_columns = g.kernel_rows, g.kernel_columns
    line, down, across = kernel_columns * channels, g.row_dilation * width * channels, g.column_dilation * channels
    last_top, last_left = (
        height - 1 - (kernel_rows - 1) * g.row_dilation,
        width - 1 - (kernel_columns - 1) * g.column_dilation,
    )
    image, row, column = first_pixel // (rows * columns), first_pixel // columns % rows, first_pixel % columns
    for target in patches:
        top, left = row * g.row_stride - g.row_pad, column * g.column_stride - g.column_pad
        corner = ((image * height + top) * width + left) * channels + shift
        is_inside = 0 <= top <= last_top and 0 <= left <= last_left
        if is_inside and channels == across:  # the taps of a kernel row are one run of memory
            for r in range(kernel_rows):
                _copy(x, corner + r * down, target, r * line, line)
        else:
            if not is_inside:
                target[:] = 0
            first_r, end_r = _taps_inside(top, height, kernel_rows, g.row_dilation)
            first_s, end_s = _taps_inside(left, width, kernel_columns, g.column_dilation)
            for r in range(first_r, end_r):
                for s in range(first_s, end_s):
                    _copy(x, corner + r * down + s * across, target, r * line + s * channels, channels)
        image, row, column = _next_pixel(image, row, column, rows, columns)


@compiled
def _scatter_add(dx: HostArray, patches: HostArray, first_pixel: int, g: ConvGeometry) -> None:
    height, width, channels, rows, columns = g.height, g.width, g.channels, g.rows, g.columns
    kernel_rows, kernel_columns = g.kernel_rows, g.kernel_columns
    line, down, across = kernel_columns * channels, g.row_dilation * width * channels, g.column_dilation * channels
    image, row, column = first_pixel // (rows * columns), first_pixel // columns % rows, first_pixel % columns
    for source in patches:
        top, left = row * g.row_stride - g.row_pad, column * g.column_stride - g.column_pad
        corner = ((image * height + top) * width + left) * channels
        first_r, end_r = _taps_inside(top, height, kernel_rows, g.row_dilation)
        first_s, end_s = _taps_inside(left, width, kernel_columns, g.column_dilation)
        taps_per_run = max(end_s - first_s, 1) if channels == across else 1
        for r in range(first_r, end_r):
            origin = corner + r * down
            for s in range(first_s, end_s, taps_per_run):
                _add(source, r * line + s * channels, dx, origin + s * across, taps_per_run * channels)
        image, row, column = _next_pixel(image, row, column, rows, columns)


@inlined
def _taps_inside(start: int, extent: int, taps: int, dilation: int) -> tuple[int, int]:
    """Along one axis, the range of taps that lie inside the input when the first is at `start`."""
    if dilation == 1:  # saves two divisions for each patch
        return max(-start, 0), min(extent - start, taps)
    return max(-(start // dilation), 0), min(-((start - extent) // dilation), taps)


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
