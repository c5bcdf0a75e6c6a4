"""Two-stage reductions over pixels: the structs of channel_reduce.cuh, and launchers for reductions.cu."""

from typing import NamedTuple

from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import (
    BLOCK,
    MAX_BLOCKS,
    VEC_SIZE,
    WARP,
    Launcher,
    grad_accumulator,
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


class Partials(NamedTuple):
    """The workspace of partial sums between the two stages, laid out as [sum][part][channel]."""

    values: Tensor | None
    parts: int
    channels: int
    part_pixels: int
    threads: int

    @staticmethod
    def of(sums: int, parts: int, channels: int, part_pixels: int) -> "Partials":
        values = scratch(sums * parts * channels) if sums else None
        return Partials(values, parts, channels, part_pixels, min(round_up(parts, WARP), BLOCK))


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
    arguments = op.moments, op.mean_sum, op.variance_sum, op.x.pixels, inverse_std, grad_accumulator(op)
    return stage_two(launcher, REDUCTIONS, "moments_finish", partials, *arguments, sums=2)


def finish_backward_sums(launcher: Launcher, op: ops.BatchNormBackwardSums, partials: Partials, which: int) -> Launch:
    """Returns stage two of batch norm's backward. `which` is the index of its sum of g (x - mean) in `partials`."""
    arguments = which, op.moments, op.means, op.dscale, op.dbias, op.divisor, grad_accumulator(op)
    return stage_two(launcher, REDUCTIONS, "batch_norm_backward_finish", partials, *arguments, sums=2)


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
        shared_bytes=sums * SLOT_BYTES,
        moved={partials.values: 4 * sums * copies * partials.parts * partials.channels},
    )
