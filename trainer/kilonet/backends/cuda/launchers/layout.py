"""Launchers for layout.cu."""

import math

from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import VEC_SIZE, FastDivmod, Launcher, item_grid, launches
from kilonet.graph import ops
from kilonet.graph.tensor import Tensor


def _shape(launcher: Launcher, tensor: Tensor) -> Argument:
    """Returns the Shape struct of layout.cu."""
    _, height, width, stored_channels = launcher.storage.shape(tensor)
    return *map(FastDivmod.of, (height, width, stored_channels // VEC_SIZE)), tensor.channels


def _read_bytes(launcher: Launcher, x: Tensor, *extents: int) -> dict[Tensor, int]:
    """Returns the bytes of x that a kernel reads, when it reads only `extents` of each image."""
    return {x: x.shape[0] * math.prod(extents) * launcher.storage.operand.itemsize}


@launches.register
def _copy_slice(op: ops.CopySlice, launcher: Launcher) -> list[Launch]:
    vecs = launcher.vecs(op.y)
    shapes = [_shape(launcher, tensor) for tensor in (op.x, op.base or op.y, op.y)]
    region = tuple((*span[:-1], FastDivmod.of(span.y_step)) for span in op.region)
    arguments = op.x, op.base, op.y, vecs, *shapes, region, float(op.scale), float(op.base_scale)
    moved = None if op.x is op.base else _read_bytes(launcher, op.x, *(span.length for span in op.region))
    return [launcher.launch("layout.cu", "copy_slice", item_grid(vecs), *arguments, moved=moved)]


@launches.register
def _crop(op: ops.Crop, launcher: Launcher) -> list[Launch]:
    vecs, cropping = launcher.vecs(op.y), (op.scale, op.shift, int(op.flip), op.salt, int(op.reverse))
    arguments = op.x, op.keys, op.y, vecs, _shape(launcher, op.x), _shape(launcher, op.y), cropping
    moved = _read_bytes(launcher, op.x, *launcher.storage.shape(op.x if op.reverse else op.y)[1:])
    return [launcher.launch("layout.cu", "crop", item_grid(vecs), *arguments, moved=moved)]


@launches.register
def _flatten(op: ops.Flatten, launcher: Launcher) -> list[Launch]:
    vecs = launcher.vecs(op.y)
    arguments = op.x, op.y, vecs, _shape(launcher, op.x), _shape(launcher, op.y), int(op.reverse)
    return [launcher.launch("layout.cu", "flatten", item_grid(vecs), *arguments)]
