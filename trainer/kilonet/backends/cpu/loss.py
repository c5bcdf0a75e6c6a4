"""The losses and the top-k metrics, on matrices of images by classes."""

from functools import partial, singledispatch

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.accumulation import accumulator
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.graph import ops
from kilonet.graph.tensor import HostArray


@bind.register
def _bind_loss(op: ops.Loss, binder: Binder) -> list[Call]:
    labels, outputs = binder.array(op.labels), (binder.array(op.scores), binder.array(op.losses), binder.matrix(op.dx))
    if op.mixup_params is None:
        return [binder.by_rows(_loss, [binder.matrix(op.x), labels, None, None, *outputs], op)]
    partner_labels, label_weights = np.empty_like(labels), binder.array(op.mixup_params)[:, 0]
    pairing = partial(np.take, labels, np.arange(len(labels)) - 1, out=partner_labels)
    return [pairing, binder.by_rows(_loss, [binder.matrix(op.x), labels, partner_labels, label_weights, *outputs], op)]


@bind.register
def _bind_formula_loss(op: ops.FormulaLoss, binder: Binder) -> list[Call]:
    x, losses, dx = binder.matrix(op.x), binder.array(op.losses), binder.matrix(op.dx)
    return [binder.by_rows(_formula_loss, [x, losses, dx], op.gradient_scale)]


@bind.register
def _bind_label_rank(op: ops.LabelRank, binder: Binder) -> list[Call]:
    return [binder.by_rows(_rank_labels, [binder.matrix(op.x), binder.array(op.labels), binder.array(op.label_ranks)])]


@bind.register
def _bind_accumulate_metrics(op: ops.AccumulateMetrics, binder: Binder) -> list[Call]:
    losses, label_ranks = binder.array(op.losses), binder.array(op.label_ranks)
    add = accumulator(binder, op, binder.array(op.totals))

    def accumulate_metrics() -> None:
        add(op.scale * np.array([losses.sum(), (label_ranks < 1).sum(), (label_ranks < ops.TOP_K).sum()]))

    return [binder.threads.parallel([[accumulate_metrics]])]


def _loss(
    x: HostArray,
    labels: HostArray,
    partner_labels: HostArray | None,
    label_weights: HostArray | None,
    scores: HostArray,
    losses: HostArray,
    dx: HostArray | None,
    op: ops.Loss,
) -> None:
    targets, rows = np.full_like(x, op.smoothing / x.shape[1]), np.arange(len(x))
    targets[rows, labels] += (1 - op.smoothing) * (1 if label_weights is None else label_weights)
    if label_weights is not None:
        targets[rows, partner_labels] += (1 - op.smoothing) * (1 - label_weights)
    gradient = _score(op, x, targets, scores, losses)
    if dx is not None:
        np.multiply(gradient, op.gradient_scale, out=dx)


@singledispatch
def _score(op: ops.Loss, x: HostArray, targets: HostArray, scores: HostArray, losses: HostArray) -> HostArray:
    """Fills `scores` and `losses`, and returns each image's d loss / dx."""
    raise TypeError(f"the CPU backend has no {type(op).__name__}")


@_score.register
def _softmax_cross_entropy(
    op: ops.SoftmaxCrossEntropy, x: HostArray, targets: HostArray, scores: HostArray, losses: HostArray
) -> HostArray:
    logits = (x / op.temperature).reshape(len(x), op.groups, -1)
    targets = targets.reshape(logits.shape)
    shifted = logits - logits.max(axis=2, keepdims=True)
    log_probabilities = shifted - np.log(np.exp(shifted).sum(axis=2, keepdims=True))
    probabilities = np.exp(log_probabilities, out=scores.reshape(logits.shape))
    losses[:] = -(targets * log_probabilities).sum(axis=(1, 2))
    gradient: HostArray = probabilities * targets.sum(axis=2, keepdims=True) - targets
    return gradient.reshape(x.shape) / op.temperature


@_score.register
def _binary_cross_entropy(
    op: ops.BinaryCrossEntropy, x: HostArray, targets: HostArray, scores: HostArray, losses: HostArray
) -> HostArray:
    if op.threshold is not None:
        targets[:] = targets > op.threshold
    scores[:] = 1 / (1 + np.exp(-x))
    losses[:] = (np.logaddexp(0, x) - targets * x).mean(axis=1)
    gradient: HostArray = (scores - targets) / x.shape[1]
    return gradient


@_score.register
def _squared_error(
    op: ops.SquaredError, x: HostArray, targets: HostArray, scores: HostArray, losses: HostArray
) -> HostArray:
    scores[:] = x
    errors: HostArray = x - targets
    losses[:] = np.square(errors).sum(axis=1)
    return 2 * errors


def _formula_loss(x: HostArray, losses: HostArray, dx: HostArray, gradient_scale: float) -> None:
    losses[:], dx[:] = x[:, 0], gradient_scale


def _rank_labels(x: HostArray, labels: HostArray, label_ranks: HostArray) -> None:
    label_ranks[:] = ops.rank_labels(x, labels)
