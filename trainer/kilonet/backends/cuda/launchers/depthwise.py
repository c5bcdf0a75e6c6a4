"""Launchers for the tiled depthwise kernels. See depthwise.cuh."""

from functools import lru_cache
from typing import NamedTuple

from kilonet.backends.convolution import ConvGeometry, gemm_flops
from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers import conv_parts
from kilonet.backends.cuda.launchers.base import BLOCK, FastDivmod, Launcher, grad_accumulator, gradient, scratch
from kilonet.backends.cuda.launchers.reductions import (
    REDUCTIONS,
    SLOT_BYTES,
    STAGE_ONE_BLOCKS,
    Partials,
    finish_moments,
    stage_two,
)
from kilonet.graph import ops
from kilonet.graph.tensor import Tensor, ceil_div

# As in depthwise.cuh.
_TILE_CHANNELS = 32
_PATCH_ROWS, _PATCH_COLUMNS = 2, 7
_MAX_PATCHES = BLOCK // (_TILE_CHANNELS // 2)
# So that four blocks fit on an SM of an H100, and one on any GPU.
_MAX_WINDOW_BYTES = 48 << 10
# What a block costs whatever its size, in pixels that it could copy instead.
_BLOCK_OVERHEAD = 400

Extents = tuple[int, int, int]  # images, rows and columns


def fits(g: ConvGeometry) -> bool:
    """Returns whether these kernels handle the convolution. Other depthwise ones run as bundles of groups."""
    is_depthwise = g.groups > 1 and g.group_channels == g.group_filters == 1
    is_square = g.kernel_rows == g.kernel_columns in (3, 5, 7) and g.row_stride == g.column_stride <= 2
    return is_depthwise and is_square and g.row_dilation == g.column_dilation == 1


class _Box(NamedTuple):
    size: int
    images: int
    rows: FastDivmod
    columns: FastDivmod

    @staticmethod
    def of(images: int, rows: int, columns: int) -> "_Box":
        return _Box(images * rows * columns, images, FastDivmod.of(rows), FastDivmod.of(columns))


