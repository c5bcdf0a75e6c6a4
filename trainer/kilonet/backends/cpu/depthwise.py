"""Depthwise convolution, which has one filter for each channel. As GEMMs it would be one per channel, with N = 1.

The loops work on `lines`, which are rows of images, counted through the whole micro-batch.
"""

from functools import partial

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu.accumulation import add_partial_sums
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.compiling import compiled, inlined
from kilonet.backends.cpu.threads import partition_rows
from kilonet.graph.ops import AccumulatingOp, Blur, ConvShape, blur_weights
from kilonet.graph.tensor import HostArray


def fits(g: ConvGeometry) -> bool:
    return g.groups > 1 and g.group_channels == g.group_filters == 1


def forward(binder: Binder, g: ConvGeometry, x: HostArray, weight: HostArray, y: HostArray) -> list[Call]:
    copying, taps = _by_tap(binder, weight)
    lines = y.reshape(-1, *y.shape[2:])
    tasks = partition_rows(len(lines), lines[0].size)
    calls = [[partial(_forward, x, taps, lines[span], span.start, g)] for span in tasks]
    return [copying, binder.threads.parallel(calls)]


def backward_input(binder: Binder, g: ConvGeometry, dx: HostArray, weight: HostArray, dy: HostArray) -> list[Call]:
    copying, taps = _by_tap(binder, weight)
    lines = dx.reshape(-1, *dx.shape[2:])
    tasks = partition_rows(len(lines), lines[0].size)
    calls = [[partial(_backward_input, dy, taps, lines[span], span.start, g)] for span in tasks]
    return [copying, binder.threads.parallel(calls)]


def backward_weights(
    binder: Binder, g: ConvGeometry, x: HostArray, dweight: HostArray, dy: HostArray, op: AccumulatingOp
) -> list[Call]:
    lines, by_channel = dy.reshape(-1, *dy.shape[2:]), dweight.reshape(g.channels, -1)
    tasks = partition_rows(len(lines), lines[0].size)
    partial_sums, calls = binder.scratch.take("out", len(tasks), *by_channel.shape), []
    for task, span in enumerate(tasks):
        taps = binder.scratch.take(("copy", binder.threads.thread_of(task)), *dweight.shape[1:3], g.channels)
        accumulate = partial(_backward_weights, x, taps, lines[span], span.start, g)
        calls.append([accumulate, partial(np.copyto, partial_sums[task], taps.reshape(-1, g.channels).T)])
    return [binder.threads.parallel(calls), add_partial_sums(binder, op, partial_sums, by_channel)]


@bind.register
def _blur(op: Blur, binder: Binder) -> list[Call]:
    x, y = binder.array(op.x), binder.array(op.y)
    weight = blur_weights(op.x.channels).transpose(0, 2, 3, 1)
    shape = ConvShape(pad=(1, 1), groups=len(weight))
    return forward(binder, ConvGeometry.of(x.shape, weight.shape, y.shape, shape), x, weight, y)


def _by_tap(binder: Binder, weight: HostArray) -> tuple[Call, HostArray]:
    """Returns a call that copies the weights to R,S,C order, so that loops run along the channels, and that copy."""
    taps = binder.scratch.take("right", *weight.shape[1:3], len(weight))
    return partial(np.copyto, taps, weight[..., 0].transpose(1, 2, 0)), taps


@inlined
def _add_products(total: HostArray, first: HostArray, second: HostArray) -> None:
    for c in range(len(total)):
        total[c] += first[c] * second[c]


@inlined
def _columns_inside(s: int, g: ConvGeometry) -> tuple[int, int, int]:
    """The range of output columns for which column s of the kernel lies inside the input, and what it reads at 0."""
    left = s * g.column_dilation - g.column_pad
    return max(-(left // g.column_stride), 0), min((g.width - 1 - left) // g.column_stride + 1, g.columns), left


@compiled
def _forward(x: HostArray, taps: HostArray, lines: HostArray, first: int, g: ConvGeometry) -> None:
    for index, line in enumerate(lines):
        image, row = divmod(first + index, g.rows)
        line[:] = 0
        for r in range(g.kernel_rows):
            h = row * g.row_stride - g.row_pad + r * g.row_dilation
            if 0 <= h < g.height:
                for s in range(g.kernel_columns):
                    start, end, left = _columns_inside(s, g)
                    for column in range(start, end):
                        _add_products(line[column], x[image, h, left + column * g.column_stride], taps[r, s])


@compiled
def _backward_input(dy: HostArray, taps: HostArray, lines: HostArray, first: int, g: ConvGeometry) -> None:
    for index, line in enumerate(lines):
        image, h = divmod(first + index, g.height)
        line[:] = 0
        for r in range(g.kernel_rows - 1, -1, -1):
            row, remainder = divmod(h + g.row_pad - r * g.row_dilation, g.row_stride)
            if remainder == 0 and 0 <= row < g.rows:
                for s in range(g.kernel_columns):
                    start, end, left = _columns_inside(s, g)
                    for column in range(start, end):
                        _add_products(line[left + column * g.column_stride], dy[image, row, column], taps[r, s])


@compiled
def _backward_weights(x: HostArray, taps: HostArray, lines: HostArray, first: int, g: ConvGeometry) -> None:
    taps[:] = 0
    for index, line in enumerate(lines):
        image, row = divmod(first + index, g.rows)
        for r in range(g.kernel_rows):
            h = row * g.row_stride - g.row_pad + r * g.row_dilation
            if 0 <= h < g.height:
                for s in range(g.kernel_columns):
                    start, end, left = _columns_inside(s, g)
                    for column in range(start, end):
                        _add_products(taps[r, s], x[image, h, left + column * g.column_stride], line[column])
