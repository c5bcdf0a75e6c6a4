"""Convolution as GEMMs with the im2col patch matrix P: y = P W^T and dP = dy W.

With many pixels, each task takes a range of them and builds P one cache-sized chunk at a time. With few, the weights
are the larger operand: P is built whole, and each task takes a block of the weights. With few channels, P is not built:
the GEMM reads its values from a padded copy of x.
"""

from collections.abc import Callable
from dataclasses import replace

from kilonet.backends.base import Call
from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.epilogues import Epilogue
from kilonet.backends.cpu.gemm import PANEL_MULTIPLE, TILE_ROWS, gemm
from kilonet.backends.cpu.im2col import PatchMatrix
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


def _all_panels(binder: Binder, right: HostArray) -> tuple[Call, HostArray]:
    """Returns a call that packs the whole right operand, and the panels that it fills."""
    panels = binder.scratch.panels_for("right", right)
    width = panels.shape[2]
    tasks = [
        [pack(right[:, span.start * width : span.stop * width], panels[span])]
        for span in partition_rows(len(panels), panels[0].size)
    ]
    return binder.threads.parallel(tasks), panels


def _gemm_by_blocks(binder: Binder, left: HostArray, right: HostArray, out: HostArray) -> Call:
    """Returns a call that sets out = left @ right, packing each block of `right` just before its use.

    The blocks are longer along the contiguous axis of `right`.
    """
    k, columns = right.shape
    along_rows = right.strides[1] == right.itemsize
    width = PANEL_MULTIPLE * (8 if along_rows and columns >= 32 * PANEL_MULTIPLE else 1)
    tasks: list[list[Call]] = []
    for task, block in enumerate(split(slice(0, columns), width)):
        tasks.append([])
        for part in split(slice(0, k), _BLOCK_ELEMENTS // width):
            right_block = right[part, block]
            panels = binder.scratch.panels_for(("right", binder.threads.thread_of(task)), right_block)
            tasks[-1] += pack(right_block, panels), gemm(left[:, part], panels, out[:, block], part.start > 0)
    return binder.threads.parallel(tasks)


def forward(binder: Binder, patches: PatchMatrix, weight: HostArray, y: HostArray, epilogue: Epilogue) -> list[Call]:
    g = patches.geometry
    if _has_few_pixels(g):
        gathering, matrix = patches.whole()
        return [*gathering, _gemm_by_blocks(binder, matrix, weight.T, y), *epilogue.as_separate_pass()]
    packing, panels = _all_panels(binder, weight.T)
    preparing, indirect = [packing], None
    if patches.is_indirect:
        padding, indirect = patches.indirect()
        preparing.append(padding)

    def calls_for(chunk: Chunk) -> list[Call]:
        task, rows, next_rows = chunk
        if indirect:
            return [gemm(replace(indirect, rows=indirect.rows[rows]), panels, y[rows]), *epilogue.on_rows(task, rows)]
        gathering, matrix = patches.chunk(task, rows)
        multiplying = gemm(matrix, panels, y[rows], prefetch=[*epilogue.reads(rows), patches.source(next_rows)])
        return [*gathering, multiplying, *epilogue.on_rows(task, rows)]

    return [*preparing, _by_pixels(binder, g, calls_for), *epilogue.finish()]


def backward_input(
    binder: Binder, patches: PatchMatrix, weight: HostArray, dy: HostArray, epilogue: Epilogue
) -> list[Call]:
    g, parallel, dx = patches.geometry, binder.threads.parallel, patches.in_place
    if _has_few_pixels(g):
        if dx is not None:
            return [_gemm_by_blocks(binder, dy, weight, dx), *epilogue.as_separate_pass()]
        workspace = patches.workspace("left", g.pixels)
        scattering = [
            [patches.clear(x_pixels), patches.scatter(workspace[rows], rows)] for x_pixels, rows in _by_image(g, 1)
        ]
        multiplying = _gemm_by_blocks(binder, dy, weight, workspace[:, : g.patch_size])
        return [multiplying, parallel(scattering), *epilogue.as_separate_pass()]

    packing, panels = _all_panels(binder, weight)
    if dx is not None:

        def calls_for(chunk: Chunk) -> list[Call]:
            task, rows, next_rows = chunk
            prefetch = *epilogue.reads(rows), dy[next_rows]
            return [gemm(dy[rows], panels, dx[rows], prefetch=prefetch), *epilogue.on_rows(task, rows)]

        return [packing, _by_pixels(binder, g, calls_for), *epilogue.finish()]
    tasks: list[list[Call]] = []
    for task, (x_pixels, pixels) in enumerate(_by_image(g, _MIN_CHUNK_ROWS)):
        tasks.append([patches.clear(x_pixels)])
        for rows in split(pixels, _chunk_rows(g)):
            workspace = patches.workspace(("left", binder.threads.thread_of(task)), rows.stop - rows.start)
            tasks[-1] += gemm(dy[rows], panels, workspace[:, : g.patch_size]), patches.scatter(workspace, rows)
        for rows in split(x_pixels, ceil_div(CHUNK_ELEMENTS, g.channels)):
            tasks[-1] += epilogue.on_rows(task, rows)
    return [packing, parallel(tasks), *epilogue.finish()]


def _by_image(g: ConvGeometry, min_pixels: int) -> list[tuple[slice, ...]]:
    """Partitions the images into tasks, and returns each task's pixels of x and of y.

    Patches overlap within an image, so a task that scatters them must take whole images.
    """
    areas = g.height * g.width, g.rows * g.columns
    tasks = partition(g.images, ceil_div(min_pixels, areas[1]))
    return [tuple(slice(images.start * area, images.stop * area) for area in areas) for images in tasks]
