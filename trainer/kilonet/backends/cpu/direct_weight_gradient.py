"""A convolution's weight gradient as a GEMM with the im2col patch matrix P: dW = dy^T P.

A task is a block of dW over a range of the pixels, which are the GEMM's K. Where there are several ranges (split-K),
their partial sums are added in order.
"""

import itertools
from functools import partial

from kilonet.backends.base import Call
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu.accumulation import accumulator, add_partial_sums
from kilonet.backends.cpu.bias_gradient import BiasGradient
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.gemm import PANEL_MULTIPLE, TILE_ROWS, IndirectMatrix, as_panels, gemm
from kilonet.backends.cpu.im2col import PatchMatrix
from kilonet.backends.cpu.packing import pack, pack_transposed
from kilonet.backends.cpu.threads import MAX_TASKS, Chunk, partition
from kilonet.graph.ops import ConvBackwardWeights
from kilonet.graph.tensor import HostArray, round_up

# The pixels in a chunk, where P exists whole and where it is built chunk by chunk.
_CHUNK_K, _GATHERED_CHUNK_K = 256, 128
_CHUNK_ELEMENTS = 1 << 15  # a chunk of narrow operands takes more pixels, to hold about this many
# An operand is packed only if the other is this wide, and so reads it often enough.
_MIN_COLUMNS_TO_PACK_DY, _MIN_FILTERS_TO_PACK_X = 128, 96
_MIN_SIDE = 384  # of a block of dW
_MIN_TASKS = 8
_PARTIAL_ELEMENTS = 1 << 22  # in all the partial sums together


def backward_weights(
    binder: Binder, patches: PatchMatrix, dweight: HostArray, dy: HostArray, op: ConvBackwardWeights
) -> list[Call]:
    if patches.is_indirect:
        return _transposed_weight_gradient(binder, patches, dweight, dy, op)
    g = patches.geometry
    calls, matrix = patches.whole() if g.pixels <= 4 * g.filters else ([], patches.in_place)
    blocks = [(slice(0, g.filters), slice(0, g.patch_size))]
    if matrix is not None:
        blocks = _blocks(g, 2 * _MIN_SIDE)
        if len(blocks) * len(_summed_ranges(g, len(blocks))) < _MIN_TASKS:
            blocks = _blocks(g, _MIN_SIDE)
    ranges, bias_gradient = _summed_ranges(g, len(blocks)), BiasGradient(binder, op)
    partial_sums = binder.scratch.take("out", len(ranges), *dweight.shape) if len(ranges) > 1 else None

    def calls_for(chunk: Chunk) -> list[Call]:
        task, rows, next_rows = chunk
        index, thread = task // len(blocks), binder.threads.thread_of(task)
        filters, columns = blocks[task % len(blocks)]
        if partial_sums is None:
            block = binder.scratch.take(("out", thread), *dweight[filters, columns].shape)
        else:
            block = partial_sums[index, filters, columns]
        gathering, x = patches.chunk(task, rows) if matrix is None else ([], matrix[rows, columns])
        staging, task_calls = binder.staging(task), list[Call]()
        x, gradients = (staging.right_operand(operand, patches.in_pairs) for operand in (x, dy[rows, filters]))
        prefetch = patches.source(next_rows) if matrix is None else matrix[next_rows, columns], dy[next_rows, filters]
        left, panels = IndirectMatrix.of(gradients.T), as_panels(x)
        if x.shape[1] >= _MIN_COLUMNS_TO_PACK_DY:
            packing, left = pack_transposed(gradients, binder.scratch, ("copy", thread))
            task_calls.append(packing)
        if len(block) >= _MIN_FILTERS_TO_PACK_X:
            panels = binder.scratch.panels_for(("right", thread), x)
            task_calls.append(pack(x, panels))
        task_calls += [] if columns.start else bias_gradient.add(index, dy[rows, filters], filters.start)
        task_calls.append(gemm(left, panels, block, rows.start > ranges[index].start, prefetch))
        if partial_sums is None and rows.stop == g.pixels:  # accumulate the block while it is still in the cache
            task_calls.append(partial(accumulator(binder, op, dweight[filters], columns.start), block))
        return gathering + staging.around(*task_calls)

    k = round_up(_CHUNK_ELEMENTS // (g.filters + g.patch_size) + 1, _GATHERED_CHUNK_K if matrix is None else _CHUNK_K)
    k *= 2 if patches.in_pairs else 1  # as many bytes, and as many steps of the micro-kernel
    tasks = binder.threads.in_chunks([pixels for pixels in ranges for _ in blocks], k, calls_for)
    calls += binder.threads.parallel(tasks), *bias_gradient.finish()
    return calls if partial_sums is None else [*calls, add_partial_sums(binder, op, partial_sums, dweight)]


def _blocks(g: ConvGeometry, min_side: int) -> list[tuple[slice, slice]]:
    """Each block's filters and columns. Each packs its own operands, so larger blocks mean less packing."""
    filters = partition(g.filters, min_side, multiple=TILE_ROWS)
    return list(itertools.product(filters, partition(g.patch_size, min_side, 64, PANEL_MULTIPLE)))


def _summed_ranges(g: ConvGeometry, blocks: int) -> list[slice]:
    """Partitions the pixels into ranges, each of which gets its own partial sum."""
    most = min(MAX_TASKS // blocks, _PARTIAL_ELEMENTS // (g.filters * g.patch_size))
    return partition(g.pixels, 4 * _CHUNK_K, max(most, 1))


def _transposed_weight_gradient(
    binder: Binder, patches: PatchMatrix, dweight: HostArray, dy: HostArray, op: ConvBackwardWeights
) -> list[Call]:
    """Computes dW^T = P^T dy, as only the left operand of a GEMM can be indirect."""
    (padding, matrix), ranges = patches.indirect(), _summed_ranges(patches.geometry, 1)
    partial_sums = binder.scratch.take("out", len(ranges), *dweight.shape)
    bias_gradient = BiasGradient(binder, op)

    def calls_for(chunk: Chunk) -> list[Call]:
        task, rows, next_rows = chunk
        thread, left = binder.threads.thread_of(task), IndirectMatrix(matrix.memory, matrix.columns, matrix.rows[rows])
        is_narrow = patches.geometry.filters <= PANEL_MULTIPLE
        staging = binder.staging(task)
        gradients = staging.read(dy[rows])
        panels = as_panels(gradients) if is_narrow else binder.scratch.panels_for(("right", thread), gradients)
        block = binder.scratch.take(("out", thread), *dweight.T.shape)
        calls = staging.around() if is_narrow else staging.around(pack(gradients, panels))
        calls.append(gemm(left, panels, block, rows.start > ranges[task].start, [dy[next_rows]]))
        calls += bias_gradient.add(task, gradients)
        return [*calls, pack(block.T, partial_sums[task, None])] if rows.stop == ranges[task].stop else calls

    tasks = binder.threads.in_chunks(ranges, 2 * _CHUNK_K, calls_for)
    adding = add_partial_sums(binder, op, partial_sums, dweight)
    return [padding, binder.threads.parallel(tasks), adding, *bias_gradient.finish()]
