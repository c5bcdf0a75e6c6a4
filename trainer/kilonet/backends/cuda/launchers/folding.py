"""Launches of input.cu, and the struct of folding.cuh."""

from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import Divisor, Launcher, item_grid, launches
from kilonet.graph import ops
from kilonet.graph.ops import Mix
from kilonet.graph.tensor import DType


def folding(source: tuple[int, ...], folded: tuple[int, ...], side: int, pad: int = 0) -> Argument:
    """From the stored shapes."""
    return *source[1:], *map(Divisor.of, (*folded[1:], side)), pad


@launches.register
def _normalize_images(op: ops.NormalizeImages, launcher: Launcher) -> list[Launch]:
    kernel, packs = "normalize_bytes" if op.x.dtype is DType.BYTE else "normalize_reals", launcher.packs(op.y)
    squares = folding(op.x.shape, launcher.storage.shape(op.y), op.fold, op.pad)
    return [launcher.launch("input.cu", kernel, item_grid(packs), op.x, op.y, packs, squares, op.scale, op.shift)]


@launches.register
def _fold_weights(op: ops.FoldWeights, launcher: Launcher) -> list[Launch]:
    storage = launcher.storage
    size, squares = storage.size(op.y), folding(storage.shape(op.x), storage.shape(op.y), op.fold)
    moved = {op.x: storage.nbytes(op.x) * op.x.channels // launcher.stored_channels(op.x)}
    return [launcher.launch("input.cu", "fold_weights", item_grid(size), op.x, op.y, size, squares, moved=moved)]


@launches.register
def _mix(op: Mix, launcher: Launcher) -> list[Launch]:
    images, height, width, colours = op.x.shape
    arguments = op.x, op.mixup_params, op.y, images, Divisor.of(height), Divisor.of(width), colours
    return [launcher.launch("input.cu", "mix_images", item_grid(op.x.pixels), *arguments)]
