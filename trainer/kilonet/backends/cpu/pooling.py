"""Max and average pooling."""

import math

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.compiling import compiled, loop_call
from kilonet.backends.cpu.expression_loop import clear
from kilonet.backends.cpu.max_pool_loops import max_pool, max_unpool
from kilonet.backends.cpu.row_operands import prologue_loop
from kilonet.graph import ops
from kilonet.graph.ops import Window
from kilonet.graph.tensor import HostArray, Tensor


@bind.register
def _max_forward(op: ops.MaxPool, binder: Binder) -> list[Call]:
    x, y, argmax = map(binder.array, (op.x, op.y, op.argmax))
    normalize, area = prologue_loop(binder, op.prologue) if op.prologue else None, math.prod(op.x.shape[1:3])

    def calls_for(task: int, images: slice) -> list[Call]:
        staging, pixels = binder.staging(task), slice(images.start * area, images.stop * area)
        if normalize is None:
            calls, values = [], staging.read(x[images])
        else:
            workspace = binder.workspace(task, pixels, op.x)
            calls = normalize(pixels, x[images].reshape(workspace.shape), [workspace])
            values = workspace.reshape(x[images].shape)
        pooling = loop_call(max_pool, values, staging.written(y[images]), argmax[images], op.rows, op.columns)
        return staging.around(*calls, pooling)

    return [binder.by_chunks(x.shape, calls_for)]


def unpool(
    binder: Binder, task: int, dy: Tensor, pooling: ops.Unpooling, x: Tensor, rows: slice, out: HostArray
) -> list[Call]:
    """Returns calls that set `out` to those pixels of max pooling's input gradient. They must be whole image rows."""
    (_, height, width, channels), pooled_height, window = x.shape, dy.shape[1], pooling.rows

    def first_window_past(line: int, reach: int) -> int:
        image, y = divmod(line, height)
        return image * pooled_height + min(max((y + window.pad - reach) // window.step + 1, 0), pooled_height)

    first_line, staging = rows.start // width, binder.staging(task)
    pooled = slice(first_window_past(first_line, window.span), first_window_past(rows.stop // width - 1, 0))
    gradients, argmax = (binder.array(tensor).reshape(-1, *dy.shape[2:])[pooled] for tensor in (dy, pooling.argmax))
    gradients, lines = staging.read(gradients), staging.written(out.reshape(-1, width, channels))
    placing = pooled.start, pooled_height, first_line, height, window, pooling.columns
    return staging.around(clear(lines), loop_call(max_unpool, gradients, argmax, lines, *placing))


@bind.register
def _max_backward(op: ops.MaxPoolBackward, binder: Binder) -> list[Call]:
    dx, pooling = binder.matrix(op.dx), ops.Unpooling(op.argmax, op.rows, op.columns)

    def calls_for(task: int, rows: slice) -> list[Call]:
        return unpool(binder, task, op.dy, pooling, op.dx, rows, dx[rows])

    return [binder.by_chunks(dx.shape, calls_for, op.dx.shape[2])]


@bind.register
def _average_forward(op: ops.AvgPool, binder: Binder) -> list[Call]:
    bounds = map(Window.bounds, (op.rows, op.columns), op.x.shape[1:3], op.y.shape[1:3])
    return [binder.by_rows(_average, [binder.array(op.x), binder.array(op.y)], *bounds, False)]


@bind.register
def _average_backward(op: ops.AvgPoolBackward, binder: Binder) -> list[Call]:
    bounds = map(Window.bounds, (op.rows, op.columns), op.dx.shape[1:3], op.dy.shape[1:3])
    return [binder.by_rows(_average, [binder.array(op.dx), binder.array(op.dy)], *bounds, True)]


@compiled
def _average(x: HostArray, y: HostArray, rows: HostArray, columns: HostArray, backward: bool) -> None:
    """Computes y from x, or with `backward` the gradient x from the gradient y."""
    images, _, _, channels = x.shape
    (x if backward else y)[:] = 0
    for image, row, column in np.ndindex(images, len(rows), len(columns)):
        weight = x.dtype.type(1 / (rows[row, 2] * columns[column, 2]))
        for h in range(rows[row, 0], rows[row, 1]):
            for w in range(columns[column, 0], columns[column, 1]):
                unpooled, pooled = x[image, h, w], y[image, row, column]
                source, target = (pooled, unpooled) if backward else (unpooled, pooled)
                for c in range(channels):
                    target[c] += source[c] * weight
