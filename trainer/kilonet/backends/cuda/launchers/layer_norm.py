"""Launchers for layer_norm.cu."""

from typing import NamedTuple

from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import BLOCK, VEC_SIZE, WARP, Launcher, grad_accumulator, launches
from kilonet.backends.cuda.launchers.reductions import SLOT_BYTES, STAGE_ONE_BLOCKS, Partials, stage_two
from kilonet.backends.cuda.sources import Module
from kilonet.graph.ops.group_norm import GroupNormBackward
from kilonet.graph.ops.layer_norm import LayerNorm, LayerNormBackward
from kilonet.graph.tensor import Tensor, ceil_div, round_up


class _Variant(NamedTuple):
    """What layer_norm.cu is compiled for: a block's threads, and the Vecs that each holds of one pixel."""

    threads: int
    vecs: int

    @staticmethod
    def of(channels: int) -> "_Variant":
        """Past 10,240 channels backward runs out of registers, and spills."""
        if channels <= _USUAL.threads * _USUAL.vecs * VEC_SIZE:
            return _USUAL
        return _Variant(BLOCK, ceil_div(channels, BLOCK * VEC_SIZE))

    def module(self, launcher: Launcher) -> Module:
        # Backward needs about 168 registers in bf16 and more in float32, which limits the blocks on a multiprocessor.
        resident_blocks = 1 if self != _USUAL else 3 if launcher.is_bf16 else 2
        return launcher.module("layer_norm.cu", THREADS=self.threads, VECS=self.vecs, RESIDENT_BLOCKS=resident_blocks)


# Widths such as 96, 384 and 768 fill three Vecs, and powers of two fill two.
_USUAL = _Variant(threads=128, vecs=3)


class PixelTiling(NamedTuple):
    """How a kernel's blocks and threads cover the pixels. See layer_norm.cu."""

    pixels: int
    channels: int
    stored_channels: int
    lanes: int
    part_pixels: int

    @staticmethod
    def of(launcher: Launcher, x: Tensor, max_blocks: int) -> "PixelTiling":
        stored_channels, variant = launcher.stored_channels(x), _Variant.of(x.channels)
        lanes = 1 << (ceil_div(stored_channels, variant.vecs * VEC_SIZE) - 1).bit_length()
        part_pixels = round_up(ceil_div(x.pixels, max_blocks), variant.threads // lanes)
        return PixelTiling(x.pixels, x.channels, stored_channels, lanes, part_pixels)

    @property
    def blocks(self) -> int:
        return ceil_div(self.pixels, self.part_pixels)

    def launch(self, launcher: Launcher, kernel: str, *arguments: Argument, shared_bytes: int) -> Launch:
        variant = _Variant.of(self.channels)
        module, grid = variant.module(launcher), (self.blocks,)
        return launcher.launch(
            module, kernel, grid, *arguments, self, threads=variant.threads, shared_bytes=shared_bytes
        )


@launches.register
def _forward(op: LayerNorm, launcher: Launcher) -> list[Launch]:
    tiling = PixelTiling.of(launcher, op.x, max_blocks=op.x.pixels)
    arguments = op.x, op.scale, op.bias, op.y, float(op.epsilon)
    return [tiling.launch(launcher, "layer_norm_forward", *arguments, shared_bytes=4 * BLOCK // WARP)]


@launches.register
def _backward(op: LayerNormBackward, launcher: Launcher) -> list[Launch]:
    tiling = PixelTiling.of(launcher, op.x, STAGE_ONE_BLOCKS)
    partials = Partials.of(2 if op.dscale or op.dbias else 0, tiling.blocks, tiling.stored_channels, tiling.part_pixels)
    arguments = op.x, op.dy, op.scale, op.dx, float(op.epsilon), partials
    first = tiling.launch(launcher, "layer_norm_backward", *arguments, shared_bytes=SLOT_BYTES)
    return [first, *add_parameter_gradients(launcher, op, partials)]


def add_parameter_gradients(
    launcher: Launcher, op: LayerNormBackward | GroupNormBackward, partials: Partials
) -> list[Launch]:
    """Returns the stage two that accumulates dscale and dbias, if the op has either."""
    if not (sums := bool(op.dscale) + bool(op.dbias)):
        return []
    arguments = op.dscale, op.dbias, grad_accumulator(op)
    return [stage_two(launcher, _USUAL.module(launcher), "add_parameter_gradients", partials, *arguments, sums=sums)]
