"""Convolution with stride 1 as one product for each of a Winograd tile's values, which are called planes here.

With many tiles, each thread takes rows of them, and transforms a cache-sized chunk at a time. With few, the weights'
planes are the larger operand: the images are transformed whole, and each thread takes a block of the weights.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.epilogues import Epilogue
from kilonet.backends.cpu.packing import pack
from kilonet.backends.cpu.products import BLOCK_ROWS, WHOLE_PANELS, panels_shape, product
from kilonet.backends.cpu.simd import CACHE_LINE_BYTES
from kilonet.backends.cpu.sums import add_partial_sums, adder
from kilonet.backends.cpu.threads import Chunk, cut, steps
from kilonet.backends.cpu.winograd_transforms import POINTS, Scheme, Step, Tiling, transform
from kilonet.graph.ops import AccumulatingOp
from kilonet.graph.tensor import HostArray, ceil_div

# Whole vectors on any processor.
_CHANNEL_MULTIPLE = 16
_CHUNK_TILES = 48
_GRADIENT_CHUNK_TILES = 96
_BLOCK_FILTERS = 64
_MOST_PARTIAL_SUMS = 8
# What transforming one value of an image, and one of the weights, costs in multiply-adds of a product.
_IMAGE_COST = 16
_WEIGHT_COST = 16


def choose_scheme(g: ConvGeometry, real: type) -> Scheme | None:
    """The cheapest, unless the direct product is. float64 is for checking, so it stays direct."""
    has_whole_vectors = g.channels % _CHANNEL_MULTIPLE == 0 and g.filters % _CHANNEL_MULTIPLE == 0
    is_plain = g.stride == g.groups == 1 and g.pad < g.kernel_rows == g.kernel_columns
    if real is not np.float32 or not (has_whole_vectors and is_plain) or g.kernel_rows not in (3, 5):
        return None

    def cost(scheme: Scheme | None) -> float:
        if scheme is None:
            return g.kernel_rows**2 * (g.pixels + _WEIGHT_COST)
        tiles = g.images * ceil_div(g.rows, scheme.outputs) * ceil_div(g.columns, scheme.outputs)
        return scheme.side**2 * (tiles * (1 + _IMAGE_COST / g.channels + _IMAGE_COST / g.filters) + _WEIGHT_COST)

    return min([None, *(Scheme(side, g.kernel_rows) for side in POINTS if side > g.kernel_rows)], key=cost)


@dataclass(frozen=True)
class Tiles:
    """Those that cover an output. They are counted in lines, each of which runs across one image."""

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
        places = (divmod(line, self.down) for line in (lines.start, lines.stop))
        return slice(*((image * self.height + down * self.scheme.outputs) * self.width for image, down in places))

    def part_of(self, images: HostArray, lines: slice, pad: int = 0, overhang: int = 0) -> HostArray:
        """About what those lines cover of an array that may be padded, and whose tiles may overlap."""
        height, places = images.shape[1], (divmod(line, self.down) for line in (lines.start, lines.stop))
        first, end = (image * height + max(down * self.scheme.outputs - pad, 0) for image, down in places)
        return images.reshape(len(images) * height, -1)[first : end + overhang if end > first else end]

    def lines_of(self, tiles: int) -> int:
        """About that many tiles, in whole blocks of a product if they can be."""
        most = max(tiles // self.across, 1)

        def waste(lines: int) -> float:
            return -lines * self.across % BLOCK_ROWS / lines

        return min(range(most, most // 2, -1), key=waste)

    def planes(self, name: object, rows: int, columns: int) -> HostArray:
        spaced = columns + CACHE_LINE_BYTES // 4
        return self.binder.scratch.spaced(name, self.scheme.side**2, rows, spaced)[..., :columns]

    def panels(self, name: object, depth: int, columns: int) -> HostArray:
        """Planes for the right side of a product."""
        shape = panels_shape(depth, columns, np.dtype(self.binder.real))
        return self.binder.scratch.spaced(name, self.scheme.side**2, *shape)

    def to_planes(self, step: Step, images: HostArray, pad: int, lines: slice, planes: HostArray) -> Call:
        """Or to panels."""
        tiling = self._tiling(lines, pad)
        if planes.ndim == 3:
            return self.transform(step, images, self.by_tile(planes), self.count(lines), read=tiling)
        target = self.by_tile(planes[:, 0])
        return self.transform(step, images, target, self.count(lines), read=tiling, panel_stride=planes.strides[1])

    def to_images(self, piece: int, planes: HostArray, images: HostArray, lines: slice) -> Call:
        thread, tiling = self.binder.threads.thread_of(piece), self._tiling(lines)
        return self.transform(Step.OUTPUT, self.by_tile(planes), images, planes.shape[1], thread, written=tiling)

    def all_to_planes(self, step: Step, images: HostArray, pad: int, planes: HostArray) -> Call:
        pieces = cut(self.lines.stop, self.lines_of(_CHUNK_TILES))
        calls = [[self.to_planes(step, images, pad, lines, planes[..., self.span(lines), :])] for lines in pieces]
        return self.binder.threads.share(calls)

    def by_tile(self, planes: HostArray) -> HostArray:
        """A view in which each row of the planes is an image of one tile."""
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
    """`kernels` is a view of the weights as channels of x, rows, columns, channels of y."""
    binder, depth, columns = tiles.binder, x.shape[3], y.shape[3]
    share, thread_of = binder.threads.share, binder.threads.thread_of
    blocks = list(steps(slice(0, columns), WHOLE_PANELS))
    pieces: list[list[Call]] = []
    if tiles.count(tiles.lines) <= columns:
        inputs = tiles.planes("left", tiles.count(tiles.lines), depth)
        for piece, block in enumerate(blocks):
            width = block.stop - block.start
            panels = tiles.panels(("right", thread_of(piece)), depth, width)
            outputs = tiles.planes(("out", thread_of(piece)), inputs.shape[1], width)
            pieces.append(_weights_to_panels(tiles, piece, kernels[..., block], panels))
            pieces[-1] += product(inputs, panels, outputs), tiles.to_images(piece, outputs, y[..., block], tiles.lines)
        return [tiles.all_to_planes(Step.INPUT, x, pad, inputs), share(pieces), *epilogue.afterwards()]

    panels = tiles.panels("right", depth, columns)
    packing = [
        _weights_to_panels(tiles, piece, kernels[..., block], panels[:, block.start // panels.shape[3] :])
        for piece, block in enumerate(blocks)
    ]
    chunk_lines = tiles.lines_of(_CHUNK_TILES)

    def calls_for(chunk: Chunk) -> list[Call]:
        piece, lines, upcoming = chunk
        inputs = tiles.planes(("left", thread_of(piece)), tiles.count(lines), depth)
        outputs = tiles.planes(("out", thread_of(piece)), tiles.count(lines), columns)
        pixels = tiles.pixels(lines)
        ahead = (
            tiles.part_of(y, lines),
            *epilogue.reads(pixels),
            tiles.part_of(x, upcoming, pad, tiles.scheme.kernel - 1),
        )
        return [
            tiles.to_planes(Step.INPUT, x, pad, lines, inputs),
            product(inputs, panels, outputs, ahead=ahead),
            tiles.to_images(piece, outputs, y, lines),
            *epilogue.on(piece, pixels),
        ]

    pieces = binder.threads.in_chunks(cut(tiles.lines.stop, chunk_lines, multiple=chunk_lines), chunk_lines, calls_for)
    return [share(packing), share(pieces), *epilogue.finish()]


def _weights_to_panels(tiles: Tiles, piece: int, kernels: HostArray, panels: HostArray) -> list[Call]:
    depth, side, _, columns = kernels.shape
    calls = []
    if kernels.strides[3] != kernels.itemsize:
        copy = tiles.binder.scratch.take(("copy", tiles.binder.threads.thread_of(piece)), side, side, depth, columns)
        calls.append(pack(kernels.transpose(1, 2, 0, 3).reshape(-1, columns), copy.reshape(1, -1, columns)))
        kernels = copy.transpose(2, 0, 1, 3)
    target = tiles.by_tile(panels[:, 0])
    return [*calls, tiles.transform(Step.WEIGHTS, kernels, target, depth, panel_stride=panels.strides[1])]


def backward_weights(
    binder: Binder, scheme: Scheme, x: HostArray, dweight: HostArray, dy: HostArray, pad: int, op: AccumulatingOp
) -> list[Call]:
    tiles, (filters, *kernel_shape, channels) = Tiles(binder, scheme, *dy.shape[:3]), dweight.shape
    share, thread_of, sums = binder.threads.share, binder.threads.thread_of, dweight.reshape(filters, -1)
    pieces: list[list[Call]] = []
    if tiles.count(tiles.lines) * (filters + channels) <= _MOST_PARTIAL_SUMS * filters * channels:
        inputs = tiles.panels("right", tiles.count(tiles.lines), channels)
        gradients = tiles.planes("left", tiles.count(tiles.lines), filters)
        for piece, block in enumerate(cut(filters, _BLOCK_FILTERS, multiple=BLOCK_ROWS)):
            count = block.stop - block.start
            planes = tiles.planes(("out", thread_of(piece)), count, channels)
            own = binder.scratch.take(("copy", thread_of(piece)), count, *kernel_shape, channels)
            multiply = product(gradients[..., block].mT, inputs, planes)
            back = tiles.transform(Step.WEIGHT_GRADIENT, tiles.by_tile(planes), own, count)
            pieces.append([multiply, back, partial(adder(binder, op, sums[block]), own.reshape(count, -1))])
        return [
            tiles.all_to_planes(Step.INPUT, x, pad, inputs),
            tiles.all_to_planes(Step.OUTPUT_GRADIENT, dy, 0, gradients),
            share(pieces),
        ]

    chunk_lines = tiles.lines_of(_GRADIENT_CHUNK_TILES)
    ranges = cut(tiles.lines.stop, 2 * chunk_lines, _MOST_PARTIAL_SUMS)
    partial_sums = binder.scratch.take("out", len(ranges), *dweight.shape)

    def calls_for(chunk: Chunk) -> list[Call]:
        piece, lines, upcoming = chunk
        planes = tiles.planes(("out", thread_of(piece)), filters, channels)
        inputs = tiles.panels(("right", thread_of(piece)), tiles.count(lines), channels)
        gradients = tiles.planes(("left", thread_of(piece)), tiles.count(lines), filters)
        ahead = tiles.part_of(x, upcoming, pad, scheme.kernel - 1), tiles.part_of(dy, upcoming)
        calls = [
            tiles.to_planes(Step.INPUT, x, pad, lines, inputs),
            tiles.to_planes(Step.OUTPUT_GRADIENT, dy, 0, lines, gradients),
            product(gradients.mT, inputs, planes, lines.start > ranges[piece].start, ahead),
        ]
        if lines.stop == ranges[piece].stop:
            calls.append(tiles.transform(Step.WEIGHT_GRADIENT, tiles.by_tile(planes), partial_sums[piece], filters))
        return calls

    pieces = binder.threads.in_chunks(ranges, chunk_lines, calls_for)
    return [share(pieces), add_partial_sums(binder, op, partial_sums.reshape(-1, *sums.shape), sums)]
