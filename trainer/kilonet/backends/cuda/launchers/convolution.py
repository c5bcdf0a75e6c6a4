"""Launchers for the implicit GEMMs in conv_forward.cu, conv_backward_input.cu and conv_backward_weights.cu."""

from collections.abc import Mapping
from typing import NamedTuple

from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers import narrow_groups, tiles
from kilonet.backends.cuda.launchers.base import FastDivmod, Launcher, grad_accumulator, item_grid, launches, scratch
from kilonet.backends.cuda.launchers.gemm import Gemm, folded_weight_shape
from kilonet.backends.cuda.launchers.input import space_to_depth
from kilonet.backends.cuda.launchers.reductions import Partials, finish_backward_sums, finish_moments
from kilonet.graph import ops
from kilonet.graph.tensor import Tensor, ceil_div


class Windows(NamedTuple):
    """The struct of matrices.cuh that describes a convolution's sliding windows, and so its im2col matrix."""

    height: int
    width: int
    stored_channels: int
    rows: FastDivmod
    columns: FastDivmod
    total: int
    stride: int
    top: int
    left: int
    direction: int
    taps_across: FastDivmod
    channels: FastDivmod
    size: int


def _input_windows(g: ConvGeometry) -> Windows:
    return Windows(
        height=g.height,
        width=g.width,
        stored_channels=g.channels,
        rows=FastDivmod.of(g.rows),
        columns=FastDivmod.of(g.columns),
        total=g.pixels,
        stride=g.stride,
        top=-g.pad,
        left=-g.pad,
        direction=1,
        taps_across=FastDivmod.of(g.kernel_columns),
        channels=FastDivmod.of(g.group_channels),
        size=g.patch_size,
    )


