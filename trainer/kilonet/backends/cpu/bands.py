"""Cuts a convolution's output into cache-sized bands, and makes a padded copy of the input that each band reads.

A band is some rows of one image, or some whole images. With the copy a kernel needs no tests for borders, and a
prologue is applied once to each value. An input gradient is a transposed convolution: its input is dy, and with a
stride its outputs fall into phases, each of which is a plain correlation with some of the taps.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.expression_loop import clear, copy
from kilonet.backends.cpu.row_operands import prologue_loop
from kilonet.backends.cpu.threads import MAX_TASKS, Chunk, partition, split
from kilonet.graph.ops import Normalization
from kilonet.graph.tensor import HostArray, ceil_div

# In a band's output and its input together. L2 must also hold the next band's, which are prefetched.
_BAND_ELEMENTS = 1 << 16


class _Phase(NamedTuple):
    """Along one axis, the i-th of these outputs multiplies the j-th of these taps by input first + i step + j gap."""

    outputs: slice  # counted from the band's first
    taps: range
    first: int
    step: int
    gap: int


class _Axis(NamedTuple):
    taps: int
    stride: int
    pad: int
    dilation: int
    is_transposed: bool

    def reach(self, outputs: slice) -> range:
        """The inputs that those outputs read, some of which may lie in the padding."""
        first, last, span = outputs.start, outputs.stop - 1, (self.taps - 1) * self.dilation
        if self.is_transposed:
            return range(ceil_div(first + self.pad - span, self.stride), (last + self.pad) // self.stride + 1)
        return range(first * self.stride - self.pad, last * self.stride - self.pad + span + 1)

    def phases(self, outputs: slice) -> Iterator[_Phase]:
        """Their inputs are counted from the start of the reach."""
        if not self.is_transposed:
            yield _Phase(slice(None), range(self.taps), 0, self.stride, self.dilation)
            return
        common = math.gcd(self.dilation, self.stride)
        for offset in range(min(self.stride, outputs.stop - outputs.start)):
            position = outputs.start + offset + self.pad
            last = max(
                (tap for tap in range(self.taps) if (position - tap * self.dilation) % self.stride == 0), default=-1
            )
            first = (position - last * self.dilation) // self.stride - self.reach(outputs).start
            taps = range(last, -1, -self.stride // common)
            yield _Phase(slice(offset, None, self.stride), taps, first, 1, self.dilation // common)


class Correlation(NamedTuple):
    """One phase of a band. Each pixel of `output` goes with one patch."""

    patches: HostArray  # a view of the padded copy as N,H,W,R,S,C
    taps: tuple[range, range]  # the kernel's rows and columns that R and S stand for
    output: HostArray


class Band(NamedTuple):
    task: int
    pixels: slice  # of the output
    chunk: HostArray  # their `float_chunk`, of which the correlations' outputs are views
    correlations: list[Correlation]
    next_pixels: slice  # those of the band that its thread takes next, if any


class Bands:
    """The bands of `output`, which is y, or dx if the convolution is transposed."""

    def __init__(
        self,
        binder: Binder,
        g: ConvGeometry,
        source: HostArray,
        output: HostArray,
        prologue: Normalization | None = None,
        *,
        is_transposed: bool = False,
        min_pixels: int = 1,
    ) -> None:
        self._binder, self._source, self._output = binder, source, output
        self._down = _Axis(g.kernel_rows, g.row_stride, g.row_pad, g.row_dilation, is_transposed)
        self._across = _Axis(g.kernel_columns, g.column_stride, g.column_pad, g.column_dilation, is_transposed)
        self._normalize = prologue_loop(binder, prologue) if prologue else None
        count, height, width, _ = output.shape
        self._columns = self._across.reach(slice(0, width))
        rows = max(_BAND_ELEMENTS * height // (source[0].size + output[0].size), ceil_div(min_pixels, width))
        images, rows = max(rows // height, 1), ceil_div(height, max(height // rows, 1))
        self._spans = list(product(split(slice(0, count), images), split(slice(0, height), rows)))
        lines = max(len(self._down.reach(span)) for span in split(slice(0, height), rows))
        self._padded_shape = min(images, count), lines, len(self._columns)

    def tasks(self, calls_for: Callable[[Band], list[Call]], max_tasks: int = MAX_TASKS) -> list[list[Call]]:
        """Each task's calls. For each of its bands, they make the padded copy and then run `calls_for(band)`."""
        tasks = partition(len(self._spans), 2, max_tasks)

        def calls_for_band(chunk: Chunk) -> list[Call]:
            task, index, following = chunk.task, chunk.rows.start, self._spans[chunk.next_rows]
            (images, rows), padded = self._spans[index], self._padded(task)
            before = self._spans[index - 1][1] if index > tasks[task].start else None
            calls = self._filling(padded, images, rows, before)
            output = self._binder.float_chunk(task, self._output[images, rows])
            correlations = list(self._correlations(padded, rows, output))
            next_images, next_rows = following[0] if following else (slice(0, 1), slice(0, 0))
            pixels, next_pixels = self._pixels(images, rows), self._pixels(next_images, next_rows)
            return calls + calls_for(Band(task, pixels, output.reshape(-1, output.shape[3]), correlations, next_pixels))

        return self._binder.threads.in_chunks(tasks, 1, calls_for_band)

    def _pixels(self, images: slice, rows: slice) -> slice:
        _, height, width, _ = self._output.shape
        return slice((images.start * height + rows.start) * width, ((images.stop - 1) * height + rows.stop) * width)

    def _padded(self, task: int) -> HostArray:
        name, channels = ("input", self._binder.threads.thread_of(task)), self._source.shape[3]
        pixels = self._binder.scratch.padded_rows(name, math.prod(self._padded_shape), channels)
        return pixels.reshape(*self._padded_shape, pixels.shape[1])

    def _filling(self, padded: HostArray, images: slice, rows: slice, before: slice | None) -> list[Call]:
        """The calls that fill the padded copy, which holds what the rows `before` read, if there are any."""
        _, height, width, channels = self._source.shape
        lines, calls = self._down.reach(rows), list[Call]()
        new = lines
        if before is None:
            calls.append(clear(padded))
        elif before != rows:
            earlier = self._down.reach(before)
            if before.stop == rows.start and (shared := earlier.stop - lines.start) > 0:
                kept = padded[:, len(earlier) - shared : len(earlier), :, :channels]
                calls.append(copy(kept, padded[:, :shared, :, :channels]))
                new = lines[shared:]
            for outside in range(new.start, min(new.stop, 0)), range(max(new.start, height), new.stop):
                calls += [clear(padded[:, _shifted(outside, lines.start)])] if outside else []
        inside = _inside(new, height), _inside(self._columns, width)
        values = self._source[images, *inside]
        target = padded[: len(values), *map(_shifted, inside, (lines.start, self._columns.start)), :channels]
        if values.size:
            calls += (
                self._normalize(slice(0, len(values)), values, [target]) if self._normalize else [copy(values, target)]
            )
        return calls

    def _correlations(self, padded: HostArray, rows: slice, band: HostArray) -> Iterator[Correlation]:
        image, line, pixel, channel = padded.strides
        for down, across in product(self._down.phases(rows), self._across.phases(slice(0, self._output.shape[2]))):
            output = band[:, down.outputs, across.outputs]
            shape = *output.shape[:3], len(down.taps), len(across.taps), self._source.shape[3]
            strides = image, down.step * line, across.step * pixel, down.gap * line, across.gap * pixel, channel
            patches = np.lib.stride_tricks.as_strided(padded[:, down.first :, across.first :], shape, strides)
            yield Correlation(patches, (down.taps, across.taps), output)


def _inside(positions: range, extent: int) -> slice:
    start = max(positions.start, 0)
    return slice(start, max(min(positions.stop, extent), start))


def _shifted(positions: range | slice, origin: int) -> slice:
    return slice(positions.start - origin, positions.stop - origin)
