"""The curved activations and their derivatives, in NumPy, whose exp and tanh are vectorised as numba's are not."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.graph import ops
from kilonet.graph.ops import SELU_ALPHA, SELU_SCALE, Curve
from kilonet.graph.tensor import HostArray

Formula = Callable[[HostArray], HostArray]


def _logistic(x: HostArray) -> Any:
    return 1 / (1 + np.exp(-x))


def _logistic_slope(x: HostArray) -> Any:
    y = _logistic(x)
    return y * (1 - y)


def _swish_slope(x: HostArray) -> Any:
    gate = _logistic(x)
    return gate * (1 + x * (1 - gate))


def _mish_gate(x: HostArray) -> Any:
    """tanh(ln(1 + e^x)), with one exponential. Past 20 it is 1 in any precision."""
    power = np.exp(np.minimum(x, 20))
    square_less_one = power * (power + 2)
    return square_less_one / (square_less_one + 2)


def _mish_slope(x: HostArray) -> Any:
    gate = _mish_gate(x)
    return gate + x * (1 - gate * gate) * _logistic(x)


def _elu(scale: float, alpha: float) -> tuple[Formula, Formula]:
    return (
        lambda x: scale * (np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))),
        lambda x: scale * np.where(x >= 0, 1, alpha * np.exp(x)),
    )


def _bent(bends: ops.Bends) -> tuple[Formula, Formula]:
    low, high, inner, outer, offset = bends

    def value(x: HostArray) -> Any:
        inside = np.clip(x, low, high)
        return offset + inner * inside + outer * (x - inside)

    return value, lambda x: np.where((x > low) & (x < high), x.dtype.type(inner), x.dtype.type(outer))


_FORMULAS: dict[Curve, tuple[Formula, Formula]] = {
    Curve.LOGISTIC: (_logistic, _logistic_slope),
    Curve.TANH: (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    Curve.LOGGY: (lambda x: np.tanh(x / 2), lambda x: 2 * _logistic_slope(x)),
    Curve.ELU: _elu(1, 1),
    Curve.SELU: _elu(SELU_SCALE, SELU_ALPHA),
    Curve.STAIR: (lambda x: np.floor(x / 2) + np.floor(x) % 2 * (x - np.floor(x)), lambda x: np.floor(x) % 2),
    Curve.SWISH: (lambda x: x * _logistic(x), _swish_slope),
    Curve.MISH: (lambda x: x * _mish_gate(x), _mish_slope),
}


def _formulas(function: Curve | ops.Bends) -> tuple[Formula, Formula]:
    return _FORMULAS[function] if isinstance(function, Curve) else _bent(function)


@bind.register
def _forward(op: ops.Bend, binder: Binder) -> list[Call]:
    x, y, (value, _) = binder.matrix(op.x), binder.matrix(op.y), _formulas(op.function)

    def apply(rows: slice) -> None:
        y[rows] = value(x[rows])

    return [binder.by_chunks(x.shape, lambda _, rows: [partial(apply, rows)])]


@bind.register
def _backward(op: ops.BendBackward, binder: Binder) -> list[Call]:
    (x, dy, dx), (_, slope) = map(binder.matrix, (op.x, op.dy, op.dx)), _formulas(op.function)

    def apply(rows: slice) -> None:
        np.multiply(dy[rows], slope(x[rows]), out=dx[rows])

    return [binder.by_chunks(x.shape, lambda _, rows: [partial(apply, rows)])]
