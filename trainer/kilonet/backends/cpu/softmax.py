"""Softmax and log softmax, on matrices of pixels by channels, one cache-sized chunk at a time."""

from functools import partial

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.compiling import compiled
from kilonet.backends.cpu.expression_loop import ExpressionLoop
from kilonet.backends.cpu.simd import sum_step
from kilonet.graph.activations import X
from kilonet.graph.expressions import exp
from kilonet.graph.ops.softmax import Softmax, SoftmaxBackward
from kilonet.graph.tensor import HostArray

# numba's own exp is not vectorised.
_EXP = ExpressionLoop([exp(X)], input_count=1)


@bind.register
def _bind_forward(op: Softmax, binder: Binder) -> list[Call]:
    x, y = binder.matrix(op.x), binder.matrix(op.y)

    def calls_for(task: int, rows: slice) -> list[Call]:
        exps = binder.workspace(task, rows, op.y)
        return [
            partial(_subtract_largest, x[rows], y[rows]),
            _EXP.call([y[rows]], [exps]),
            partial(_normalize, exps, y[rows], op.log),
        ]

    return [binder.by_chunks(y.shape, calls_for)]


@bind.register
def _bind_backward(op: SoftmaxBackward, binder: Binder) -> list[Call]:
    y, dy, dx = binder.matrix(op.y), binder.matrix(op.dy), binder.matrix(op.dx)

    def calls_for(task: int, rows: slice) -> list[Call]:
        if not op.log:
            return [partial(_backward, y[rows], dy[rows], dx[rows], op.log)]
        probabilities = binder.workspace(task, rows, op.y)
        return [_EXP.call([y[rows]], [probabilities]), partial(_backward, probabilities, dy[rows], dx[rows], op.log)]

    return [binder.by_chunks(y.shape, calls_for)]


@compiled
def _subtract_largest(x: HostArray, y: HostArray) -> None:
    """This leaves a softmax unchanged, and keeps exp from overflowing."""
    for pixel in range(len(x)):
        largest = x[pixel, 0]
        for c in range(x.shape[1]):
            largest = max(largest, x[pixel, c])
        for c in range(x.shape[1]):
            y[pixel, c] = x[pixel, c] - largest


@compiled
def _normalize(exps: HostArray, y: HostArray, log: bool) -> None:
    for pixel in range(len(y)):
        total = y.dtype.type(0)
        for c in range(y.shape[1]):
            total = sum_step(total, exps[pixel, c])
        log_total = np.log(total)
        for c in range(y.shape[1]):
            y[pixel, c] = y[pixel, c] - log_total if log else exps[pixel, c] / total


@compiled
def _backward(p: HostArray, dy: HostArray, dx: HostArray, log: bool) -> None:
    """`p` has the probabilities, also for a log softmax."""
    for pixel in range(len(p)):
        total = p.dtype.type(0)
        for c in range(p.shape[1]):
            total = sum_step(total, dy[pixel, c] if log else dy[pixel, c] * p[pixel, c])
        for c in range(p.shape[1]):
            dx[pixel, c] = dy[pixel, c] - p[pixel, c] * total if log else p[pixel, c] * (dy[pixel, c] - total)
