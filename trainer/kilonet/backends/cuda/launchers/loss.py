"""Launchers for loss.cu."""

from kilonet.backends.cuda.launch import Launch
from kilonet.backends.cuda.launchers.base import (
    WARP,
    Launcher,
    grad_accumulator,
    gradient,
    item_grid,
    launches,
    warp_grid,
)
from kilonet.graph import ops
from kilonet.graph.tensor import DType, Tensor


def _logits(launcher: Launcher, x: Tensor) -> tuple[int, int, int]:
    return x.pixels, x.channels, launcher.stored_channels(x)


def _loss(op: ops.Loss, launcher: Launcher, kernel: str, *rest: int | float) -> list[Launch]:
    """Launches a loss kernel with the arguments that all of them take, and then `rest`."""
    arrays = op.x, op.labels, op.mixup_params, op.scores, op.losses, op.dx
    shared = _logits(launcher, op.x), float(op.smoothing), float(op.gradient_scale)
    return [launcher.launch("loss.cu", kernel, warp_grid(op.x.pixels), *arrays, *shared, *rest)]


@launches.register
def _softmax_cross_entropy(op: ops.SoftmaxCrossEntropy, launcher: Launcher) -> list[Launch]:
    return _loss(op, launcher, "softmax_cross_entropy", op.groups, 1 / op.temperature)


@launches.register
def _binary_cross_entropy(op: ops.BinaryCrossEntropy, launcher: Launcher) -> list[Launch]:
    return _loss(op, launcher, "binary_cross_entropy", -1.0 if op.threshold is None else float(op.threshold))


@launches.register
def _squared_error(op: ops.SquaredError, launcher: Launcher) -> list[Launch]:
    return _loss(op, launcher, "squared_error")


@launches.register
def _formula_loss(op: ops.FormulaLoss, launcher: Launcher) -> list[Launch]:
    arguments = op.x, op.losses, op.dx, op.x.pixels, float(op.gradient_scale)
    return [launcher.launch("loss.cu", "formula_loss", item_grid(op.x.pixels), *arguments)]


@launches.register
def _label_rank(op: ops.LabelRank, launcher: Launcher) -> list[Launch]:
    arguments = op.x, op.labels, op.label_ranks, _logits(launcher, op.x)
    kernel = "label_rank" if op.x.dtype is DType.OPERAND else "label_rank_by_scores"
    return [launcher.launch("loss.cu", kernel, warp_grid(op.x.pixels), *arguments)]


@launches.register
def _accumulate_metrics(op: ops.AccumulateMetrics, launcher: Launcher) -> list[Launch]:
    arguments = op.losses, op.label_ranks, gradient(op.totals), op.losses.shape[0], op.scale, grad_accumulator(op)
    return [launcher.launch("loss.cu", "accumulate_metrics", (1,), *arguments, threads=WARP)]
