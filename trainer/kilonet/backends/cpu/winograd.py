"""Winograd convolution with stride 1, as one GEMM for each position in a transformed tile.

The matrix of one position, over all tiles and channels, is called a plane. With many tiles, each task takes rows of
them, and transforms one cache-sized chunk at a time. With few, the weights' planes are the larger operand: the images
are transformed whole, and each task takes a block of the weights.

The planes are float32 even if the images are bf16. Rounding them would cost several times a direct GEMM's error.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu.accumulation import accumulator, add_partial_sums
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.epilogues import Epilogue
from kilonet.backends.cpu.gemm import PANEL_MULTIPLE, TILE_ROWS, gemm, panels_shape
from kilonet.backends.cpu.packing import pack
from kilonet.backends.cpu.simd import CACHE_LINE_BYTES
from kilonet.backends.cpu.threads import Chunk, partition, split
from kilonet.backends.cpu.winograd_transforms import POINTS, Scheme, Step, Tiling, transform
from kilonet.graph.ops import AccumulatingOp
from kilonet.graph.tensor import HostArray, ceil_div

# A multiple of this many channels is whole vectors on any processor.
_CHANNEL_MULTIPLE = 16
_CHUNK_TILES = 48
_GRADIENT_CHUNK_TILES = 96
_BLOCK_FILTERS = 64
_MAX_PARTIAL_SUMS = 8
# What transforming one value of an image, and one of the weights, costs in multiply-adds of a GEMM.
_IMAGE_COST = 16
_WEIGHT_COST = 16


def choose_scheme(g: ConvGeometry, float_type: type, direct_in_pairs: bool = False) -> Scheme | None:
    """The cheapest Winograd scheme, or None for the direct method. float64 is the reference, so it stays direct."""
    has_whole_vectors = g.channels % _CHANNEL_MULTIPLE == 0 and g.filters % _CHANNEL_MULTIPLE == 0
    is_dense = g.row_stride == g.column_stride == g.row_dilation == g.column_dilation == g.groups == 1
    is_plain = is_dense and g.row_pad == g.column_pad < g.kernel_rows == g.kernel_columns
    if float_type is not np.float32 or not (has_whole_vectors and is_plain) or g.kernel_rows not in (3, 5):
        return None

    def cost(scheme: Scheme | None) -> float:
        if scheme is None:
            return g.kernel_rows**2 * (g.pixels + _WEIGHT_COST) / (2 if direct_in_pairs else 1)
        tiles = g.images * ceil_div(g.rows, scheme.outputs) * ceil_div(g.columns, scheme.outputs)
        return scheme.side**2 * (tiles * (1 + _IMAGE_COST / g.channels + _IMAGE_COST / g.filters) + _WEIGHT_COST)

    return min([None, *(Scheme(side, g.kernel_rows) for side in POINTS if side > g.kernel_rows)], key=cost)


@dataclass(frozen=True)
class Tiles:
    """The Winograd tiles that cover an output. A line is one row of tiles, and lines are counted through all images."""

    binder: Binder
    scheme: Scheme
    images: int
    height: int
    width: int

    @property
    def down(self) -> int:
        return ceil_div(self.height, self.scheme.outputs)

    @property
    def across(self) -> int:
        return ceil_div(self.width, self.scheme.outputs)

    @property
    def lines(self) -> slice:
        return slice(0, self.images * self.down)

    def span(self, lines: slice) -> slice:
        return slice(lines.start * self.across, lines.stop * self.across)

    def count(self, lines: slice) -> int:
        return len(range(lines.start, lines.stop)) * self.across

    def pixels(self, lines: slice) -> slice:
        positions = (divmod(line, self.down) for line in (lines.start, lines.stop))
        return slice(*((image * self.height + down * self.scheme.outputs) * self.width for image, down in positions))

    def part_of(self, images: HostArray, lines: slice, pad: int = 0, overhang: int = 0) -> HostArray:
        """Roughly the rows of `images` that those lines cover, for prefetching. `overhang` is the overlap of tiles."""
        height, positions = images.shape[1], (divmod(line, self.down) for line in (lines.start, lines.stop))
        first, end = (image * height + max(down * self.scheme.outputs - pad, 0) for image, down in positions)
        return images.reshape(len(images) * height, -1)[first : end + overhang if end > first else end]

    def lines_of(self, tiles: int) -> int:
        """The number of lines that hold about that many tiles, chosen to fill the GEMM's register tiles."""
        most = max(tiles // self.across, 1)

        def waste(lines: int) -> float:
            return -lines * self.across % TILE_ROWS / lines

        return min(range(most, most // 2, -1), key=waste)

    def planes(self, name: object, rows: int, columns: int) -> HostArray:
        spaced = columns + CACHE_LINE_BYTES // 4
        return self.binder.scratch.padded_planes(name, self.scheme.side**2, rows, spaced)[..., :columns]

    def panels(self, name: object, k: int, columns: int) -> HostArray:
        """Scratch memory for planes that are packed as a GEMM's right operand."""
        shape = panels_shape(k, columns, np.dtype(self.binder.float_type))
        return self.binder.scratch.padded_planes(name, self.scheme.side**2, *shape)

    def to_planes(self, step: Step, images: HostArray, pad: int, lines: slice, planes: HostArray) -> Call:
        """Returns a call that transforms those lines of the images into `planes`, which may be packed as panels."""
        tiling = self._tiling(lines, pad)
        if planes.ndim == 3:
            return self.transform(step, images, self.by_tile(planes), self.count(lines), read=tiling)
        target = self.by_tile(planes[:, 0])
        return self.transform(step, images, target, self.count(lines), read=tiling, panel_stride=planes.strides[1])

    def to_images(self, task: int, planes: HostArray, images: HostArray, lines: slice) -> Call:
        thread, tiling = self.binder.threads.thread_of(task), self._tiling(lines)
        return self.transform(Step.OUTPUT, self.by_tile(planes), images, planes.shape[1], thread, written=tiling)

    def all_to_planes(self, step: Step, images: HostArray, pad: int, planes: HostArray) -> Call:
        tasks = partition(self.lines.stop, self.lines_of(_CHUNK_TILES))
        calls = [[self.to_planes(step, images, pad, lines, planes[..., self.span(lines), :])] for lines in tasks]
        return self.binder.threads.parallel(calls)

    def by_tile(self, planes: HostArray) -> HostArray:
        """Views the planes as N,H,W,C, with one tile for each image."""
        return planes.reshape(self.scheme.side, self.scheme.side, *planes.shape[1:]).transpose(2, 0, 1, 3)

    def transform(
        self, step: Step, source: HostArray, target: HostArray, tiles: int, thread: int = 0, **placing: Any
    ) -> Call:
        scratch, channels = self.binder.scratch, source.shape[3]
        outside = scratch.take("always zero", channels), scratch.take(("spare", thread), channels)
        return transform(self.scheme, step, source, target, tiles, outside, **placing)

    def _tiling(self, lines: slice, pad: int = 0) -> Tiling:
        return Tiling(self.down, self.across, self.scheme.outputs, pad, lines.start * self.across)


def forward(
    binder: Binder, scheme: Scheme, x: HostArray, weight: HostArray, y: HostArray, pad: int, epilogue: Epilogue
) -> list[Call]:
    return _correlate(Tiles(binder, scheme, *y.shape[:3]), x, weight.transpose(3, 1, 2, 0), y, pad, epilogue)


def backward_input(
    binder: Binder, scheme: Scheme, dx: HostArray, weight: HostArray, dy: HostArray, pad: int, epilogue: Epilogue
) -> list[Call]:
    tiles = Tiles(binder, scheme, *dx.shape[:3])
    return _correlate(tiles, dy, weight[:, ::-1, ::-1], dx, scheme.kernel - 1 - pad, epilogue)


def _correlate(
    tiles: Tiles, x: HostArray, kernels: HostArray, y: HostArray, pad: int, epilogue: Epilogue
) -> list[Call]:
    """Returns the calls that correlate x with `kernels`, a view of the weights as (C of x, R, S, C of y)."""
    binder, k, columns = tiles.binder, x.shape[3], y.shape[3]
    parallel, thread_of = binder.threads.parallel, binder.threads.thread_of
    blocks = list(split(slice(0, columns), PANEL_MULTIPLE))
    tasks: list[list[Call]] = []
    if tiles.count(tiles.lines) <= columns:
        inputs = tiles.planes("left", tiles.count(tiles.lines), k)
        for task, block in enumerate(blocks):
            width = block.stop - block.start
            panels = tiles.panels(("right", thread_of(task)), k, width)
            outputs = tiles.planes(("out", thread_of(task)), inputs.shape[1], width)
            tasks.append(_weights_to_panels(tiles, task, kernels[..., block], panels))
            tasks[-1] += gemm(inputs, panels, outputs), tiles.to_images(task, outputs, y[..., block], tiles.lines)
        finishing = epilogue.as_separate_pass(epilogue.output)
        return [tiles.all_to_planes(Step.INPUT, x, pad, inputs), parallel(tasks), *finishing]

    panels = tiles.panels("right", k, columns)
    packing = [
        _weights_to_panels(tiles, task, kernels[..., block], panels[:, block.start // panels.shape[3] :])
        for task, block in enumerate(blocks)
    ]
    chunk_lines = tiles.lines_of(_CHUNK_TILES)

    def calls_for(chunk: Chunk) -> list[Call]:
        task, lines, next_rows = chunk
        inputs = tiles.planes(("left", thread_of(task)), tiles.count(lines), k)
        outputs = tiles.planes(("out", thread_of(task)), tiles.count(lines), columns)
        pixels = tiles.pixels(lines)
        out = epilogue.output[pixels]
        prefetch = (
            tiles.part_of(y, lines),
            *epilogue.touches(pixels, out),
            tiles.part_of(x, next_rows, pad, tiles.scheme.kernel - 1),
        )
        return [
            tiles.to_planes(Step.INPUT, x, pad, lines, inputs),
            gemm(inputs, panels, outputs, prefetch=prefetch),
            tiles.to_images(task, outputs, y, lines),
            *epilogue.on_rows(task, pixels, out),
        ]

    tasks = binder.threads.in_chunks(
        partition(tiles.lines.stop, chunk_lines, multiple=chunk_lines), chunk_lines, calls_for
    )
    return [parallel(packing), parallel(tasks), *epilogue.finish()]


def _weights_to_panels(tiles: Tiles, task: int, kernels: HostArray, panels: HostArray) -> list[Call]:
    (k, side, _, columns), staging = kernels.shape, tiles.binder.staging(task)
    kernels, calls = staging.read(kernels), []
    if kernels.strides[3] != kernels.itemsize:
        copy = tiles.binder.scratch.take(("copy", tiles.binder.threads.thread_of(task)), side, side, k, columns)
        calls.append(pack(kernels.transpose(1, 2, 0, 3).reshape(-1, columns), copy.reshape(1, -1, columns)))
        kernels = copy.transpose(2, 0, 1, 3)
    target = tiles.by_tile(panels[:, 0])
    return staging.around(*calls, tiles.transform(Step.WEIGHTS, kernels, target, k, panel_stride=panels.strides[1]))


def backward_weights(
    binder: Binder, scheme: Scheme, x: HostArray, dweight: HostArray, dy: HostArray, pad: int, op: AccumulatingOp
) -> list[Call]:
    tiles, (filters, *kernel_shape, channels) = Tiles(binder, scheme, *dy.shape[:3]), dweight.shape
    parallel, thread_of, dweight_matrix = (
        binder.threads.parallel,
        binder.threads.thread_of,
        dweight.reshape(filters, -1),
    )
    tasks: list[list[Call]] = []
    if tiles.count(tiles.lines) * (filters + channels) <= _MAX_PARTIAL_SUMS * filters * channels:
        inputs = tiles.panels("right", tiles.count(tiles.lines), channels)
        gradients = tiles.planes("left", tiles.count(tiles.lines), filters)
        for task, block in enumerate(partition(filters, _BLOCK_FILTERS, multiple=TILE_ROWS)):
            count = block.stop - block.start
            planes = tiles.planes(("out", thread_of(task)), count, channels)
            block_gradient = binder.scratch.take(("copy", thread_of(task)), count, *kernel_shape, channels)
            multiply = gemm(gradients[..., block].mT, inputs, planes)
            back = tiles.transform(Step.WEIGHT_GRADIENT, tiles.by_tile(planes), block_gradient, count)
            tasks.append(
                [
                    multiply,
                    back,
                    partial(accumulator(binder, op, dweight_matrix[block]), block_gradient.reshape(count, -1)),
                ]
            )
        return [
            tiles.all_to_planes(Step.INPUT, x, pad, inputs),
            tiles.all_to_planes(Step.OUTPUT_GRADIENT, dy, 0, gradients),
            parallel(tasks),
        ]

    chunk_lines = tiles.lines_of(_GRADIENT_CHUNK_TILES)
    ranges = partition(tiles.lines.stop, 2 * chunk_lines, _MAX_PARTIAL_SUMS)
    partial_sums = binder.scratch.take("out", len(ranges), *dweight.shape)

    def calls_for(chunk: Chunk) -> list[Call]:
        task, lines, next_rows = chunk
        planes = tiles.planes(("out", thread_of(task)), filters, channels)
        inputs = tiles.panels(("right", thread_of(task)), tiles.count(lines), channels)
        gradients = tiles.planes(("left", thread_of(task)), tiles.count(lines), filters)
        prefetch = tiles.part_of(x, next_rows, pad, scheme.kernel - 1), tiles.part_of(dy, next_rows)
        calls = [
            tiles.to_planes(Step.INPUT, x, pad, lines, inputs),
            tiles.to_planes(Step.OUTPUT_GRADIENT, dy, 0, lines, gradients),
            gemm(gradients.mT, inputs, planes, lines.start > ranges[task].start, prefetch),
        ]
        if lines.stop == ranges[task].stop:
            calls.append(tiles.transform(Step.WEIGHT_GRADIENT, tiles.by_tile(planes), partial_sums[task], filters))
        return calls

    tasks = binder.threads.in_chunks(ranges, chunk_lines, calls_for)
    return [
        parallel(tasks),
        add_partial_sums(binder, op, partial_sums.reshape(-1, *dweight_matrix.shape), dweight_matrix),
    ]
