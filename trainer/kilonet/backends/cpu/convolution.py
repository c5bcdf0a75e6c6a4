"""Convolution as products with the patch matrix P: y = P W^T, dP = dy W and dW += dy^T P.

With many pixels, each thread takes a range of them and builds P a cache-sized chunk at a time. With few, the weights
are the larger operand: P is built whole, and the threads share the product's output.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu.binding import Binder, bind, compiled
from kilonet.backends.cpu.blas import product
from kilonet.backends.cpu.patches import gather, scatter_add
from kilonet.backends.cpu.sums import adder
from kilonet.backends.cpu.threads import cut, cut_rows
from kilonet.graph import ops
from kilonet.graph.operation import Summing
from kilonet.graph.tensor import HostArray, Tensor, ceil_div

_FEW_PIXELS = 2048
_CHUNK_ELEMENTS = 1 << 17
# BLAS repacks the shared operand for every product, which a shorter side does not pay for.
_MIN_SIDE = 256
_MAX_PARTIAL_SUMS = 8


class _Group:
    """One group of a convolution, with its slices of the operands. `x`, `weight` and `y` may be gradients."""

    def __init__(
        self, binder: Binder, geometry: ConvGeometry, index: int, x: Tensor, weight: Tensor, y: Tensor
    ) -> None:
        self.binder, self.geometry = binder, geometry
        g = geometry
        filters = slice(index * g.group_filters, (index + 1) * g.group_filters)
        first_channel = index * g.group_channels
        self.x = binder.array(x).reshape(g.images, g.height, g.width, g.channels)
        self.weight = binder.array(weight).reshape(g.filters, g.patch_size)[filters]
        self.y = binder.matrix(y)[:, filters]
        self.shape = (
            g.rows,
            g.columns,
            g.kernel_rows,
            g.kernel_columns,
            g.stride,
            g.pad,
            first_channel,
            g.group_channels,
        )
        self.x_as_patches = None
        if (g.kernel_rows, g.kernel_columns, g.stride, g.pad) == (1, 1, 1, 0):
            self.x_as_patches = self.x.reshape(-1, g.channels)[:, first_channel : first_channel + g.group_channels]

    def whole_patches(self) -> tuple[list[Call], HostArray]:
        if self.x_as_patches is not None:
            return [], self.x_as_patches
        patches = self.binder.scratch.take("patches", self.geometry.pixels, self.geometry.patch_size)
        pieces = [[partial(gather, self.x, patches[rows], rows.start, self.shape)] for rows in cut_rows(*patches.shape)]
        return [self.binder.threads.share(pieces)], patches

    def chunks(self, piece: int, pixels: slice) -> Iterator[tuple[slice, HostArray]]:
        """Consecutive ranges of a piece's pixels, each with room for its patches in that thread's scratch."""
        size = self.geometry.patch_size
        for chunk in cut(pixels.stop - pixels.start, max(_CHUNK_ELEMENTS // size, _MIN_SIDE), max_pieces=1 << 30):
            room = self.binder.scratch.take(self.binder.threads.thread_of(piece), chunk.stop - chunk.start, size)
            yield slice(pixels.start + chunk.start, pixels.start + chunk.stop), room

    def gathered_chunks(self, piece: int, pixels: slice) -> Iterator[tuple[list[Call], slice, HostArray]]:
        if self.x_as_patches is not None:
            yield [], pixels, self.x_as_patches[pixels]
            return
        for rows, patches in self.chunks(piece, pixels):
            yield [partial(gather, self.x, patches, rows.start, self.shape)], rows, patches


def _groups(binder: Binder, x: Tensor, weight: Tensor, y: Tensor, shape: ops.ConvShape) -> list[_Group]:
    geometry = ConvGeometry.of(x.shape, weight.shape, y.shape, shape)
    return [_Group(binder, geometry, index, x, weight, y) for index in range(shape.groups)]


def _blocks(rows: int, columns: int) -> list[tuple[slice, slice]]:
    """A product's output, cut across its longer side."""
    if rows >= columns:
        return [(i, slice(0, columns)) for i in cut(rows, _MIN_SIDE)]
    return [(slice(0, rows), j) for j in cut(columns, _MIN_SIDE)]


def _shared_product(
    binder: Binder, left: HostArray, right: HostArray, out: HostArray, accumulate: bool = False
) -> Call:
    return binder.threads.share(
        [[product(left[i], right[:, j], out[i, j], accumulate)] for i, j in _blocks(*out.shape)]
    )


def _product_into_sums(binder: Binder, op: Summing, left: HostArray, right: HostArray, sums: HostArray) -> Call:
    if op.overflow is None:
        return _shared_product(binder, left, right, sums, accumulate=True)
    # Each block becomes fixed point while it is still in the cache.
    pieces: list[list[Call]] = []
    for piece, (i, j) in enumerate(_blocks(*sums.shape)):
        block = binder.scratch.take(binder.threads.thread_of(piece), *sums[i, j].shape)
        pieces.append([product(left[i], right[:, j], block), partial(adder(binder, op, sums[i], j.start), block)])
    return binder.threads.share(pieces)


def _partial_sums_into_sums(binder: Binder, op: Summing, partial_sums: HostArray, sums: HostArray) -> Call:
    add = partial(adder(binder, op, sums), partial_sums[0])
    return binder.threads.share([[partial(_add_to_first, partial_sums), add]])


