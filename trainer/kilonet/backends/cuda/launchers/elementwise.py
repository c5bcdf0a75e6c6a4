"""Launches of elementwise.cu."""

import numpy as np

from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import PACK, Divisor, Launcher, item_grid, launches
from kilonet.graph import ops
from kilonet.graph.tensor import Tensor

_CURVES = {"logistic": 1, "tanh": 2}


def _over_packs(launcher: Launcher, kernel: str, arrays: tuple[Tensor, ...], *rest: Argument) -> list[Launch]:
    """One item for each Pack of the last array, which is the output."""
    packs = launcher.packs(arrays[-1])
    return [launcher.launch("elementwise.cu", kernel, item_grid(packs), *arrays, packs, *rest)]


def _function(function: ops.Function) -> tuple[int, ops.Slopes]:
    return (0, function) if isinstance(function, ops.Slopes) else (_CURVES[function], ops.LINEAR)


def _packs_a_pixel(launcher: Launcher, tensor: Tensor) -> Divisor:
    return Divisor.of(launcher.stored_channels(tensor) // PACK)


@launches.register
def _add(op: ops.Add, launcher: Launcher) -> list[Launch]:
    return _over_packs(launcher, "add", (op.x, op.other, op.y), op.slopes)


@launches.register
def _activate(op: ops.Activate, launcher: Launcher) -> list[Launch]:
    rest = _packs_a_pixel(launcher, op.x), op.x.channels, _function(op.function)
    return _over_packs(launcher, "activate", (op.x, op.y), *rest)


@launches.register
def _activate_backward(op: ops.ActivateBackward, launcher: Launcher) -> list[Launch]:
    return _over_packs(launcher, "activate_backward", (op.y, op.dy, op.dx), _function(op.function))


@launches.register
def _dropout(op: ops.Dropout, launcher: Launcher) -> list[Launch]:
    _, height, width, channels = op.x.shape
    shape = _packs_a_pixel(launcher, op.x), Divisor.of(height * width), channels
    mask = op.salt, np.uint32(op.threshold), 1 / (1 - op.probability)
    return _over_packs(launcher, "dropout", (op.x, op.keys, op.y), *shape, *mask)