def _input_moved(launcher: Launcher, x: Tensor, g: ConvGeometry) -> dict[Tensor, int]:
    """Returns the bytes of x that a convolution reads. A stride larger than the kernel skips pixels."""
    down = _reached(g.height, g.rows, g.kernel_rows, g.stride, g.pad)
    across = _reached(g.width, g.columns, g.kernel_columns, g.stride, g.pad)
    return {x: launcher.storage.nbytes(x) * down * across // (g.height * g.width)}


def _reached(extent: int, outputs: int, kernel: int, stride: int, pad: int) -> int:
    """Counts the input positions along one axis that lie in at least one window."""

    def covered_before(position: int) -> int:
        return position // stride * min(kernel, stride) + min(position % stride, kernel)

    return covered_before(max(min(pad + extent, (outputs - 1) * stride + kernel), pad)) - covered_before(pad)


def _launch(
    launcher: Launcher,
    kernel: str,
    gemm: Gemm,
    *arguments: Argument,
    prologue: ops.Normalization | None = None,
    splits: int = 1,
    moved: Mapping[Tensor, int] | None = None,
) -> Launch:
    tile = launcher.tile or gemm.tile
    shape = {"TILE_ROWS": tile.rows, "TILE_COLUMNS": tile.columns, "TILE_K": tile.k, "THREADS": tile.threads}
    module = launcher.module(f"{kernel}.cu", **shape, **tile.defines, PROLOGUE=int(prologue is not None))
    grid = (tiles.tile_count(tile, gemm.rows, gemm.columns) * gemm.phases, gemm.geometry.groups, splits)
    across = FastDivmod.of(ceil_div(gemm.columns, tile.columns))
    return launcher.launch(
        module, kernel, grid, *arguments, across, threads=tile.threads, shared_bytes=tile.shared_bytes, moved=moved
    )


def _partials(launcher: Launcher, gemm: Gemm, sums: int) -> Partials:
    tile_rows = (launcher.tile or gemm.tile).rows
    return Partials.of(sums, ceil_div(gemm.rows, tile_rows) * gemm.phases, gemm.columns, tile_rows)


@launches.register
def _forward(op: ops.Conv, launcher: Launcher) -> list[Launch]:
    gemm = Gemm.of(op, launcher.storage)
    g = gemm.geometry
    if narrow_groups.fits(g):
        return narrow_groups.forward(op, g, launcher)
    output = op.y, op.bias, (g.group_filters, g.filters), op.slopes
    partials = _partials(launcher, gemm, 2 if op.statistics else 0)
    arguments = op.x, launcher.normalization(op.prologue), op.weight, output, partials, _input_windows(g)
    moved = _input_moved(launcher, op.x, g)
    first = _launch(launcher, "conv_forward", gemm, *arguments, prologue=op.prologue, moved=moved)
    return [first, finish_moments(launcher, op.statistics, partials)] if op.statistics else [first]


@launches.register
def _backward_input(op: ops.ConvBackwardInput, launcher: Launcher) -> list[Launch]:
    gemm = Gemm.of(op, launcher.storage)
    g = gemm.geometry
    if narrow_groups.fits(g):
        return narrow_groups.backward_input(op, g, launcher)
    addend = FastDivmod.of(op.addend_stride), ceil_div(g.height, op.addend_stride), ceil_div(g.width, op.addend_stride)
    norms = [(sums.x, sums.moments) if sums else (None, None) for sums in (op.sums, op.shortcut_sums)]
    channels = g.group_channels, g.channels
    output = op.dx, op.addend, g.height, g.width, *addend, channels, launcher.gate(op.gate), *norms
    reductions = [sums for sums in (op.sums, op.shortcut_sums) if sums]
    # The batch norms share one sum of g, and each has its own sum of g (x - mean).
    partials = _partials(launcher, gemm, len(reductions) + 1 if reductions else 0)
    arguments = op.dy, op.weight, output, partials, _phase_windows(gemm), _phases(gemm)
    return [
        _launch(launcher, "conv_backward_input", gemm, *arguments),
        *(finish_backward_sums(launcher, sums, partials, which) for which, sums in enumerate(reductions, start=1)),
    ]


def _phase_windows(gemm: Gemm) -> Windows:
    """Returns the windows over dy for the input gradient. The kernel sets their origin and taps for each phase."""
    g = gemm.geometry
    return Windows(
        height=g.rows,
        width=g.columns,
        stored_channels=g.filters,
        rows=FastDivmod.of(ceil_div(g.height, g.stride)),
        columns=FastDivmod.of(ceil_div(g.width, g.stride)),
        total=gemm.rows,
        stride=1,
        top=0,
        left=0,
        direction=-1,
        taps_across=FastDivmod.of(1),
        channels=FastDivmod.of(g.group_filters),
        size=0,
    )


def _phases(gemm: Gemm) -> Argument:
    """Returns the Phases struct of conv_backward_input.cu."""
    g = gemm.geometry
    counts = gemm.phases, min(g.stride, g.width), g.stride
    taps_across = ceil_div(g.kernel_columns, g.stride), max(g.kernel_columns // g.stride, 1)
    return *map(FastDivmod.of, counts), g.pad, g.kernel_rows, g.kernel_columns, *map(FastDivmod.of, taps_across)


@launches.register
def _backward_weights(op: ops.ConvBackwardWeights, launcher: Launcher) -> list[Launch]:
    gemm = Gemm.of(op, launcher.storage)
    g = gemm.geometry
    if narrow_groups.fits(g):
        return narrow_groups.backward_weights(op, g, launcher)
    split_pixels = gemm.split_pixels
    splits, size = ceil_div(g.pixels, split_pixels), g.groups * gemm.rows * gemm.columns
    partial = scratch(splits * size) if splits > 1 or op.fold > 1 else None
    inputs = op.x, launcher.normalization(op.prologue), op.dy
    outputs = None if partial else op.dweight, partial, grad_accumulator(op)
    arguments = *inputs, *outputs, _input_windows(g), (g.group_filters, g.filters), split_pixels
    moved = _input_moved(launcher, op.x, g)
    first = _launch(
        launcher, "conv_backward_weights", gemm, *arguments, prologue=op.prologue, splits=splits, moved=moved
    )
    return [first, _reduce_split_k(launcher, op, partial, size, splits)] if partial else [first]


def _reduce_split_k(launcher: Launcher, op: ops.ConvBackwardWeights, partial: Tensor, size: int, splits: int) -> Launch:
    """Returns the split-K reduction, which also undoes the space-to-depth of a folded first convolution."""
    storage, arguments = launcher.storage, (partial, op.dweight, size, splits)
    if op.fold == 1:
        return launcher.launch("reductions.cu", "reduce_split_k", item_grid(size), *arguments, grad_accumulator(op))
    squares = space_to_depth(storage.shape(op.dweight), folded_weight_shape(op, storage), op.fold)
    weights = storage.size(op.dweight) * op.dweight.channels // launcher.stored_channels(op.dweight)
    moved = {partial: 4 * splits * weights, op.dweight: 2 * storage.dtype(op.dweight).itemsize * weights}
    return launcher.launch(
        "reductions.cu",
        "reduce_folded_split_k",
        item_grid(size),
        *arguments,
        squares,
        grad_accumulator(op),
        moved=moved,
    )