@bind.register
def _forward(op: ops.Conv, binder: Binder) -> list[Call]:
    calls: list[Call] = []
    for group in _groups(binder, op.x, op.weight, op.y, op.shape):
        if group.geometry.pixels <= _FEW_PIXELS:
            gathering, patches = group.whole_patches()
            calls += [*gathering, _shared_product(binder, patches, group.weight.T, group.y)]
            continue
        pieces: list[list[Call]] = []
        for piece, pixels in enumerate(cut(group.geometry.pixels, 2 * _MIN_SIDE)):
            pieces.append([])
            for gathering, rows, patches in group.gathered_chunks(piece, pixels):
                pieces[-1] += [*gathering, product(patches, group.weight.T, group.y[rows])]
        calls.append(binder.threads.share(pieces))
    if op.bias is not None or op.slopes != ops.LINEAR:
        bias = np.zeros(op.y.channels, binder.real) if op.bias is None else binder.array(op.bias)
        calls.append(binder.by_rows(_add_bias_and_activate, [binder.matrix(op.y)], bias, *binder.reals(op.slopes)))
    return calls


@bind.register
def _backward_input(op: ops.ConvBackwardInput, binder: Binder) -> list[Call]:
    groups = _groups(binder, op.dx, op.weight, op.dy, op.shape)
    calls: list[Call] = []
    if op.addend is not None:
        calls.append(binder.by_rows(np.copyto, [binder.matrix(op.dx), binder.matrix(op.addend)]))
    elif groups[0].x_as_patches is None:
        calls.append(binder.by_rows(np.ndarray.fill, [binder.matrix(op.dx)], 0))
    for group in groups:
        if group.x_as_patches is not None:
            calls.append(_shared_product(binder, group.y, group.weight, group.x_as_patches, op.addend is not None))
        else:
            calls += _scatter_input_gradient(binder, group)
    return calls


def _scatter_input_gradient(binder: Binder, group: _Group) -> list[Call]:
    # Patches overlap within an image, so each thread takes whole images.
    geometry = group.geometry
    per_image = geometry.rows * geometry.columns
    by_image = [
        slice(images.start * per_image, images.stop * per_image)
        for images in cut(geometry.images, ceil_div(2 * _MIN_SIDE, per_image))
    ]
    if geometry.pixels <= _FEW_PIXELS:
        patches = binder.scratch.take("patches", geometry.pixels, geometry.patch_size)
        scatters = [[partial(scatter_add, patches[rows], group.x, rows.start, group.shape)] for rows in by_image]
        return [_shared_product(binder, group.y, group.weight, patches), binder.threads.share(scatters)]
    pieces: list[list[Call]] = []
    for piece, pixels in enumerate(by_image):
        pieces.append([])
        for rows, patches in group.chunks(piece, pixels):
            scatter = partial(scatter_add, patches, group.x, rows.start, group.shape)
            pieces[-1] += [product(group.y[rows], group.weight, patches), scatter]
    return [binder.threads.share(pieces)]


@bind.register
def _backward_weights(op: ops.ConvBackwardWeights, binder: Binder) -> list[Call]:
    calls: list[Call] = []
    for group in _groups(binder, op.x, op.dweight, op.dy, op.shape):
        geometry = group.geometry
        if geometry.pixels <= _FEW_PIXELS:
            gathering, patches = group.whole_patches()
            calls += [*gathering, _product_into_sums(binder, op, group.y.T, patches, group.weight)]
            continue
        ranges = cut(geometry.pixels, max(4 * _MIN_SIDE, 4 * geometry.group_filters), _MAX_PARTIAL_SUMS)
        partial_sums = binder.scratch.take("partial sums", len(ranges), *group.weight.shape)
        pieces: list[list[Call]] = []
        for piece, pixels in enumerate(ranges):
            pieces.append([])
            for gathering, rows, patches in group.gathered_chunks(piece, pixels):
                pieces[-1] += [
                    *gathering,
                    product(group.y[rows].T, patches, partial_sums[piece], rows.start > pixels.start),
                ]
        calls += [binder.threads.share(pieces), _partial_sums_into_sums(binder, op, partial_sums, group.weight)]
    return calls


@bind.register
def _backward_bias(op: ops.BiasBackward, binder: Binder) -> list[Call]:
    dy = binder.matrix(op.dy)
    ranges = cut_rows(*dy.shape)
    partial_sums = binder.scratch.take("partial sums", len(ranges), 1, op.dy.channels)
    pieces = [[partial(np.sum, dy[rows], axis=0, out=partial_sums[piece, 0])] for piece, rows in enumerate(ranges)]
    return [binder.threads.share(pieces), _partial_sums_into_sums(binder, op, partial_sums, binder.matrix(op.dbias))]


@compiled
def _add_bias_and_activate(y: HostArray, bias: HostArray, above: float, below: float) -> None:
    for pixel in range(y.shape[0]):
        for c in range(y.shape[1]):
            value = y[pixel, c] + bias[c]
            y[pixel, c] = value * (above if value > 0 else below)


@compiled
def _add_to_first(partial_sums: HostArray) -> None:
    total = partial_sums[0]
    for row in range(total.shape[0]):
        for piece in range(1, len(partial_sums)):
            for column in range(total.shape[1]):
                total[row, column] += partial_sums[piece, row, column]
