"""Two-stage reductions over pixels: the structs of channel_reduce.cuh, and launchers for reductions.cu."""

from collections.abc import Mapping
from typing import NamedTuple

from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import (
    BLOCK,
    MAX_BLOCKS,
    NO_ACCUMULATOR,
    VEC_SIZE,
    WARP,
    Launcher,
    grad_accumulator,
    gradient,
    scratch,
)
from kilonet.backends.cuda.sources import Module
from kilonet.graph import ops
from kilonet.graph.tensor import Tensor, ceil_div, round_up

REDUCTIONS = "reductions.cu"

# The shared memory that a block needs for each sum that it reduces.
SLOT_BYTES = 4 * BLOCK * VEC_SIZE
# Stage one's grid. Fewer blocks leave stage two fewer partial sums to add, and these fill an H100 twice over.
STAGE_ONE_BLOCKS = 1056
# A thread prefetches this many pixels together.
_PREFETCHED_PIXELS = 4
# Batch norm's backward may be finished by a GEMM's blocks, so it sums with the threads of the smallest tile.
_FINISH_THREADS = 128


class Partials(NamedTuple):
    """The workspace of partial sums between the two stages, as channel_reduce.cuh lays it out."""

    values: Tensor | None
    parts: int
    channels: int
    part_pixels: int
    threads: int

    @staticmethod
    def of(sums: int, parts: int, channels: int, part_pixels: int) -> "Partials":
        values = scratch(sums * parts * channels) if sums else None
        return Partials(values, parts, channels, part_pixels, min(round_up(parts, WARP), BLOCK))


class SplitK(NamedTuple):
    """The struct of split_k.cuh. By default there is nothing to reduce."""

    values: Tensor | None = None
    number: int = 0
    weights: int = 0
    biases: int = 0
    dweight: Argument = gradient(None)
    dbias: Argument = gradient(None)
    accumulator: Argument = NO_ACCUMULATOR


class _NormBackwardFinish(NamedTuple):
    """The struct of norm_backward_finish.cuh."""

    partials: Partials
    blocks: int
    norm: Argument = 0, None, None, gradient(None), gradient(None), 0.0, NO_ACCUMULATOR
    shortcut: Argument = norm


NO_FINISH = _NormBackwardFinish(Partials.of(0, 0, 0, 0), 0)


class ChannelTiling(NamedTuple):
    """How a kernel's blocks and threads cover a matrix of pixels by channels. See channel_reduce.cuh."""

    pixels: int
    channels: int
    lanes: int
    part_pixels: int

    @staticmethod
    def of(launcher: Launcher, tensor: Tensor, max_blocks: int = MAX_BLOCKS, max_lanes: int = WARP) -> "ChannelTiling":
        channels = launcher.stored_channels(tensor)
        lanes = min(1 << (channels // VEC_SIZE - 1).bit_length(), max_lanes)
        thread_rows = BLOCK // lanes
        max_parts = ceil_div(max_blocks, ceil_div(channels, lanes * VEC_SIZE))
        pixels_per_thread = round_up(ceil_div(tensor.pixels, max_parts * thread_rows), _PREFETCHED_PIXELS)
        return ChannelTiling(tensor.pixels, channels, lanes, thread_rows * pixels_per_thread)

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.pixels, self.part_pixels), ceil_div(self.channels, self.lanes * VEC_SIZE)

    def partials(self, sums: int) -> Partials:
        return Partials.of(sums, self.grid[0], self.channels, self.part_pixels)


def stage_one(
    launcher: Launcher, module: Module | str, kernel: str, sums: int, summed: Tensor, *rest: Argument
) -> tuple[Launch, Partials]:
    """Returns the launch that takes `sums` partial sums per channel over `summed`, and where it leaves them."""
    tiling = ChannelTiling.of(launcher, summed, STAGE_ONE_BLOCKS)
    partials = tiling.partials(sums)
    arguments = summed, *rest, partials, tiling
    return launcher.launch(module, kernel, tiling.grid, *arguments, shared_bytes=sums * SLOT_BYTES), partials


def finish_moments(launcher: Launcher, op: ops.BatchMoments, partials: Partials) -> Launch:
    inverse_std = op.epsilon, op.x.channels
    running = gradient(op.mean_sum), gradient(op.variance_sum)
    arguments = op.moments, *running, op.x.pixels, inverse_std, grad_accumulator(op)
    return stage_two(launcher, REDUCTIONS, "moments_finish", partials, *arguments, sums=2)


def finish_backward_sums(
    launcher: Launcher, norms: Mapping[int, ops.BatchNormBackwardSums], partials: Partials
) -> Launch:
    """Returns stage two of one or two batch norms' backward, given by the index of their sums of g (x - mean)."""
    assert partials.values
    partials_read = {partials.values: 4 * (1 + len(norms)) * partials.parts * partials.channels}
    threads, blocks = min(partials.threads, _FINISH_THREADS), len(norms) * partials.channels // VEC_SIZE
    totals = (
        (which, op.moments, op.means, gradient(op.dscale), gradient(op.dbias), op.divisor, grad_accumulator(op))
        for which, op in norms.items()
    )
    finish = _NormBackwardFinish(partials._replace(threads=threads), blocks, *totals)
    return launcher.launch(
        *(REDUCTIONS, "batch_norm_backward_finish", (blocks,), finish),
        threads=threads,
        shared_bytes=2 * SLOT_BYTES,
        moved=partials_read,
    )


def add_channel_totals(
    launcher: Launcher, op: ops.AccumulatingOp, partials: Partials, which: int, *targets: Tensor | None
) -> list[Launch]:
    """Returns the stage two that accumulates sum `which` and the next into one or two gradients, if either exists."""
    if not (sums := sum(map(bool, targets))):
        return []
    arguments = which, *map(gradient, (*targets, None)[:2]), grad_accumulator(op)
    return [stage_two(launcher, REDUCTIONS, "add_channel_totals", partials, *arguments, sums=sums)]


def stage_two(
    launcher: Launcher,
    module: Module | str,
    kernel: str,
    partials: Partials,
    *rest: Argument,
    sums: int,
    copies: int = 1,
) -> Launch:
    """Returns a launch with `copies` blocks for each Vec of channels, each of which totals `sums` of the partials."""
    assert partials.values
    return launcher.launch(
        module,
        kernel,
        (partials.channels // VEC_SIZE, copies),
        partials,
        *rest,
        threads=partials.threads,
        shared_bytes=2 * SLOT_BYTES,
        moved={partials.values: 4 * sums * copies * partials.parts * partials.channels},
    )
