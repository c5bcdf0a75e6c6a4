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
        staging, exps = binder.staging(task), binder.workspace(task, rows, op.y)
        out = staging.written(y[rows])
        return staging.around(
            partial(_subtract_largest, staging.read(x[rows]), out),
            _EXP.call([out], [exps]),
            partial(_normalize, exps, out, op.log),
        )

    return [binder.by_chunks(y.shape, calls_for)]


@bind.register
def _bind_backward(op: SoftmaxBackward, binder: Binder) -> list[Call]:
    y, dy, dx = binder.matrix(op.y), binder.matrix(op.dy), binder.matrix(op.dx)

    def calls_for(task: int, rows: slice) -> list[Call]:
        staging = binder.staging(task)
        gradients = staging.read(dy[rows]), staging.written(dx[rows])
        if not op.log:
            return staging.around(partial(_backward, staging.read(y[rows]), *gradients, op.log))
        p = binder.workspace(task, rows, op.y)
        return staging.around(_EXP.call([y[rows]], [p]), partial(_backward, p, *gradients, op.log))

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
