"""The structs of channel_reduce.cuh, and the launches of reductions.cu that finish its sums."""

from typing import NamedTuple

from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import BLOCK, MAX_BLOCKS, VEC_SIZE, WARP, Launcher, grad_accumulator, scratch
from kilonet.graph import ops
from kilonet.graph.tensor import Tensor, ceil_div, round_up

SLOT_BYTES = 4 * BLOCK * VEC_SIZE
# Fewer blocks leave stage two fewer parts to add. These fill an H100 twice over.
STAGE_ONE_BLOCKS = 1056
# A thread fetches this many together.
_PIXELS_AHEAD = 4


class Partials(NamedTuple):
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
    pixels: int
    channels: int
    lanes: int
    part_pixels: int

    @staticmethod
    def of(launcher: Launcher, tensor: Tensor, max_blocks: int = MAX_BLOCKS, max_lanes: int = WARP) -> "ChannelTiling":
        channels = launcher.stored_channels(tensor)
        lanes = min(1 << (channels // VEC_SIZE - 1).bit_length(), max_lanes)
        down, most_parts = BLOCK // lanes, ceil_div(max_blocks, ceil_div(channels, lanes * VEC_SIZE))
        pixels_a_thread = round_up(ceil_div(tensor.pixels, most_parts * down), _PIXELS_AHEAD)
        return ChannelTiling(tensor.pixels, channels, lanes, down * pixels_a_thread)

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.pixels, self.part_pixels), ceil_div(self.channels, self.lanes * VEC_SIZE)

    def partials(self, sums: int) -> Partials:
        return Partials.of(sums, self.grid[0], self.channels, self.part_pixels)


def finish_moments(launcher: Launcher, op: ops.BatchMoments, partials: Partials) -> Launch:
    arguments = op.moments, op.mean_sum, op.variance_sum, op.x.pixels, op.epsilon, grad_accumulator(op)
    return _stage_two(launcher, "moments_finish", partials, arguments, sums=2)


def finish_backward_sums(launcher: Launcher, op: ops.BatchNormBackwardSums, partials: Partials, which: int) -> Launch:
    arguments = which, op.moments, op.means, op.dscale, op.dbias, op.divisor, grad_accumulator(op)
    return _stage_two(launcher, "batch_norm_backward_finish", partials, arguments, sums=2)


def add_channel_totals(launcher: Launcher, partials: Partials, target: Tensor, accumulate: Argument) -> Launch:
    """`target` has a row for each channel, and in it a place for each sum."""
    channels = launcher.storage.shape(target)[0]
    sums = launcher.storage.size(target) // channels
    return _stage_two(launcher, "add_channel_totals", partials, (target, channels, accumulate), sums=1, copies=sums)


def _stage_two(
    launcher: Launcher, kernel: str, partials: Partials, rest: tuple[Argument, ...], sums: int, copies: int = 1
) -> Launch:
    assert partials.values
    return launcher.launch(
        *("reductions.cu", kernel, (partials.channels // VEC_SIZE, copies), partials),
        *rest,
        threads=partials.threads,
        shared_bytes=sums * SLOT_BYTES,
        moved={partials.values: 4 * sums * copies * partials.parts * partials.channels},
    )
