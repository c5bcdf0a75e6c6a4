"""Convolution as GEMMs with the im2col patch matrix P: y = P W^T and dP = dy W.

With many pixels, each task takes a range of them and builds P one cache-sized chunk at a time. With few, the weights
are the larger operand: P is built whole, and each task takes a block of the weights. With few channels, P is not built:
the GEMM reads its values from a padded copy of x.

In bf16, each chunk of an operand is widened or put in pairs just before its use, and the sums are float32 until the
epilogue stores them.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu.bf16 import PAIR
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.epilogues import Epilogue
from kilonet.backends.cpu.expression_loop import clear
from kilonet.backends.cpu.gemm import PANEL_MULTIPLE, TILE_ROWS, gemm, panels_shape
from kilonet.backends.cpu.im2col import PatchMatrix, scatter
from kilonet.backends.cpu.packing import pack
from kilonet.backends.cpu.threads import CHUNK_ELEMENTS, Chunk, partition, partition_rows, split
from kilonet.graph.tensor import HostArray, ceil_div, round_up

# Each chunk reads the weights from L3 again, which would cost too much for fewer rows.
_MIN_CHUNK_ROWS = 16 * TILE_ROWS
# The size of a block of the weights.
_BLOCK_ELEMENTS = 1 << 16
_FEW_PIXELS = 1024


def _has_few_pixels(g: ConvGeometry) -> bool:
    return g.pixels <= min(g.filters, _FEW_PIXELS)


def _chunk_rows(g: ConvGeometry) -> int:
    return max(round_up(CHUNK_ELEMENTS // (g.patch_size + g.filters), TILE_ROWS), _MIN_CHUNK_ROWS)


def _by_pixels(binder: Binder, g: ConvGeometry, calls_for: Callable[[Chunk], list[Call]]) -> Call:
    """Runs `calls_for` on chunks of about equal length, as even a short one reads all weights."""
    tasks = partition(g.pixels, _chunk_rows(g), multiple=TILE_ROWS)
    longest = max(rows.stop - rows.start for rows in tasks)
    length = round_up(ceil_div(longest, max(round(longest / _chunk_rows(g)), 1)), 2 * TILE_ROWS)
    return binder.threads.parallel(binder.threads.in_chunks(tasks, length, calls_for))


def _all_panels(binder: Binder, right: HostArray, in_pairs: bool) -> tuple[Call, HostArray]:
    """Returns a call that packs the whole right operand, and the panels that it fills."""
    k, dtype = (len(right) // 2, PAIR) if in_pairs else (len(right), np.dtype(binder.float_type))
    panels = binder.scratch.take("right", *panels_shape(k, right.shape[1], dtype), dtype=dtype)
    width = panels.shape[2]

    def calls_for(task: int, span: slice) -> list[Call]:
        staging = binder.staging(task)
        block = staging.right_operand(right[:, span.start * width : span.stop * width], in_pairs)
        return staging.around(pack(block, panels[span]))

    tasks = enumerate(partition_rows(len(panels), panels[0].size))
    return binder.threads.parallel([calls_for(task, span) for task, span in tasks]), panels


def _gemm_by_blocks(binder: Binder, left: HostArray, right: HostArray, out: HostArray, in_pairs: bool) -> list[Call]:
    """Returns calls that set out = left @ right, packing each block of `right` just before its use.

    The blocks are longer along the contiguous axis of `right`.
    """
    (k, columns), shared = right.shape, binder.staging(None)
    left = left if in_pairs else shared.read(left)
    along_rows = right.strides[1] == right.itemsize
    width = PANEL_MULTIPLE * (8 if along_rows and columns >= 32 * PANEL_MULTIPLE else 1)
    tasks: list[list[Call]] = []
    for task, block in enumerate(split(slice(0, columns), width)):
        tasks.append([])
        for part in split(slice(0, k), _BLOCK_ELEMENTS // width):
            staging = binder.staging(task)
            right_block = staging.right_operand(right[part, block], in_pairs)
            panels = binder.scratch.panels_for(("right", binder.threads.thread_of(task)), right_block)
            multiplying = gemm(staging.left_operand(left[:, part], in_pairs), panels, out[:, block], part.start > 0)
            tasks[-1] += staging.around(pack(right_block, panels), multiplying)
    return shared.around(binder.threads.parallel(tasks))


def _multiply_chunk(
    epilogue: Epilogue, chunk: Chunk, left: HostArray, panels: HostArray, next_left: HostArray
) -> list[Call]:
    """The calls that compute a chunk's rows of the output and apply the epilogue."""
    binder, (task, rows, _) = epilogue.binder, chunk
    staging, out = binder.staging(task), binder.float_chunk(task, epilogue.output[rows])
    left = staging.left_operand(left, panels.dtype == PAIR)
    multiplying = gemm(left, panels, out, prefetch=[*epilogue.touches(rows, out), next_left])
    return staging.around(multiplying, *epilogue.on_rows(task, rows, out))


