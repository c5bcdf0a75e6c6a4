"""Max and average pooling."""

import math
from functools import partial

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.batch_norm_loops import normalize
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.compiling import compiled
from kilonet.backends.cpu.max_pool_loops import max_pool, max_unpool
from kilonet.graph import ops
from kilonet.graph.ops import Window
from kilonet.graph.tensor import HostArray, Tensor


def _bounds(window: Window, outputs: int) -> HostArray:
    """For each output along one axis, its first input and the one past its last. Either may lie in the padding."""
    starts = np.arange(outputs) * window.step
    return np.stack([starts, starts + window.span], axis=1) // window.divisor - window.pad


@bind.register
def _max_forward(op: ops.MaxPool, binder: Binder) -> list[Call]:
    x, y, argmax = map(binder.array, (op.x, op.y, op.argmax))
    window, area = (op.window.span, op.window.step, op.window.pad), math.prod(op.x.shape[1:3])

    def calls_for(task: int, images: slice) -> list[Call]:
        if op.prologue is None:
            return [partial(max_pool, x[images], y[images], argmax[images], *window)]
        workspace = binder.workspace(task, slice(images.start * area, images.stop * area), op.x)
        return [
            partial(normalize, x[images].reshape(workspace.shape), None, workspace, binder.norm(op.prologue)),
            partial(max_pool, workspace.reshape(x[images].shape), y[images], argmax[images], *window),
        ]

    return [binder.by_chunks(x.shape, calls_for)]


def unpool(binder: Binder, dy: Tensor, pooling: ops.Unpooling, x: Tensor, rows: slice, out: HostArray) -> list[Call]:
    """Returns calls that set `out` to those pixels of max pooling's input gradient. They must be whole image rows."""
    (_, height, width, channels), window = x.shape, pooling.window
    arrays = binder.array(dy), binder.array(pooling.argmax), out.reshape(-1, width, channels)
    adding = partial(max_unpool, *arrays, rows.start // width, height, window.span, window.step, window.pad)
    return [partial(out.fill, 0), adding]


@bind.register
def _max_backward(op: ops.MaxPoolBackward, binder: Binder) -> list[Call]:
    dx, pooling = binder.matrix(op.dx), ops.Unpooling(op.argmax, op.window)

    def calls_for(task: int, rows: slice) -> list[Call]:
        return unpool(binder, op.dy, pooling, op.dx, rows, dx[rows])

    return [binder.by_chunks(dx.shape, calls_for, op.dx.shape[2])]


@bind.register
def _average_forward(op: ops.AvgPool, binder: Binder) -> list[Call]:
    bounds = _bounds(op.rows, op.y.shape[1]), _bounds(op.columns, op.y.shape[2])
    return [binder.by_rows(_average, [binder.array(op.x), binder.array(op.y)], *bounds, False)]


@bind.register
def _average_backward(op: ops.AvgPoolBackward, binder: Binder) -> list[Call]:
    bounds = _bounds(op.rows, op.dy.shape[1]), _bounds(op.columns, op.dy.shape[2])
    return [binder.by_rows(_average, [binder.array(op.dx), binder.array(op.dy)], *bounds, True)]


@compiled
def _average(x: HostArray, y: HostArray, rows: HostArray, columns: HostArray, backward: bool) -> None:
    """Computes y from x, or with `backward` the gradient x from the gradient y."""
    images, height, width, channels = x.shape
    (x if backward else y)[:] = 0
    for image, row, column in np.ndindex(images, len(rows), len(columns)):
        top, bottom, left, right = rows[row, 0], rows[row, 1], columns[column, 0], columns[column, 1]
        weight = x.dtype.type(1 / ((bottom - top) * (right - left)))
        for h in range(max(top, 0), min(bottom, height)):
            for w in range(max(left, 0), min(right, width)):
                unpooled, pooled = x[image, h, w], y[image, row, column]
                source, target = (pooled, unpooled) if backward else (unpooled, pooled)
                for c in range(channels):
                    target[c] += source[c] * weight