class _Tiling(NamedTuple):
    input: _Box
    output: _Box
    tiles: _Box
    tile: _Box
    window: _Box
    patches: _Box
    pad_y: int
    pad_x: int
    channels: int
    stored_channels: int
    channel_blocks: FastDivmod

    @staticmethod
    def of(g: ConvGeometry, x: Tensor, y: Tensor, stride: int, pads: tuple[int, int], max_pixels: int) -> "_Tiling":
        """For a convolution from x to y, with windows of at most `max_pixels`."""
        count, height, width, _ = y.shape
        images, rows, columns = tile = _choose_tile((count, height, width), g.kernel_rows, stride, max_pixels)
        boxes = (
            x.shape[:3],
            y.shape[:3],
            tuple(map(ceil_div, y.shape, tile)),
            tile,
            _window(tile, g.kernel_rows, stride),
            (images, rows // _PATCH_ROWS, columns // _PATCH_COLUMNS),
        )
        channel_blocks = FastDivmod.of(ceil_div(g.channels, _TILE_CHANNELS))
        return _Tiling._make((*(_Box.of(*box) for box in boxes), *pads, g.groups, g.channels, channel_blocks))

    def input_bytes(self, launcher: Launcher, x: Tensor, stride: int) -> dict[Tensor, int]:
        """The bytes of x under the windows, which with a stride may leave out its last row and column."""
        rows = (self.tiles.rows.value - 1) * self.tile.rows.value * stride + self.window.rows.value - self.pad_y
        columns = (self.tiles.columns.value - 1) * self.tile.columns.value * stride + self.window.columns.value
        _, height, width, _ = x.shape
        pixels = min(rows, height) * min(columns - self.pad_x, width)
        return {x: launcher.storage.nbytes(x) * pixels // (height * width)}


def _window(tile: Extents, size: int, stride: int) -> Extents:
    images, rows, columns = tile
    return images, (rows - 1) * stride + size, (columns - 1) * stride + size


@lru_cache(maxsize=256)
def _choose_tile(output: Extents, size: int, stride: int, max_pixels: int) -> Extents:
    """Returns the tile with which the fewest pixels are copied. It depends only on the shape, as sums follow it."""

    def cost(tile: Extents) -> int:
        return _Box.of(*map(ceil_div, output, tile)).size * (_BLOCK_OVERHEAD + pixels(tile))

    def pixels(tile: Extents) -> int:
        return _Box.of(*_window(tile, size, stride)).size

    tiles = (
        (images, down * _PATCH_ROWS, across * _PATCH_COLUMNS)
        for across in range(1, _MAX_PATCHES + 1)
        for down in range(1, _MAX_PATCHES // across + 1)
        for images in range(1, _MAX_PATCHES // (across * down) + 1)
    )
    return min((tile for tile in tiles if pixels(tile) <= max_pixels), key=cost)


def _pixel_bytes(launcher: Launcher) -> int:
    return _TILE_CHANNELS * launcher.storage.operand.itemsize


def _forward_tiling(launcher: Launcher, g: ConvGeometry, x: Tensor, y: Tensor, max_bytes: int) -> _Tiling:
    return _Tiling.of(g, x, y, g.row_stride, (g.row_pad, g.column_pad), max_bytes // _pixel_bytes(launcher))


def _tile_bytes(launcher: Launcher, g: ConvGeometry, tiling: _Tiling) -> int:
    """The shared memory of a DepthwiseTile: the weights with the window or the result, or else its `totals`."""
    window_bytes, result_bytes = tiling.window.size * _pixel_bytes(launcher), 4 * _TILE_CHANNELS * tiling.tile.size
    return max(4 * _TILE_CHANNELS * g.patch_size + max(window_bytes, result_bytes), 2 * SLOT_BYTES + 8 * BLOCK)


def _launch(
    launcher: Launcher,
    kernel: str,
    op: ops.Op,
    g: ConvGeometry,
    defines: dict[str, int | str],
    *arguments: Argument,
    parts: int,
    shared_bytes: int,
    moved: dict[Tensor, int] | None = None,
) -> Launch:
    shape = {"SIZE": g.kernel_rows, "STRIDE": g.row_stride}
    module, grid = launcher.module(f"{kernel}.cu", **shape, **defines), (parts * ceil_div(g.channels, _TILE_CHANNELS),)
    return launcher.launch(
        module, kernel, grid, *arguments, shared_bytes=shared_bytes, moved=moved, flops=gemm_flops(op)
    )


def forward(op: ops.Conv, g: ConvGeometry, launcher: Launcher) -> list[Launch]:
    tiling = _forward_tiling(launcher, g, op.x, op.y, _MAX_WINDOW_BYTES)
    parts, (defines, output) = tiling.tiles.size, conv_parts.conv_output(launcher, op)
    partials = Partials.of(0, parts, g.channels, 0)
    if op.statistics:  # each tile's number of pixels follows the two sums
        partials = partials._replace(values=scratch(parts * (2 * g.channels + 1)))
    arguments = op.x, launcher.normalization(op.prologue), op.weight, output, partials, tiling
    first = _launch(
        *(launcher, "depthwise_forward", op, g, defines, *arguments),
        parts=parts,
        shared_bytes=_tile_bytes(launcher, g, tiling),
        moved=tiling.input_bytes(launcher, op.x, g.row_stride),
    )
    return [first, finish_moments(launcher, op.statistics, partials)] if op.statistics else [first]


def backward_input(op: ops.ConvBackwardInput, g: ConvGeometry, launcher: Launcher) -> list[Launch]:
    assert op.addend_stride == 1 and not op.shortcut_sums
    pads = g.kernel_rows - 1 - g.row_pad, g.kernel_columns - 1 - g.column_pad
    tiling = _Tiling.of(g, op.dy, op.dx, 1, pads, _MAX_WINDOW_BYTES // _pixel_bytes(launcher))
    partials = Partials.of(conv_parts.backward_sum_count(op), tiling.tiles.size, g.channels, 0)
    defines, output = conv_parts.input_gradient(launcher, op)
    first = _launch(
        *(launcher, "depthwise_backward_input", op, g, defines, op.dy, op.weight, output, partials, tiling),
        parts=partials.parts,
        shared_bytes=_tile_bytes(launcher, g, tiling),
    )
    return [first, *conv_parts.finish_all_backward_sums(launcher, op, partials)]


def backward_weights(op: ops.ConvBackwardWeights, g: ConvGeometry, launcher: Launcher) -> list[Launch]:
    tiling = _forward_tiling(launcher, g, op.x, op.dy, _MAX_WINDOW_BYTES * 3 // 4)  # dy's tile needs room too
    tile, sums = tiling.tile, g.patch_size + bool(op.dbias)
    part_tiles = ceil_div(tiling.tiles.size * tiling.channel_blocks.value, STAGE_ONE_BLOCKS)
    partials = Partials.of(sums, ceil_div(tiling.tiles.size, part_tiles), g.channels, 0)
    runs = _Box.of(tile.images, tile.rows.value, tile.columns.value // _PATCH_COLUMNS)
    crews_bytes = _MAX_PATCHES // g.kernel_rows * sums * _TILE_CHANNELS * 4
    arguments = op.x, launcher.normalization(op.prologue), op.dy, partials, tiling, runs, part_tiles
    first = _launch(
        *(launcher, "depthwise_backward_weights", op, g, conv_parts.weight_gradient_defines(op), *arguments),
        parts=partials.parts,
        shared_bytes=max((tile.size + tiling.window.size) * _pixel_bytes(launcher), crews_bytes),
        moved=tiling.input_bytes(launcher, op.x, g.row_stride),
    )
    totals = gradient(op.dweight), gradient(op.dbias), g.groups, g.patch_size, grad_accumulator(op)
    return [first, stage_two(launcher, REDUCTIONS, "add_tap_totals", partials, *totals, sums=1, copies=sums)]