def forward(binder: Binder, patches: PatchMatrix, weight: HostArray, y: HostArray, epilogue: Epilogue) -> list[Call]:
    g = patches.geometry
    if _has_few_pixels(g):
        (gathering, matrix), out = patches.whole(), binder.float_chunk(None, y)
        multiplying = _gemm_by_blocks(binder, matrix, weight.T, out, patches.in_pairs)
        return [*gathering, *multiplying, *epilogue.as_separate_pass(out)]
    packing, panels = _all_panels(binder, weight.T, patches.in_pairs)
    preparing, indirect = [packing], None
    if patches.is_indirect:
        padding, indirect = patches.indirect()
        preparing.append(padding)

    def calls_for(chunk: Chunk) -> list[Call]:
        task, rows, next_rows = chunk
        if indirect:
            out = binder.float_chunk(task, y[rows])
            left = replace(indirect, rows=indirect.rows[rows])
            return [gemm(left, panels, out, prefetch=epilogue.touches(rows, out)), *epilogue.on_rows(task, rows, out)]
        gathering, matrix = patches.chunk(task, rows)
        return gathering + _multiply_chunk(epilogue, chunk, matrix, panels, patches.source(next_rows))

    return [*preparing, _by_pixels(binder, g, calls_for), *epilogue.finish()]


def backward_input(
    binder: Binder, patches: PatchMatrix, weight: HostArray, dy: HostArray, epilogue: Epilogue
) -> list[Call]:
    g, parallel, in_pairs = patches.geometry, binder.threads.parallel, patches.in_pairs
    if _has_few_pixels(g):
        dx = binder.float_chunk(None, epilogue.output)
        if patches.in_place is not None:
            return [*_gemm_by_blocks(binder, dy, weight, dx, in_pairs), *epilogue.as_separate_pass(dx)]
        workspace = binder.scratch.padded_rows("left", g.pixels, g.patch_size)
        scattering = [
            [clear(dx[x_pixels]), scatter(g, workspace[rows], 0, dx[x_pixels])] for x_pixels, rows in _by_image(g, 1)
        ]
        multiplying = _gemm_by_blocks(binder, dy, weight, workspace[:, : g.patch_size], in_pairs)
        return [*multiplying, parallel(scattering), *epilogue.as_separate_pass(dx)]

    packing, panels = _all_panels(binder, weight, in_pairs)
    if patches.in_place is not None:

        def calls_for(chunk: Chunk) -> list[Call]:
            return _multiply_chunk(epilogue, chunk, dy[chunk.rows], panels, dy[chunk.next_rows])

        return [packing, _by_pixels(binder, g, calls_for), *epilogue.finish()]
    tasks: list[list[Call]] = []
    for task, (x_pixels, pixels) in enumerate(_by_image(g, _MIN_CHUNK_ROWS)):
        dx = binder.float_chunk(task, epilogue.output[x_pixels])
        tasks.append([clear(dx)])
        for rows in split(pixels, _chunk_rows(g)):
            staging, name = binder.staging(task), ("left", binder.threads.thread_of(task))
            workspace = binder.scratch.padded_rows(name, rows.stop - rows.start, g.patch_size)
            product = gemm(staging.left_operand(dy[rows], in_pairs), panels, workspace[:, : g.patch_size])
            tasks[-1] += staging.around(product, scatter(g, workspace, rows.start - pixels.start, dx))
        for rows in split(x_pixels, ceil_div(CHUNK_ELEMENTS, g.channels)):
            tasks[-1] += epilogue.on_rows(task, rows, dx[rows.start - x_pixels.start : rows.stop - x_pixels.start])
    return [packing, parallel(tasks), *epilogue.finish()]


def _by_image(g: ConvGeometry, min_pixels: int) -> list[tuple[slice, ...]]:
    """Partitions the images into tasks, and returns each task's pixels of x and of y.

    Patches overlap within an image, so a task that scatters them must take whole images.
    """
    areas = g.height * g.width, g.rows * g.columns
    tasks = partition(g.images, ceil_div(min_pixels, areas[1]))
    return [tuple(slice(images.start * area, images.stop * area) for area in areas) for images in tasks]
