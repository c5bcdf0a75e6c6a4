"""Launchers for layer_norm.cu."""

from typing import NamedTuple

from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import BLOCK, VEC_SIZE, WARP, Launcher, launches
from kilonet.backends.cuda.launchers.fused_pointwise import Fused, finish_channel_sum, fused_epilogue, fused_op
from kilonet.backends.cuda.launchers.reductions import SLOT_BYTES, STAGE_ONE_BLOCKS, Partials, add_channel_totals
from kilonet.backends.cuda.sources import Module
from kilonet.graph.ops.layer_norm import LayerNorm, LayerNormBackward
from kilonet.graph.tensor import DType, Tensor, ceil_div, round_up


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

    def module(self, launcher: Launcher, x: Tensor, fused: Fused) -> Module:
        is_float = x.dtype is DType.FLOAT and launcher.is_bf16
        defines = {"X_TYPE": "float" if is_float else "Operand", **fused.defines}
        # Backward needs about 168 registers in plain bf16 and more otherwise, which limits the blocks on an SM.
        is_plain = launcher.is_bf16 and not is_float and len(defines) == 1
        resident_blocks = 1 if self != _USUAL else 3 if is_plain else 2
        sizes = {"THREADS": self.threads, "VECS": self.vecs, "RESIDENT_BLOCKS": resident_blocks}
        return launcher.module("layer_norm.cu", **sizes, **defines)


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

    def launch(
        self, launcher: Launcher, kernel: str, x: Tensor, fused: Fused, *arguments: Argument, shared_bytes: int
    ) -> Launch:
        variant = _Variant.of(self.channels)
        module, grid = variant.module(launcher, x, fused), (self.blocks,)
        return launcher.launch(
            module, kernel, grid, *arguments, self, threads=variant.threads, shared_bytes=shared_bytes
        )


@launches.register
def _forward(op: LayerNorm, launcher: Launcher) -> list[Launch]:
    tiling = PixelTiling.of(launcher, op.x, max_blocks=op.x.pixels)
    residual = fused_op(launcher, op.residual)
    arguments = None if op.residual else op.x, residual.struct, op.scale, op.bias, op.y, float(op.epsilon)
    return [tiling.launch(launcher, "layer_norm_forward", op.x, residual, *arguments, shared_bytes=4 * BLOCK // WARP)]


@launches.register
def _backward(op: LayerNormBackward, launcher: Launcher) -> list[Launch]:
    tiling = PixelTiling.of(launcher, op.x, STAGE_ONE_BLOCKS)
    sums = 3 if op.epilogue and op.epilogue.channel_sum else 2 if op.dscale or op.dbias else 0
    partials = Partials.of(sums, tiling.blocks, tiling.stored_channels, tiling.part_pixels)
    epilogue = fused_epilogue(launcher, op.epilogue, op.dx)
    arguments = op.x, op.dy, op.scale, None if op.epilogue else op.dx, epilogue.struct, float(op.epsilon), partials
    first = tiling.launch(launcher, "layer_norm_backward", op.x, epilogue, *arguments, shared_bytes=SLOT_BYTES)
    return [
        first,
        *add_channel_totals(launcher, op, partials, 0, op.dscale, op.dbias),
        *finish_channel_sum(launcher, op.epilogue, partials, 2),
    ]
