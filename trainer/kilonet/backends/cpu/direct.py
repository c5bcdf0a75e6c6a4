"""Convolution as products with the patch matrix P: y = P W^T, dP = dy W and dW = dy^T P.

With many pixels, each thread takes a range of them and builds P a cache-sized chunk at a time. With few, the weights
are the larger operand: P is built whole, and each thread takes a block of the weights. With few channels, P is not
built: the product finds its values in a padded copy of x.
"""

from dataclasses import replace
from functools import partial
from itertools import product as combinations

from kilonet.backends.base import Call
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.epilogues import Epilogue
from kilonet.backends.cpu.packing import pack
from kilonet.backends.cpu.patches import Patches
from kilonet.backends.cpu.products import BLOCK_ROWS, Indirect, as_panels, panels_shape, product
from kilonet.backends.cpu.sums import add_partial_sums, adder
from kilonet.backends.cpu.threads import CHUNK_ELEMENTS, MAX_PIECES, Chunk, cut, cut_rows, steps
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


def _pixel_pieces(g: ConvGeometry) -> list[slice]:
    return cut(g.pixels, _chunk_rows(g), multiple=BLOCK_ROWS)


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
    preparing, indirect = [packing], None
    if patches.is_indirect:
        padding, indirect = patches.indirect()
        preparing.append(padding)

    def calls_for(chunk: Chunk) -> list[Call]:
        piece, rows, upcoming = chunk
        if indirect:
            return [product(replace(indirect, rows=indirect.rows[rows]), panels, y[rows]), *epilogue.on(piece, rows)]
        gathering, matrix = patches.chunk(piece, rows)
        multiplying = product(matrix, panels, y[rows], ahead=[patches.source(upcoming)])
        return [*gathering, multiplying, *epilogue.on(piece, rows)]

    pieces = binder.threads.in_chunks(_pixel_pieces(g), _chunk_rows(g), calls_for)
    return [*preparing, binder.threads.share(pieces), *epilogue.finish()]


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
    if dx is not None:

        def calls_for(chunk: Chunk) -> list[Call]:
            piece, rows, upcoming = chunk
            ahead = *epilogue.reads(rows), dy[upcoming]
            return [product(dy[rows], panels, dx[rows], ahead=ahead), *epilogue.on(piece, rows)]

        pieces = binder.threads.in_chunks(_pixel_pieces(g), _chunk_rows(g), calls_for)
        return [packing, share(pieces), *epilogue.finish()]
    pieces = []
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
    if patches.is_indirect:
        return _transposed_weight_gradient(binder, patches, dweight, dy, op)
    g = patches.geometry
    calls, matrix = patches.whole() if g.pixels <= 4 * g.group_filters else ([], patches.in_place)
    blocks = [(slice(0, g.group_filters), slice(0, g.patch_size))]
    if matrix is not None:
        sides = cut(g.group_filters, _MIN_SIDE, multiple=BLOCK_ROWS), cut(g.patch_size, _MIN_SIDE, 64, _BLOCK_COLUMNS)
        blocks = list(combinations(*sides))
    ranges = _summed_ranges(g, len(blocks))
    partial_sums = binder.scratch.take("out", len(ranges), *dweight.shape) if len(ranges) > 1 else None

    def calls_for(chunk: Chunk) -> list[Call]:
        piece, rows, upcoming = chunk
        index, (filters, columns), thread = (
            piece // len(blocks),
            blocks[piece % len(blocks)],
            binder.threads.thread_of(piece),
        )
        if partial_sums is None:
            block = binder.scratch.take(("out", thread), *dweight[filters, columns].shape)
        else:
            block = partial_sums[index, filters, columns]
        if matrix is None:
            own, gathered = patches.chunk(piece, rows)
            panels, ahead = as_panels(gathered), (patches.source(upcoming), dy[upcoming])
        else:
            panels = _panels_for(binder, ("right", thread), matrix[rows, columns])
            own, ahead = [pack(matrix[rows, columns], panels)], (matrix[upcoming, columns], dy[upcoming, filters])
        # A product reads down its columns, which in dy itself would all fall into a few sets of the cache.
        gradients = binder.scratch.spaced_rows(("copy", thread), *dy[rows, filters].shape)[:, : len(block)]
        own.append(pack(dy[rows, filters], gradients[None]))
        own.append(product(gradients.T, panels, block, rows.start > ranges[index].start, ahead))
        if partial_sums is None and rows.stop == g.pixels:  # it becomes fixed point while it is still in the cache
            own.append(partial(adder(binder, op, dweight[filters], columns.start), block))
        return own

    depth = _GATHERED_DEPTH if matrix is None else _CHUNK_DEPTH
    pieces = binder.threads.in_chunks([pixels for pixels in ranges for _ in blocks], depth, calls_for)
    calls.append(binder.threads.share(pieces))
    return calls if partial_sums is None else [*calls, add_partial_sums(binder, op, partial_sums, dweight)]


def _summed_ranges(g: ConvGeometry, blocks: int) -> list[slice]:
    """Of pixels, each of which gets a partial sum."""
    most = min(MAX_PIECES // blocks, _PARTIAL_ELEMENTS // (g.group_filters * g.patch_size))
    return cut(g.pixels, 4 * _CHUNK_DEPTH, max(most, 1))


def _transposed_weight_gradient(
    binder: Binder, patches: Patches, dweight: HostArray, dy: HostArray, op: Summing
) -> list[Call]:
    """dW^T = P^T dy, as only a left operand can be indirect."""
    (padding, matrix), ranges = patches.indirect(), _summed_ranges(patches.geometry, 1)
    partial_sums = binder.scratch.take("out", len(ranges), *dweight.shape)

    def calls_for(chunk: Chunk) -> list[Call]:
        piece, rows, upcoming = chunk
        thread, left = binder.threads.thread_of(piece), Indirect(matrix.memory, matrix.columns, matrix.rows[rows])
        panels = _panels_for(binder, ("right", thread), dy[rows])
        block = binder.scratch.take(("out", thread), *dweight.T.shape)
        calls = [pack(dy[rows], panels), product(left, panels, block, rows.start > ranges[piece].start, [dy[upcoming]])]
        return [*calls, pack(block.T, partial_sums[piece, None])] if rows.stop == ranges[piece].stop else calls

    pieces = binder.threads.in_chunks(ranges, 2 * _CHUNK_DEPTH, calls_for)
    return [padding, binder.threads.share(pieces), add_partial_sums(binder, op, partial_sums, dweight)]
