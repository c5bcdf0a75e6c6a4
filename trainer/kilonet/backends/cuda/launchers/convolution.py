"""Launches of convolution.cu."""

from itertools import product
from typing import NamedTuple

from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cuda.device import Argument, Launch
from kilonet.backends.cuda.launchers import tiles
from kilonet.backends.cuda.launchers.base import PACK, Divisor, Launcher, adder, item_grid, launches
from kilonet.graph import ops
from kilonet.graph.tensor import Tensor, ceil_div


class Windows(NamedTuple):
    height: int
    width: int
    stored_channels: int
    rows: Divisor
    columns: Divisor
    total: int
    stride: int
    top: int
    left: int
    direction: int
    taps_across: Divisor
    channels: Divisor
    size: int


class Channels(NamedTuple):
    per_group: int
    stored: int

    def widest(self, groups: int) -> int:
        """The last group also writes the padding."""
        return self.stored - (groups - 1) * self.per_group


class PhaseAxis(NamedTuple):
    """Along one axis, the inputs first, first + stride, ..., and the taps that reach them."""

    first: int
    inputs: int
    first_tap: int
    taps: int
    origin: int  # the output from which the first tap reaches the first input; later taps come from earlier outputs

    @staticmethod
    def all(extent: int, kernel: int, stride: int, pad: int) -> list["PhaseAxis"]:
        phases = []
        for first in range(min(stride, extent)):
            origin, first_tap = divmod(first + pad, stride)
            taps = len(range(first_tap, kernel, stride))
            phases.append(PhaseAxis(first, len(range(first, extent, stride)), first_tap, taps, origin))
        return phases


def _geometry(launcher: Launcher, x: Tensor, weight: Tensor, y: Tensor, shape: ops.ConvShape) -> ConvGeometry:
    stored = launcher.storage.shape
    return ConvGeometry.of(stored(x), stored(weight), stored(y), shape)


def _input_windows(g: ConvGeometry) -> Windows:
    grid = Divisor.of(g.rows), Divisor.of(g.columns), g.pixels
    taps = Divisor.of(g.kernel_columns), Divisor.of(g.group_channels), g.patch_size
    return Windows(g.height, g.width, g.channels, *grid, g.stride, -g.pad, -g.pad, 1, *taps)


def _tile(launcher: Launcher, g: ConvGeometry, rows: int, columns: int, splits: int = 1) -> tiles.Tile:
    # cp.async copies 8 channels, so a group that is not a multiple of 8 wide cannot use it.
    if launcher.is_bf16 and g.group_channels % PACK == 0 and g.group_filters % PACK == 0:
        return tiles.choose_tile(rows, columns, g.groups * splits)
    return tiles.PlainTile()


def _product(
    launcher: Launcher, kernel: str, tile: tiles.Tile, extents: tuple[int, int, int, int], *arguments: Argument | Tensor
) -> Launch:
    rows, columns, groups, splits = extents
    shape = {"TILE_ROWS": tile.rows, "TILE_COLUMNS": tile.columns, "TILE_DEPTH": tile.depth, "THREADS": tile.threads}
    module = launcher.module("convolution.cu", **shape, **tile.defines)
    grid = (tiles.tile_count(tile, rows, columns), groups, splits)
    across = Divisor.of(ceil_div(columns, tile.columns))
    return launcher.launch(
        module, kernel, grid, *arguments, across, threads=tile.threads, shared_bytes=tile.shared_bytes
    )


@launches.register
def _forward(op: ops.Conv, launcher: Launcher) -> list[Launch]:
    g = _geometry(launcher, op.x, op.weight, op.y, op.shape)
    filters = Channels(g.group_filters, g.filters)
    columns = filters.widest(g.groups)
    arguments = (op.x, op.weight, op.bias, op.y, _input_windows(g), filters, op.slopes)
    tile = _tile(launcher, g, g.pixels, columns)
    return [_product(launcher, "conv_forward", tile, (g.pixels, columns, g.groups, 1), *arguments)]


@launches.register
def _backward_input(op: ops.ConvBackwardInput, launcher: Launcher) -> list[Launch]:
    g = _geometry(launcher, op.dx, op.weight, op.dy, op.shape)
    channels = Channels(g.group_channels, g.channels)
    columns = channels.widest(g.groups)
    row_step, column_step = g.kernel_columns * g.group_channels, g.group_channels
    phases = []
    for down, across in product(
        PhaseAxis.all(g.height, g.kernel_rows, g.stride, g.pad),
        PhaseAxis.all(g.width, g.kernel_columns, g.stride, g.pad),
    ):
        # A phase that no tap reaches still runs, at depth zero, to write its zeros or its addend.
        pixels = g.images * down.inputs * across.inputs
        grid = Divisor.of(down.inputs), Divisor.of(across.inputs), pixels
        entries = (
            Divisor.of(max(across.taps, 1)),
            Divisor.of(g.group_filters),
            down.taps * across.taps * g.group_filters,
        )
        windows = Windows(g.rows, g.columns, g.filters, *grid, 1, down.origin, across.origin, -1, *entries)
        first_tap = down.first_tap * row_step + across.first_tap * column_step
        taps = (first_tap, g.stride * row_step, g.stride * column_step, g.patch_size)
        phase = (g.height, g.width, g.stride, down.first, across.first)
        arguments = (op.dy, op.weight, op.addend, op.dx, windows, taps, phase, channels)
        tile = _tile(launcher, g, pixels, columns)
        phases.append(_product(launcher, "conv_backward_input", tile, (pixels, columns, g.groups, 1), *arguments))
    return phases


@launches.register
def _backward_weights(op: ops.ConvBackwardWeights, launcher: Launcher) -> list[Launch]:
    g = _geometry(launcher, op.x, op.dweight, op.dy, op.shape)
    tile = _tile(launcher, g, g.group_filters, g.patch_size, tiles.most_splits(g.pixels))
    split_pixels = tiles.split_depth(tile, g.groups * tiles.tile_count(tile, g.group_filters, g.patch_size), g.pixels)
    splits = ceil_div(g.pixels, split_pixels)
    size = launcher.storage.size(op.dweight)
    partial = None if splits == 1 else launcher.scratch(splits * size)
    filters = Channels(g.group_filters, g.filters)
    arguments = (op.x, op.dy, op.dweight, partial, *adder(op), _input_windows(g), filters, split_pixels)
    extents = (g.group_filters, g.patch_size, g.groups, splits)
    summing = _product(launcher, "conv_backward_weights", tile, extents, *arguments)
    if splits == 1:
        return [summing]
    finish = (partial, op.dweight, size, splits, *adder(op))
    return [summing, launcher.launch("reductions.cu", "add_partial_sums", item_grid(size), *finish)]
