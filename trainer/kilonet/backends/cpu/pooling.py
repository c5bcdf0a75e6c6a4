"""Max and average pooling."""

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind, compiled
from kilonet.graph import ops
from kilonet.graph.ops import Window
from kilonet.graph.tensor import HostArray


def _bounds(window: Window, outputs: int) -> HostArray:
    """Each output's first and one-past-last input, either of which may lie in the padding."""
    starts = np.arange(outputs) * window.step
    return np.stack([starts, starts + window.span], axis=1) // window.divisor - window.pad


@bind.register
def _max_forward(op: ops.MaxPool, binder: Binder) -> list[Call]:
    arrays: list[HostArray | None] = [*map(binder.array, (op.x, op.y, op.winners))]
    return [binder.by_rows(_max_pool, arrays, op.window.span, op.window.step, op.window.pad)]


@bind.register
def _max_backward(op: ops.MaxPoolBackward, binder: Binder) -> list[Call]:
    arrays: list[HostArray | None] = [*map(binder.array, (op.dy, op.winners, op.dx))]
    return [binder.by_rows(_max_unpool, arrays, op.window.span, op.window.step, op.window.pad)]


@bind.register
def _average_forward(op: ops.AvgPool, binder: Binder) -> list[Call]:
    bounds = _bounds(op.rows, op.y.shape[1]), _bounds(op.columns, op.y.shape[2])
    return [binder.by_rows(_average, [binder.array(op.x), binder.array(op.y)], *bounds, False)]


@bind.register
def _average_backward(op: ops.AvgPoolBackward, binder: Binder) -> list[Call]:
    bounds = _bounds(op.rows, op.dy.shape[1]), _bounds(op.columns, op.dy.shape[2])
    return [binder.by_rows(_average, [binder.array(op.dx), binder.array(op.dy)], *bounds, True)]


@compiled
def _max_pool(x: HostArray, y: HostArray, winners: HostArray, size: int, stride: int, pad: int) -> None:
    images, height, width, channels = x.shape
    for image, row, column in np.ndindex(images, y.shape[1], y.shape[2]):
        best, winner = y[image, row, column], winners[image, row, column]
        top, left = row * stride - pad, column * stride - pad
        first_r, first_s = max(-top, 0), max(-left, 0)
        best[:] = -np.inf
        winner[:] = first_r * size + first_s
        for r in range(first_r, min(height - top, size)):
            for s in range(first_s, min(width - left, size)):
                values, place = x[image, top + r, left + s], np.uint8(r * size + s)
                for c in range(channels):
                    # NaN wins, so that it reaches the loss.
                    wins = (values[c] > best[c]) | (values[c] != values[c])
                    best[c] = values[c] if wins else best[c]
                    winner[c] = place if wins else winner[c]


@compiled
def _max_unpool(dy: HostArray, winners: HostArray, dx: HostArray, size: int, stride: int, pad: int) -> None:
    images, height, width, channels = dx.shape
    dx[:] = 0
    for image, row, column in np.ndindex(images, dy.shape[1], dy.shape[2]):
        gradient, winner = dy[image, row, column], winners[image, row, column]
        top, left = row * stride - pad, column * stride - pad
        for r in range(max(-top, 0), min(height - top, size)):
            for s in range(max(-left, 0), min(width - left, size)):
                target, place = dx[image, top + r, left + s], np.uint8(r * size + s)
                for c in range(channels):
                    target[c] = target[c] + gradient[c] if winner[c] == place else target[c]


@compiled
def _average(x: HostArray, y: HostArray, rows: HostArray, columns: HostArray, backward: bool) -> None:
    """Forward, y from x. Backward the same weights carry y to x."""
    images, height, width, channels = x.shape
    (x if backward else y)[:] = 0
    for image, row, column in np.ndindex(images, len(rows), len(columns)):
        top, bottom, left, right = rows[row, 0], rows[row, 1], columns[column, 0], columns[column, 1]
        share = x.dtype.type(1 / ((bottom - top) * (right - left)))
        for h in range(max(top, 0), min(bottom, height)):
            for w in range(max(left, 0), min(right, width)):
                wide, pooled = x[image, h, w], y[image, row, column]
                source, target = (pooled, wide) if backward else (wide, pooled)
                for c in range(channels):
                    target[c] += source[c] * share
