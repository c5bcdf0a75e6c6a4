"""Losses and top-k, on arrays of images by classes."""

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.sums import adder
from kilonet.graph import ops
from kilonet.graph.tensor import HostArray


@bind.register
def _bind_loss(op: ops.Loss, binder: Binder) -> list[Call]:
    arrays = [binder.matrix(op.x), *map(binder.array, (op.labels, op.scores, op.losses)), binder.matrix(op.dx)]
    return [binder.by_rows(_loss, arrays, op)]


@bind.register
def _bind_place(op: ops.LabelPlace, binder: Binder) -> list[Call]:
    return [binder.by_rows(_place, [binder.matrix(op.x), binder.array(op.labels), binder.array(op.places)])]


@bind.register
def _bind_tally(op: ops.Tally, binder: Binder) -> list[Call]:
    losses, places = binder.array(op.losses), binder.array(op.places)
    add = adder(binder, op, binder.array(op.totals))

    def tally() -> None:
        add(op.scale * np.array([losses.sum(), (places < 1).sum(), (places < ops.TOP_K).sum()]))

    return [binder.threads.share([[tally]])]


def _loss(
    x: HostArray, labels: HostArray, scores: HostArray, losses: HostArray, dx: HostArray | None, op: ops.Loss
) -> None:
    targets = np.full_like(x, op.smoothing / x.shape[1])
    targets[np.arange(len(x)), labels] += 1 - op.smoothing
    if op.softmax:
        logits, wanted = (values.reshape(len(x), op.groups, -1) for values in (x / op.temperature, targets))
        shifted = logits - logits.max(axis=2, keepdims=True)
        log_probabilities = shifted - np.log(np.exp(shifted).sum(axis=2, keepdims=True))
        probabilities = np.exp(log_probabilities, out=scores.reshape(logits.shape))
        losses[:] = -(wanted * log_probabilities).sum(axis=(1, 2))
        gradient = (probabilities * wanted.sum(axis=2, keepdims=True) - wanted).reshape(x.shape) / op.temperature
    else:
        scores[:] = x
        losses[:] = np.square(x - targets).sum(axis=1)
        gradient = 2 * (x - targets)
    if dx is not None:
        np.multiply(gradient, op.gradient_scale, out=dx)


def _place(x: HostArray, labels: HostArray, places: HostArray) -> None:
    own = x[np.arange(len(x)), labels][:, None]
    earlier = np.arange(x.shape[1]) < labels[:, None]
    beaten_by = ((x > own) | ((x == own) & earlier)).sum(axis=1)
    places[:] = np.where(np.isnan(own[:, 0]), max(x.shape[1], ops.TOP_K), beaten_by)
