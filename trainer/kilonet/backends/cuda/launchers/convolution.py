"""Launchers for the implicit GEMMs in conv_forward.cu, conv_backward_input.cu and conv_backward_weights.cu."""

from collections.abc import Mapping
from typing import NamedTuple

from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cuda.codegen import activation_defines, slope_defines
from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers import narrow_groups, tiles
from kilonet.backends.cuda.launchers.base import FastDivmod, Launcher, grad_accumulator, item_grid, launches, scratch
from kilonet.backends.cuda.launchers.conv_axis import conv_axes, input_moved
from kilonet.backends.cuda.launchers.gemm import Gemm, folded_weight_shape
from kilonet.backends.cuda.launchers.input import space_to_depth
from kilonet.backends.cuda.launchers.reductions import Partials, finish_backward_sums, finish_moments
from kilonet.graph import ops
from kilonet.graph.activations import LINEAR, Activation
from kilonet.graph.tensor import Tensor, ceil_div


class Windows(NamedTuple):
    """The struct of matrices.cuh that describes a convolution's sliding windows, and so its im2col matrix."""

    height: int
    width: int
    stored_channels: int
    rows: FastDivmod
    columns: FastDivmod
    total: int
    stride: tuple[int, int]
    origin: tuple[int, int]
    tap_step: tuple[int, int]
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
        stride=(g.row_stride, g.column_stride),
        origin=(-g.row_pad, -g.column_pad),
        tap_step=(g.row_dilation, g.column_dilation),
        taps_across=FastDivmod.of(g.kernel_columns),
        channels=FastDivmod.of(g.group_channels),
        size=g.patch_size,
    )


def _launch(
    launcher: Launcher,
    kernel: str,
    gemm: Gemm,
    defines: Mapping[str, int | str],
    *arguments: Argument,
    splits: int = 1,
    moved: Mapping[Tensor, int] | None = None,
) -> Launch:
    tile = launcher.tile or gemm.tile
    shape = {"TILE_ROWS": tile.rows, "TILE_COLUMNS": tile.columns, "TILE_K": tile.k, "THREADS": tile.threads}
    module = launcher.module(f"{kernel}.cu", **shape, **tile.defines, **defines)
    grid = (tiles.tile_count(tile, gemm.rows, gemm.columns) * gemm.phases, gemm.geometry.groups, splits)
    across = FastDivmod.of(ceil_div(gemm.columns, tile.columns))
    return launcher.launch(
        module, kernel, grid, *arguments, across, threads=tile.threads, shared_bytes=tile.shared_bytes, moved=moved
    )


def _defines(prologue: ops.Normalization | None, activation: Activation = LINEAR) -> dict[str, int | str]:
    return {"PROLOGUE": int(prologue is not None), **activation_defines(activation, prologue)}


def _partials(launcher: Launcher, gemm: Gemm, sums: int) -> Partials:
    tile_rows = (launcher.tile or gemm.tile).rows
    return Partials.of(sums, ceil_div(gemm.rows, tile_rows) * gemm.phases, gemm.columns, tile_rows)


@launches.register
def _forward(op: ops.Conv, launcher: Launcher) -> list[Launch]:
    gemm = Gemm.of(op, launcher.storage)
    g = gemm.geometry
    if narrow_groups.fits(g):
        return narrow_groups.forward(op, g, launcher)
    output = op.y, op.pre_activation, op.bias, (g.group_filters, g.filters)
    partials = _partials(launcher, gemm, 2 if op.statistics else 0)
    arguments = op.x, launcher.normalization(op.prologue), op.weight, output, partials, _input_windows(g)
    moved = input_moved(launcher, op.x, g)
    first = _launch(launcher, "conv_forward", gemm, _defines(op.prologue, op.activation), *arguments, moved=moved)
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
    gradient = launcher.activation_gradient(op.activation_gradient)
    image_scale = launcher.image_scale(op.sums.image_scale if op.sums else None, op.dx)
    output = op.dx, op.addend, g.height, g.width, *addend, channels, gradient, image_scale, *norms
    reductions = [sums for sums in (op.sums, op.shortcut_sums) if sums]
    # The batch norms share one sum of g, and each has its own sum of g (x - mean).
    partials = _partials(launcher, gemm, len(reductions) + 1 if reductions else 0)
    arguments = op.dy, op.weight, output, partials, _phase_windows(gemm), _phases(gemm)
    return [
        _launch(launcher, "conv_backward_input", gemm, slope_defines(op.activation_gradient), *arguments),
        *(finish_backward_sums(launcher, sums, partials, which) for which, sums in enumerate(reductions, start=1)),
    ]


def _phase_windows(gemm: Gemm) -> Windows:
    """Returns the windows over dy for the input gradient. The kernel sets their origin and taps for each phase."""
    g = gemm.geometry
    rows, columns = conv_axes(g)
    return Windows(
        height=g.rows,
        width=g.columns,
        stored_channels=g.filters,
        rows=FastDivmod.of(ceil_div(g.height, g.row_stride)),
        columns=FastDivmod.of(ceil_div(g.width, g.column_stride)),
        total=gemm.rows,
        stride=(1, 1),
        origin=(0, 0),
        tap_step=(-rows.output_step, -columns.output_step),
        taps_across=FastDivmod.of(1),
        channels=FastDivmod.of(g.group_filters),
        size=0,
    )


def _phases(gemm: Gemm) -> Argument:
    """Returns the Phases struct of conv_backward_input.cu."""
    g = gemm.geometry
    rows, columns = conv_axes(g)
    counts = gemm.phases, min(g.column_stride, g.width)
    taps_across = ceil_div(g.kernel_columns, columns.period.value), max(g.kernel_columns // columns.period.value, 1)
    return *map(FastDivmod.of, counts), rows, columns, *map(FastDivmod.of, taps_across)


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
    moved = input_moved(launcher, op.x, g)
    first = _launch(
        launcher, "conv_backward_weights", gemm, _defines(op.prologue), *arguments, splits=splits, moved=moved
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
