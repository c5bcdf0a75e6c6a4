"""Launchers for group_norm.cu."""

from typing import NamedTuple

from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import Launcher, launches, warp_grid
from kilonet.backends.cuda.launchers.reductions import (
    SLOT_BYTES,
    STAGE_ONE_BLOCKS,
    ChannelTiling,
    Partials,
    add_channel_totals,
)
from kilonet.graph.ops.group_norm import GroupNorm, GroupNormBackward
from kilonet.graph.tensor import Tensor, ceil_div


class _Images(NamedTuple):
    """Builds the three kinds of launch of one op, which share the tiling of an image and the partial sums."""

    launcher: Launcher
    x: Tensor
    groups: int
    tiling: ChannelTiling
    partials: Partials

    @staticmethod
    def of(launcher: Launcher, x: Tensor, groups: int) -> "_Images":
        images = x.shape[0]
        tiling = ChannelTiling.of(launcher, Tensor("image", x.shape[1:]), ceil_div(STAGE_ONE_BLOCKS, images))
        partials = Partials.of(2, images * tiling.grid[0], tiling.channels, tiling.part_pixels)
        return _Images(launcher, x, groups, tiling, partials)

    def sum_channels(self, kernel: str, *arguments: Argument) -> Launch:
        return self.cover(kernel, *arguments, self.partials, shared_bytes=2 * SLOT_BYTES)

    def merge_groups(self, kernel: str, *arguments: Argument) -> Launch:
        images, channels, partials = self.x.shape[0], self.x.channels, self.partials
        groups = images, self.groups, channels // self.groups, self.tiling.pixels, self.tiling.grid[0]
        assert partials.values
        moved = {partials.values: 4 * 2 * partials.parts * channels}
        grid = warp_grid(images * self.groups)
        return self.launcher.launch("group_norm.cu", kernel, grid, partials, *arguments, groups, moved=moved)

    def cover(self, kernel: str, *arguments: Argument, shared_bytes: int = 0) -> Launch:
        grid = *self.tiling.grid, self.x.shape[0]
        return self.launcher.launch("group_norm.cu", kernel, grid, *arguments, self.tiling, shared_bytes=shared_bytes)


@launches.register
def _forward(op: GroupNorm, launcher: Launcher) -> list[Launch]:
    images = _Images.of(launcher, op.x, op.groups)
    return [
        images.sum_channels("group_moments_partial", op.x),
        images.merge_groups("group_moments_finish", op.moments, float(op.epsilon)),
        images.cover("group_norm_forward", op.x, op.moments, op.scale, op.bias, op.y),
    ]


@launches.register
def _backward(op: GroupNormBackward, launcher: Launcher) -> list[Launch]:
    images = _Images.of(launcher, op.x, op.groups)
    return [
        images.sum_channels("group_means_partial", op.x, op.dy, op.moments),
        images.merge_groups("group_means_finish", op.scale, op.means),
        *add_channel_totals(launcher, op, images.partials, 0, op.dscale, op.dbias),
        images.cover("group_norm_backward", op.x, op.dy, op.moments, op.means, op.scale, op.dx),
    ]
