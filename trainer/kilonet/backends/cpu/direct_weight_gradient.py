"""The weight gradient as a product with the patch matrix P: dW = dy^T P.

A piece is a block of dW over a range of the pixels. Where there are several ranges, their sums are added in order.
"""

from functools import partial
from itertools import product as combinations

from kilonet.backends.base import Call
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.packing import pack
from kilonet.backends.cpu.patches import Patches
from kilonet.backends.cpu.products import BLOCK_ROWS, WHOLE_PANELS, Indirect, as_panels, product
from kilonet.backends.cpu.sums import add_partial_sums, adder
from kilonet.backends.cpu.threads import MAX_PIECES, Chunk, cut
from kilonet.graph.ops import AccumulatingOp
from kilonet.graph.tensor import HostArray

# The pixels of a chunk, the least side of a block, and the room for partial sums.
_CHUNK_DEPTH, _GATHERED_DEPTH = 256, 128
_MIN_SIDE = 384
_PARTIAL_ELEMENTS = 1 << 22


def backward_weights(
    binder: Binder, patches: Patches, dweight: HostArray, dy: HostArray, op: AccumulatingOp
) -> list[Call]:
    if patches.is_indirect:
        return _transposed_weight_gradient(binder, patches, dweight, dy, op)
    g = patches.geometry
    calls, matrix = patches.whole() if g.pixels <= 4 * g.group_filters else ([], patches.in_place)
    blocks = [(slice(0, g.group_filters), slice(0, g.patch_size))]
    if matrix is not None:
        sides = cut(g.group_filters, _MIN_SIDE, multiple=BLOCK_ROWS), cut(g.patch_size, _MIN_SIDE, 64, WHOLE_PANELS)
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
            panels = binder.scratch.panels_for(("right", thread), matrix[rows, columns])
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
    binder: Binder, patches: Patches, dweight: HostArray, dy: HostArray, op: AccumulatingOp
) -> list[Call]:
    """dW^T = P^T dy, as only a left operand can be indirect."""
    (padding, matrix), ranges = patches.indirect(), _summed_ranges(patches.geometry, 1)
    partial_sums = binder.scratch.take("out", len(ranges), *dweight.shape)

    def calls_for(chunk: Chunk) -> list[Call]:
        piece, rows, upcoming = chunk
        thread, left = binder.threads.thread_of(piece), Indirect(matrix.memory, matrix.columns, matrix.rows[rows])
        panels = binder.scratch.panels_for(("right", thread), dy[rows])
        block = binder.scratch.take(("out", thread), *dweight.T.shape)
        calls = [pack(dy[rows], panels), product(left, panels, block, rows.start > ranges[piece].start, [dy[upcoming]])]
        return [*calls, pack(block.T, partial_sums[piece, None])] if rows.stop == ranges[piece].stop else calls

    pieces = binder.threads.in_chunks(ranges, 2 * _CHUNK_DEPTH, calls_for)
    return [padding, binder.threads.share(pieces), add_partial_sums(binder, op, partial_sums, dweight)]
