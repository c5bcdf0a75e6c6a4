"""Launches of elementwise.cu and curves.cu."""

import numpy as np

from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import PACK, Divisor, Launcher, item_grid, launches, warp_grid
from kilonet.graph import ops
from kilonet.graph.tensor import Tensor


def _over_packs(
    launcher: Launcher, kernel: str, arrays: tuple[Tensor, ...], *rest: Argument, file: str = "elementwise.cu"
) -> list[Launch]:
    """One item for each Pack of the last array, which is the output."""
    packs = launcher.packs(arrays[-1])
    return [launcher.launch(file, kernel, item_grid(packs), *arrays, packs, *rest)]


def _function(function: ops.Curve | ops.Bends) -> Argument:
    if isinstance(function, ops.Curve):
        return int(function), ops.Bends(0.0, 0.0)
    return 0, tuple(map(float, function))


def _packs_a_pixel(launcher: Launcher, tensor: Tensor) -> Divisor:
    return Divisor.of(launcher.stored_channels(tensor) // PACK)


@launches.register
def _add(op: ops.Add, launcher: Launcher) -> list[Launch]:
    return _over_packs(launcher, "add", (op.x, op.other, op.y), op.slopes)


@launches.register
def _activate(op: ops.Activate, launcher: Launcher) -> list[Launch]:
    return _over_packs(launcher, "activate", (op.x, op.y), op.slopes)


@launches.register
def _activate_backward(op: ops.ActivateBackward, launcher: Launcher) -> list[Launch]:
    return _over_packs(launcher, "activate_backward", (op.y, op.dy, op.dx), op.slopes)


@launches.register
def _bend(op: ops.Bend, launcher: Launcher) -> list[Launch]:
    rest = _packs_a_pixel(launcher, op.x), op.x.channels, _function(op.function)
    return _over_packs(launcher, "bend", (op.x, op.y), *rest, file="curves.cu")


@launches.register
def _bend_backward(op: ops.BendBackward, launcher: Launcher) -> list[Launch]:
    return _over_packs(launcher, "bend_backward", (op.x, op.dy, op.dx), _function(op.function), file="curves.cu")


@launches.register
def _scale_channels(op: ops.ScaleChannels, launcher: Launcher) -> list[Launch]:
    shape = _packs_a_pixel(launcher, op.x), Divisor.of(op.x.shape[1] * op.x.shape[2])
    return _over_packs(launcher, "scale_channels", (op.x, op.factors, op.y), *shape)


@launches.register
def _channel_products(op: ops.ChannelProducts, launcher: Launcher) -> list[Launch]:
    packs = launcher.packs(op.y)
    arguments = op.x, op.other, op.y, packs, _packs_a_pixel(launcher, op.x), op.x.shape[1] * op.x.shape[2]
    return [launcher.launch("elementwise.cu", "channel_products", warp_grid(packs), *arguments)]


@launches.register
def _dropout(op: ops.Dropout, launcher: Launcher) -> list[Launch]:
    _, height, width, channels = op.x.shape
    shape = _packs_a_pixel(launcher, op.x), Divisor.of(height * width), channels
    mask = op.salt, np.uint32(op.threshold), 1 / (1 - op.probability), int(op.by_image)
    return _over_packs(launcher, "dropout", (op.x, op.keys, op.y), *shape, *mask)
