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
    calls = [[partial(_forward, x, taps, lines[span], span.start, g.rows, g.stride, g.pad)] for span in tasks]
    return [copying, binder.threads.parallel(calls)]


def backward_input(binder: Binder, g: ConvGeometry, dx: HostArray, weight: HostArray, dy: HostArray) -> list[Call]:
    copying, taps = _by_tap(binder, weight)
    lines = dx.reshape(-1, *dx.shape[2:])
    tasks = partition_rows(len(lines), lines[0].size)
    calls = [[partial(_backward_input, dy, taps, lines[span], span.start, g.height, g.stride, g.pad)] for span in tasks]
    return [copying, binder.threads.parallel(calls)]


def backward_weights(
    binder: Binder, g: ConvGeometry, x: HostArray, dweight: HostArray, dy: HostArray, op: AccumulatingOp
) -> list[Call]:
    lines, by_channel = dy.reshape(-1, *dy.shape[2:]), dweight.reshape(g.channels, -1)
    tasks = partition_rows(len(lines), lines[0].size)
    partial_sums, calls = binder.scratch.take("out", len(tasks), *by_channel.shape), []
    for task, span in enumerate(tasks):
        taps = binder.scratch.take(("copy", binder.threads.thread_of(task)), *dweight.shape[1:3], g.channels)
        accumulate = partial(_backward_weights, x, taps, lines[span], span.start, g.rows, g.stride, g.pad)
        calls.append([accumulate, partial(np.copyto, partial_sums[task], taps.reshape(-1, g.channels).T)])
    return [binder.threads.parallel(calls), add_partial_sums(binder, op, partial_sums, by_channel)]


@bind.register
def _blur(op: Blur, binder: Binder) -> list[Call]:
    x, y = binder.array(op.x), binder.array(op.y)
    weight = blur_weights(op.x.channels).transpose(0, 2, 3, 1)
    return forward(binder, ConvGeometry.of(x.shape, weight.shape, y.shape, ConvShape(1, 1, len(weight))), x, weight, y)


def _by_tap(binder: Binder, weight: HostArray) -> tuple[Call, HostArray]:
    """Returns a call that copies the weights to R,S,C order, so that loops run along the channels, and that copy."""
    taps = binder.scratch.take("right", *weight.shape[1:3], len(weight))
    return partial(np.copyto, taps, weight[..., 0].transpose(1, 2, 0)), taps


@inlined
def _add_products(total: HostArray, first: HostArray, second: HostArray) -> None:
    for c in range(len(total)):
        total[c] += first[c] * second[c]


@inlined
def _columns_inside(s: int, width: int, columns: int, stride: int, pad: int) -> tuple[int, int]:
    """The range of output columns for which column s of the kernel lies inside the input."""
    return max((pad - s + stride - 1) // stride, 0), min((width - 1 + pad - s) // stride + 1, columns)


@compiled
def _forward(x: HostArray, taps: HostArray, lines: HostArray, first: int, rows: int, stride: int, pad: int) -> None:
    for index, line in enumerate(lines):
        image, row = divmod(first + index, rows)
        top = row * stride - pad
        line[:] = 0
        for r in range(max(-top, 0), min(x.shape[1] - top, len(taps))):
            for s in range(taps.shape[1]):
                start, end = _columns_inside(s, x.shape[2], len(line), stride, pad)
                for column in range(start, end):
                    _add_products(line[column], x[image, top + r, column * stride - pad + s], taps[r, s])


@compiled
def _backward_input(
    dy: HostArray, taps: HostArray, lines: HostArray, first: int, height: int, stride: int, pad: int
) -> None:
    for index, line in enumerate(lines):
        image, y = divmod(first + index, height)
        line[:] = 0
        for row in range(max((y + pad - len(taps)) // stride + 1, 0), min((y + pad) // stride + 1, dy.shape[1])):
            r = y + pad - row * stride
            for s in range(taps.shape[1]):
                start, end = _columns_inside(s, len(line), dy.shape[2], stride, pad)
                for column in range(start, end):
                    _add_products(line[column * stride - pad + s], dy[image, row, column], taps[r, s])


@compiled
def _backward_weights(
    x: HostArray, taps: HostArray, lines: HostArray, first: int, rows: int, stride: int, pad: int
) -> None:
    taps[:] = 0
    for index, line in enumerate(lines):
        image, row = divmod(first + index, rows)
        top = row * stride - pad
        for r in range(max(-top, 0), min(x.shape[1] - top, len(taps))):
            for s in range(taps.shape[1]):
                start, end = _columns_inside(s, x.shape[2], len(line), stride, pad)
                for column in range(start, end):
                    _add_products(taps[r, s], x[image, top + r, column * stride - pad + s], line[column])
