"""Launchers for elementwise.cu and curves.cu."""

import numpy as np

from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import VEC_SIZE, FastDivmod, Launcher, item_grid, launches, warp_grid
from kilonet.graph import ops
from kilonet.graph.tensor import Tensor


def _over_vecs(
    launcher: Launcher, kernel: str, arrays: tuple[Tensor, ...], *rest: Argument, file: str = "elementwise.cu"
) -> list[Launch]:
    """Launches a grid-stride loop over the vectors of the last array, which is the output."""
    vecs = launcher.vecs(arrays[-1])
    return [launcher.launch(file, kernel, item_grid(vecs), *arrays, vecs, *rest)]


def _function(function: ops.Curve | ops.Bends) -> Argument:
    if isinstance(function, ops.Curve):
        return int(function), ops.Bends(0.0, 0.0)
    return 0, tuple(map(float, function))


def _vecs_per_pixel(launcher: Launcher, tensor: Tensor) -> FastDivmod:
    return FastDivmod.of(launcher.stored_channels(tensor) // VEC_SIZE)


@launches.register
def _add(op: ops.Add, launcher: Launcher) -> list[Launch]:
    return _over_vecs(launcher, "add", (op.x, op.other, op.y), op.slopes)


@launches.register
def _activate(op: ops.Activate, launcher: Launcher) -> list[Launch]:
    return _over_vecs(launcher, "activate", (op.x, op.y), op.slopes)


@launches.register
def _activate_backward(op: ops.ActivateBackward, launcher: Launcher) -> list[Launch]:
    return _over_vecs(launcher, "activate_backward", (op.y, op.dy, op.dx), op.slopes)


@launches.register
def _bend(op: ops.Bend, launcher: Launcher) -> list[Launch]:
    rest = _vecs_per_pixel(launcher, op.x), op.x.channels, _function(op.function)
    return _over_vecs(launcher, "bend", (op.x, op.y), *rest, file="curves.cu")


@launches.register
def _bend_backward(op: ops.BendBackward, launcher: Launcher) -> list[Launch]:
    return _over_vecs(launcher, "bend_backward", (op.x, op.dy, op.dx), _function(op.function), file="curves.cu")


@launches.register
def _scale_channels(op: ops.ScaleChannels, launcher: Launcher) -> list[Launch]:
    shape = _vecs_per_pixel(launcher, op.x), FastDivmod.of(op.x.shape[1] * op.x.shape[2])
    return _over_vecs(launcher, "scale_channels", (op.x, op.factors, op.y), *shape)


@launches.register
def _channel_products(op: ops.ChannelProducts, launcher: Launcher) -> list[Launch]:
    vecs = launcher.vecs(op.y)
    arguments = op.x, op.other, op.y, vecs, _vecs_per_pixel(launcher, op.x), op.x.shape[1] * op.x.shape[2]
    return [launcher.launch("elementwise.cu", "channel_products", warp_grid(vecs), *arguments)]


@launches.register
def _dropout(op: ops.Dropout, launcher: Launcher) -> list[Launch]:
    _, height, width, channels = op.x.shape
    shape = _vecs_per_pixel(launcher, op.x), FastDivmod.of(height * width), channels
    mask = op.salt, np.uint32(op.threshold), 1 / (1 - op.probability), int(op.by_image)
    return _over_vecs(launcher, "dropout", (op.x, op.keys, op.y), *shape, *mask)
