"""Launchers for the implicit GEMMs in conv_forward.cu, conv_backward_input.cu and conv_backward_weights.cu."""

from collections.abc import Mapping
from typing import NamedTuple

from kilonet.backends.convolution import ConvGeometry, gemm_flops
from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers import conv_parts, depthwise, tiles
from kilonet.backends.cuda.launchers.base import (
    FastDivmod,
    Launcher,
    grad_accumulator,
    gradient,
    item_grid,
    launches,
    scratch,
)
from kilonet.backends.cuda.launchers.conv_axis import conv_axes, input_moved
from kilonet.backends.cuda.launchers.gemm import Convolution, Gemm, folded_weight_shape, geometry_of
from kilonet.backends.cuda.launchers.input import space_to_depth
from kilonet.backends.cuda.launchers.reductions import NO_FINISH, REDUCTIONS, Partials, SplitK, finish_moments
from kilonet.graph import ops
from kilonet.graph.tensor import DType, Tensor, ceil_div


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
    op: Convolution,
    gemm: Gemm,
    defines: Mapping[str, int | str],
    *arguments: Argument,
    splits: int = 1,
    moved: Mapping[Tensor, int] | None = None,
) -> Launch:
    tile = launcher.tiles.get(op, gemm.tile)
    shape = {"TILE_ROWS": tile.rows, "TILE_COLUMNS": tile.columns, "TILE_K": tile.k, "THREADS": tile.threads}
    module = launcher.module(f"{kernel}.cu", **shape, **tile.defines, DENSE=int(gemm.is_dense), **defines)
    grid = (tiles.tile_count(tile, gemm.rows, gemm.columns) * gemm.phases, gemm.geometry.groups, splits)
    across = FastDivmod.of(ceil_div(gemm.columns, tile.columns))
    threads, shared_bytes, flops = tile.threads, tile.shared_bytes, gemm_flops(op)
    return launcher.launch(
        module, kernel, grid, *arguments, across, threads=threads, shared_bytes=shared_bytes, moved=moved, flops=flops
    )


def _partials(launcher: Launcher, op: Convolution, gemm: Gemm, sums: int, channels: int) -> Partials:
    tile_rows = launcher.tiles.get(op, gemm.tile).rows
    return Partials.of(sums, ceil_div(gemm.rows, tile_rows) * gemm.phases, channels, tile_rows)


def _gemm_weights(launcher: Launcher, gemm: Gemm, weight: Tensor) -> tuple[Tensor, list[Launch]]:
    """Returns the weights as the GEMM reads them, and the launch that bundles them if it needs that."""
    if not gemm.bundles:
        return weight, []
    bundled = scratch(gemm.weight_size, "bundled weights", DType.OPERAND)
    arguments = weight, bundled, gemm.weight_size, gemm.bundles
    return bundled, [launcher.launch("bundle_weights.cu", "bundle_weights", item_grid(gemm.weight_size), *arguments)]


@launches.register
def _forward(op: ops.Conv, launcher: Launcher) -> list[Launch]:
    if depthwise.fits(g := geometry_of(op, launcher.storage)):
        return depthwise.forward(op, g, launcher)
    gemm = Gemm.of(op, g, launcher.storage)
    g, (defines, output) = gemm.geometry, conv_parts.conv_output(launcher, op)
    weight, found = _gemm_weights(launcher, gemm, op.weight)
    partials = _partials(launcher, op, gemm, 2 if op.statistics else 0, g.filters)
    inputs = op.x, launcher.normalization(op.prologue), weight
    arguments = *inputs, output, (g.group_filters, g.filters), partials, _input_windows(g)
    found.append(_launch(launcher, "conv_forward", op, gemm, defines, *arguments, moved=input_moved(launcher, op.x, g)))
    return [*found, finish_moments(launcher, op.statistics, partials)] if op.statistics else found


@launches.register
def _backward_input(op: ops.ConvBackwardInput, launcher: Launcher) -> list[Launch]:
    if depthwise.fits(g := geometry_of(op, launcher.storage)):
        return depthwise.backward_input(op, g, launcher)
    gemm = Gemm.of(op, g, launcher.storage)
    g, (defines, output) = gemm.geometry, conv_parts.input_gradient(launcher, op)
    weight, bundling = _gemm_weights(launcher, gemm, op.weight)
    addend = FastDivmod.of(op.addend_stride), ceil_div(g.height, op.addend_stride), ceil_div(g.width, op.addend_stride)
    destination = g.height, g.width, *addend, (g.group_channels, g.channels)
    partials = _partials(launcher, op, gemm, conv_parts.backward_sum_count(op), g.channels)
    arguments = op.dy, weight, output, destination, partials, _phase_windows(gemm), _phases(gemm)
    return [
        *bundling,
        _launch(launcher, "conv_backward_input", op, gemm, defines, *arguments),
        *conv_parts.finish_all_backward_sums(launcher, op, partials),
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
    if depthwise.fits(g := geometry_of(op, launcher.storage)):
        return depthwise.backward_weights(op, g, launcher)
    gemm = Gemm.of(op, g, launcher.storage)
    g, split_pixels = gemm.geometry, gemm.split_pixels
    count, weights, biases = ceil_div(g.pixels, split_pixels), gemm.weight_size, g.filters if op.dbias else 0
    values = scratch(count * (weights + biases), "splits") if count > 1 or op.fold > 1 or gemm.bundles else None
    targets = gradient(op.dweight), gradient(op.dbias)
    gradients = *((gradient(None),) * 2 if values else targets), values, count, weights, biases, grad_accumulator(op)
    inputs = NO_FINISH, op.x, launcher.normalization(op.prologue), op.dy
    arguments = *inputs, gradients, _input_windows(g), (g.group_filters, g.filters), split_pixels
    moved = input_moved(launcher, op.x, g) | (
        {values: 4 * count * (g.filters * g.patch_size + biases)} if values else {}
    )
    defines = conv_parts.weight_gradient_defines(op)
    first = _launch(launcher, "conv_backward_weights", op, gemm, defines, *arguments, splits=count, moved=moved)
    splits = SplitK(values, count, weights, biases, *targets, grad_accumulator(op))
    return [first, _reduce_split_k(launcher, op, gemm, splits)] if values else [first]


def _reduce_split_k(launcher: Launcher, op: ops.ConvBackwardWeights, gemm: Gemm, splits: SplitK) -> Launch:
    """Returns the split-K reduction, which also undoes a first convolution's space-to-depth, or the bundling."""
    assert splits.values
    storage, weights = launcher.storage, launcher.storage.size(op.dweight)
    kernel, layout = "reduce_split_k", list[Argument]()
    if gemm.bundles:
        kernel, layout = "reduce_bundled_split_k", [gemm.bundles]
    elif op.fold > 1:
        squares = space_to_depth(storage.shape(op.dweight), folded_weight_shape(op, storage), op.fold)
        kernel, layout = "reduce_folded_split_k", [squares]
        weights = weights * op.dweight.channels // launcher.stored_channels(op.dweight)
    moved = {
        splits.values: 4 * splits.number * (weights + splits.biases),
        op.dweight: 2 * storage.dtype(op.dweight).itemsize * weights,
    }
    return launcher.launch(REDUCTIONS, kernel, item_grid(splits.weights + splits.biases), splits, *layout, moved=moved)
