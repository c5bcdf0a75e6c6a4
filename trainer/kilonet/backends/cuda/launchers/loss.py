"""Launches of loss.cu."""

from kilonet.backends.cuda.launch import Launch
from kilonet.backends.cuda.launchers.base import WARP, Launcher, adder, launches, warp_grid
from kilonet.graph import ops
from kilonet.graph.tensor import Element, Tensor


def _logits(launcher: Launcher, x: Tensor) -> tuple[int, int, int]:
    return x.pixels, x.channels, launcher.stored_channels(x)


@launches.register
def _loss(op: ops.Loss, launcher: Launcher) -> list[Launch]:
    arrays = op.x, op.labels, op.blends, op.scores, op.losses, op.dx
    kind, threshold = 2 if op.binary else int(op.softmax), -1.0 if op.threshold is None else op.threshold
    objective = kind, op.groups, 1 / op.temperature, float(op.smoothing), float(op.gradient_scale), threshold
    return [launcher.launch("loss.cu", "loss", warp_grid(op.x.pixels), *arrays, _logits(launcher, op.x), objective)]


@launches.register
def _label_place(op: ops.LabelPlace, launcher: Launcher) -> list[Launch]:
    arguments = op.x, op.labels, op.places, _logits(launcher, op.x)
    kernel = "label_place" if op.x.element is Element.OPERAND else "label_place_by_scores"
    return [launcher.launch("loss.cu", kernel, warp_grid(op.x.pixels), *arguments)]


@launches.register
def _tally(op: ops.Tally, launcher: Launcher) -> list[Launch]:
    arguments = op.losses, op.places, op.totals, op.losses.shape[0], op.scale, adder(op)
    return [launcher.launch("loss.cu", "tally", (1,), *arguments, threads=WARP)]
