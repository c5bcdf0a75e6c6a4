"""Elementwise ops: addition, two-slope activations, channel scale and dropout."""

from functools import partial

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.compiling import compiled
from kilonet.graph import ops
from kilonet.graph.rng import derive
from kilonet.graph.tensor import HostArray


@bind.register
def _add(op: ops.Add, binder: Binder) -> list[Call]:
    x, other, y = map(binder.matrix, (op.x, op.other, op.y))
    calls = [binder.by_rows(np.add, [x, other, y])]
    if op.slopes != ops.LINEAR:
        calls.append(binder.by_rows(_apply_slopes, [y, y, y], *binder.scalars(op.slopes)))
    return calls


@bind.register
def _activate(op: ops.Activate, binder: Binder) -> list[Call]:
    x, y = binder.matrix(op.x), binder.matrix(op.y)
    return [binder.by_rows(_apply_slopes, [x, x, y], *binder.scalars(op.slopes))]


@bind.register
def _activate_backward(op: ops.ActivateBackward, binder: Binder) -> list[Call]:
    y, dy, dx = map(binder.matrix, (op.y, op.dy, op.dx))
    return [binder.by_rows(_apply_slopes, [y, dy, dx], *binder.scalars(op.slopes))]


@bind.register
def _scale_channels(op: ops.ScaleChannels, binder: Binder) -> list[Call]:
    return [binder.by_rows(np.multiply, [binder.array(tensor) for tensor in (op.x, op.factors, op.y)])]


@bind.register
def _channel_products(op: ops.ChannelProducts, binder: Binder) -> list[Call]:
    return [binder.by_rows(_sum_products, [binder.array(tensor) for tensor in (op.x, op.other, op.y)])]


@bind.register
def _dropout(op: ops.Dropout, binder: Binder) -> list[Call]:
    x, y = (binder.array(tensor).reshape(op.x.shape[0], -1) for tensor in (op.x, op.y))
    return [binder.by_rows(partial(_drop, op), [x, binder.array(op.keys), y])]


def _drop(op: ops.Dropout, x: HostArray, keys: HostArray, y: HostArray) -> None:
    bits = derive(derive(keys, op.salt)[:, None], np.arange(1 if op.by_image else x.shape[1]))
    np.multiply(x, 1 / (1 - op.probability), out=y)
    y *= bits >> np.uint64(32) >= op.threshold


def _sum_products(x: HostArray, other: HostArray, y: HostArray) -> None:
    np.einsum("nhwc,nhwc->nc", x, other, out=y[:, 0, 0])


@compiled
def _apply_slopes(signs: HostArray, values: HostArray, out: HostArray, above: float, below: float) -> None:
    for pixel in range(out.shape[0]):
        for c in range(out.shape[1]):
            out[pixel, c] = values[pixel, c] * (above if signs[pixel, c] > 0 else below)
