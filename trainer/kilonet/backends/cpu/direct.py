"""Convolution as products with the patch matrix P: y = P W^T and dP = dy W.

With many pixels, each thread takes a range of them and builds P a cache-sized chunk at a time. With few, the weights
are the larger operand: P is built whole, and each thread takes a block of the weights. With few channels, P is not
built: the product finds its values in a padded copy of x.
"""

from dataclasses import replace

from kilonet.backends.base import Call
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.epilogues import Epilogue
from kilonet.backends.cpu.packing import pack
from kilonet.backends.cpu.patches import Patches
from kilonet.backends.cpu.products import BLOCK_ROWS, WHOLE_PANELS, product
from kilonet.backends.cpu.threads import CHUNK_ELEMENTS, Chunk, cut, cut_rows, steps
from kilonet.graph.tensor import HostArray, ceil_div, round_up

# The weights come from L3 again for each chunk, which fewer rows would not pay for.
_MIN_CHUNK_ROWS = 16 * BLOCK_ROWS
# Of a block of the weights.
_BLOCK_ELEMENTS = 1 << 16


def _has_few_pixels(g: ConvGeometry) -> bool:
    return g.pixels <= g.group_filters


def _chunk_rows(g: ConvGeometry) -> int:
    return max(round_up(CHUNK_ELEMENTS // (g.patch_size + g.group_filters), BLOCK_ROWS), _MIN_CHUNK_ROWS)


def _pixel_pieces(g: ConvGeometry) -> list[slice]:
    return cut(g.pixels, _chunk_rows(g), multiple=BLOCK_ROWS)


def _all_panels(binder: Binder, right: HostArray) -> tuple[Call, HostArray]:
    panels = binder.scratch.panels_for("right", right)
    width = panels.shape[2]
    pieces = cut_rows(len(panels), panels[0].size)
    return binder.threads.share([[pack(right[:, p.start * width : p.stop * width], panels[p])] for p in pieces]), panels


def _product_by_blocks(binder: Binder, left: HostArray, right: HostArray, out: HostArray) -> Call:
    """Each block of `right` is packed just before its use, and lies along its memory."""
    depth, columns = right.shape
    along_rows = right.strides[1] == right.itemsize
    width = WHOLE_PANELS * (8 if along_rows and columns >= 32 * WHOLE_PANELS else 1)
    pieces: list[list[Call]] = []
    for piece, block in enumerate(steps(slice(0, columns), width)):
        pieces.append([])
        for part in steps(slice(0, depth), _BLOCK_ELEMENTS // width):
            own = right[part, block]
            panels = binder.scratch.panels_for(("right", binder.threads.thread_of(piece)), own)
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
