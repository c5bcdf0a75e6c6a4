"""Convolution as products with the patch matrix P: y = P W^T, dP = dy W and dW = dy^T P.

With many pixels, each thread takes a range of them and builds P a cache-sized chunk at a time. With few, the weights
are the larger operand: P is built whole, and each thread takes a block of the weights.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product as combinations

from kilonet.backends.base import Call
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.epilogues import Epilogue
from kilonet.backends.cpu.packing import pack
from kilonet.backends.cpu.patches import Patches
from kilonet.backends.cpu.products import BLOCK_ROWS, as_panels, panels_shape, product
from kilonet.backends.cpu.sums import add_partial_sums, adder
from kilonet.backends.cpu.threads import CHUNK_ELEMENTS, MAX_PIECES, cut, cut_rows, steps
from kilonet.graph.operation import Summing
from kilonet.graph.tensor import HostArray, ceil_div, round_up

# The weights come from L3 again for each chunk, which fewer rows would not pay for.
_MIN_CHUNK_ROWS = 16 * BLOCK_ROWS
# A block of the weights. Its width is whole panels on any processor.
_BLOCK_COLUMNS = 64
_BLOCK_ELEMENTS = 1 << 16
# For the weight gradient: the pixels of a chunk, the least side of a block, and the room for partial sums.
_CHUNK_DEPTH, _GATHERED_DEPTH = 256, 128
_MIN_SIDE = 384
_PARTIAL_ELEMENTS = 1 << 22


def _has_few_pixels(g: ConvGeometry) -> bool:
    return g.pixels <= g.group_filters


def _chunk_rows(g: ConvGeometry) -> int:
    return max(round_up(CHUNK_ELEMENTS // (g.patch_size + g.group_filters), BLOCK_ROWS), _MIN_CHUNK_ROWS)


def _pixel_pieces(g: ConvGeometry) -> Iterator[tuple[int, slice]]:
    return enumerate(cut(g.pixels, _chunk_rows(g), multiple=BLOCK_ROWS))


def _panels_for(binder: Binder, name: object, matrix: HostArray) -> HostArray:
    return binder.scratch.take(name, *panels_shape(len(matrix), matrix.shape[1], matrix.dtype))


def _all_panels(binder: Binder, right: HostArray) -> tuple[Call, HostArray]:
    panels = _panels_for(binder, "right", right)
    width = panels.shape[2]
    pieces = cut_rows(len(panels), panels[0].size)
    return binder.threads.share([[pack(right[:, p.start * width : p.stop * width], panels[p])] for p in pieces]), panels


def _product_by_blocks(binder: Binder, left: HostArray, right: HostArray, out: HostArray) -> Call:
    """Each block of `right` is packed just before its use, and lies along its memory."""
    depth, columns = right.shape
    along_rows = right.strides[1] == right.itemsize
    width = _BLOCK_COLUMNS * (8 if along_rows and columns >= 32 * _BLOCK_COLUMNS else 1)
    pieces: list[list[Call]] = []
    for piece, block in enumerate(steps(slice(0, columns), width)):
        pieces.append([])
        for part in steps(slice(0, depth), _BLOCK_ELEMENTS // width):
            own = right[part, block]
            panels = _panels_for(binder, ("right", binder.threads.thread_of(piece)), own)
            pieces[-1] += pack(own, panels), product(left[:, part], panels, out[:, block], part.start > 0)
    return binder.threads.share(pieces)


def forward(binder: Binder, patches: Patches, weight: HostArray, y: HostArray, epilogue: Epilogue) -> list[Call]:
    g = patches.geometry
    if _has_few_pixels(g):
        gathering, matrix = patches.whole()
        return [*gathering, _product_by_blocks(binder, matrix, weight.T, y), *epilogue.afterwards()]
    packing, panels = _all_panels(binder, weight.T)
    pieces: list[list[Call]] = []
    for piece, pixels in _pixel_pieces(g):
        pieces.append([])
        for rows in steps(pixels, _chunk_rows(g)):
            gathering, matrix = patches.chunk(piece, rows)
            pieces[-1] += *gathering, product(matrix, panels, y[rows]), *epilogue.on(piece, rows)
    return [packing, binder.threads.share(pieces), *epilogue.finish()]


def backward_input(
    binder: Binder, patches: Patches, weight: HostArray, dy: HostArray, epilogue: Epilogue
) -> list[Call]:
    g, share, dx = patches.geometry, binder.threads.share, patches.in_place
    if _has_few_pixels(g):
        if dx is not None:
            return [_product_by_blocks(binder, dy, weight, dx), *epilogue.afterwards()]
        room = patches.room("left", g.pixels)
        scattering = [[patches.clear(own), patches.scatter(room[rows], rows)] for own, rows in _by_image(g, 1)]
        multiplying = _product_by_blocks(binder, dy, weight, room[:, : g.patch_size])
        return [multiplying, share(scattering), *epilogue.afterwards()]

    packing, panels = _all_panels(binder, weight)
    pieces: list[list[Call]] = []
    if dx is not None:
        for piece, pixels in _pixel_pieces(g):
            pieces.append([])
            for rows in steps(pixels, _chunk_rows(g)):
                pieces[-1] += product(dy[rows], panels, dx[rows]), *epilogue.on(piece, rows)
        return [packing, share(pieces), *epilogue.finish()]
    for piece, (own, pixels) in enumerate(_by_image(g, _MIN_CHUNK_ROWS)):
        pieces.append([patches.clear(own)])
        for rows in steps(pixels, _chunk_rows(g)):
            room = patches.room(("left", binder.threads.thread_of(piece)), rows.stop - rows.start)
            pieces[-1] += product(dy[rows], panels, room[:, : g.patch_size]), patches.scatter(room, rows)
        for rows in steps(own, ceil_div(CHUNK_ELEMENTS, g.channels)):
            pieces[-1] += epilogue.on(piece, rows)
    return [packing, share(pieces), *epilogue.finish()]


def _by_image(g: ConvGeometry, least_pixels: int) -> list[tuple[slice, ...]]:
    """Patches overlap within an image, so a thread that scatters takes whole images: these pixels of x, and of y."""
    areas = g.height * g.width, g.rows * g.columns
    pieces = cut(g.images, ceil_div(least_pixels, areas[1]))
    return [tuple(slice(images.start * area, images.stop * area) for area in areas) for images in pieces]


def backward_weights(binder: Binder, patches: Patches, dweight: HostArray, dy: HostArray, op: Summing) -> list[Call]:
    g = patches.geometry
    calls, matrix = patches.whole() if g.pixels <= 4 * g.group_filters else ([], patches.in_place)
    blocks = [(slice(0, g.group_filters), slice(0, g.patch_size))]
    if matrix is not None:
        sides = cut(g.group_filters, _MIN_SIDE, multiple=BLOCK_ROWS), cut(g.patch_size, _MIN_SIDE, 64, _BLOCK_COLUMNS)
        blocks = list(combinations(*sides))
    ranges = cut(g.pixels, 4 * _CHUNK_DEPTH, max(min(MAX_PIECES // len(blocks), _PARTIAL_ELEMENTS // dweight.size), 1))
    partial_sums = binder.scratch.take("out", len(ranges), *dweight.shape) if len(ranges) > 1 else None
    pieces: list[list[Call]] = []
    for piece, ((index, pixels), (filters, columns)) in enumerate(combinations(enumerate(ranges), blocks)):
        thread = binder.threads.thread_of(piece)
        if partial_sums is None:
            block = binder.scratch.take(("out", thread), *dweight[filters, columns].shape)
        else:
            block = partial_sums[index, filters, columns]
        pieces.append([])
        for rows in steps(pixels, _GATHERED_DEPTH if matrix is None else _CHUNK_DEPTH):
            if matrix is None:
                gathering, gathered = patches.chunk(piece, rows)
                panels = as_panels(gathered)
            else:
                panels = _panels_for(binder, ("right", thread), matrix[rows, columns])
                gathering = [pack(matrix[rows, columns], panels)]
            # A product reads down its columns, which in dy itself would all fall into a few sets of the cache.
            gradients = binder.scratch.spaced_rows(("copy", thread), *dy[rows, filters].shape)[:, : len(block)]
            pieces[-1] += *gathering, pack(dy[rows, filters], gradients[None])
            pieces[-1].append(product(gradients.T, panels, block, rows.start > pixels.start))
        if partial_sums is None:  # it becomes fixed point while it is still in the cache
            pieces[-1].append(partial(adder(binder, op, dweight[filters], columns.start), block))
    calls.append(binder.threads.share(pieces))
    return calls if partial_sums is None else [*calls, add_partial_sums(binder, op, partial_sums, dweight)]
