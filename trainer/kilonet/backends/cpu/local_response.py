"""Local response normalisation."""

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.graph import ops
from kilonet.graph.tensor import HostArray


@bind.register
def _bind_forward(op: ops.LocalResponse, binder: Binder) -> list[Call]:
    return [binder.by_rows(_forward, [binder.matrix(op.x), binder.matrix(op.y)], op.norm)]


@bind.register
def _bind_backward(op: ops.LocalResponseBackward, binder: Binder) -> list[Call]:
    return [binder.by_rows(_backward, [*map(binder.matrix, (op.x, op.dy, op.dx))], op.norm)]


def _forward(x: HostArray, y: HostArray, norm: ops.ResponseNorm) -> None:
    np.multiply(x, _base(x, norm) ** -norm.beta, out=y)


def _backward(x: HostArray, dy: HostArray, dx: HostArray, norm: ops.ResponseNorm) -> None:
    base = _base(x, norm)
    direct = dy * base**-norm.beta
    # Channel c lies in the windows of channels c - after to c + before.
    through_sums = _window_sums(direct * x / base, norm.after, norm.before)
    np.subtract(direct, 2 * norm.alpha * norm.beta * x * through_sums, out=dx)


def _base(x: HostArray, norm: ops.ResponseNorm) -> HostArray:
    return norm.kappa + norm.alpha * _window_sums(x * x, norm.before, norm.after)


def _window_sums(values: HostArray, before: int, after: int) -> HostArray:
    sums = values.copy()
    for shift in range(1, before + 1):
        sums[:, shift:] += values[:, :-shift]
    for shift in range(1, after + 1):
        sums[:, :-shift] += values[:, shift:]
    return sums
