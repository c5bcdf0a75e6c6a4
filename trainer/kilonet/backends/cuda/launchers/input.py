"""Launchers for input.cu, and the struct of space_to_depth.cuh."""

from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import FastDivmod, Launcher, item_grid, launches
from kilonet.graph import ops
from kilonet.graph.ops import Mixup
from kilonet.graph.tensor import DType


def space_to_depth(source: tuple[int, ...], folded: tuple[int, ...], side: int, pad: int = 0) -> Argument:
    """Returns the SpaceToDepth struct that maps `source` to `folded`. Both are stored (padded) N,H,W,C shapes."""
    return *source[1:], *map(FastDivmod.of, (*folded[1:], side)), pad


@launches.register
def _normalize_images(op: ops.NormalizeImages, launcher: Launcher) -> list[Launch]:
    kernel = "normalize_bytes" if op.x.dtype is DType.BYTE else "normalize_reals"
    vecs = launcher.vecs(op.y)
    mapping = space_to_depth(op.x.shape, launcher.storage.shape(op.y), op.fold, op.pad)
    return [launcher.launch("input.cu", kernel, item_grid(vecs), op.x, op.y, vecs, mapping, op.scale, op.shift)]


@launches.register
def _fold_weights(op: ops.FoldWeights, launcher: Launcher) -> list[Launch]:
    storage = launcher.storage
    size, mapping = storage.size(op.y), space_to_depth(storage.shape(op.x), storage.shape(op.y), op.fold)
    moved = {op.x: storage.nbytes(op.x) * op.x.channels // launcher.stored_channels(op.x)}
    return [launcher.launch("input.cu", "fold_weights", item_grid(size), op.x, op.y, size, mapping, moved=moved)]


@launches.register
def _mix(op: Mixup, launcher: Launcher) -> list[Launch]:
    images, height, width, colours = op.x.shape
    arguments = op.x, op.mixup_params, op.y, images, FastDivmod.of(height), FastDivmod.of(width), colours
    return [launcher.launch("input.cu", "mix_images", item_grid(op.x.pixels), *arguments)]
