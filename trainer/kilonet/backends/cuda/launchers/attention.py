"""Launchers for the attention kernels. See attention.cuh."""

from typing import NamedTuple

from kilonet.backends.convolution import gemm_flops
from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import BLOCK, VEC_SIZE, FastDivmod, Launcher, launches, scratch
from kilonet.graph.ops.attention import Attention, AttentionBackward, AttentionOp
from kilonet.graph.tensor import ceil_div, round_up

# A head's QueryTerms are padded to whole tiles of any kernel.
_TERMS_MULTIPLE = 64
_TERMS_BLOCK_QUERIES = BLOCK // 8


class _Variant(NamedTuple):
    """A kernel file with its constants, for one direction."""

    file: str
    head_width: int
    threads: int
    owned_rows: int
    shared_bytes: int
    resident_blocks: int

    @staticmethod
    def of(op: AttentionOp, launcher: Launcher) -> "_Variant":
        owned_tiles = 2 if isinstance(op, AttentionBackward) else 1
        if launcher.is_bf16 and op.head_width % VEC_SIZE == 0:  # cp.async copies 8 channels
            width = round_up(op.head_width, 16)
            streamed, row_bytes = 32 if width > 64 else 64, 2 * (width + VEC_SIZE)
            shared_bytes = owned_tiles * 64 * row_bytes + 2 * streamed * (2 * row_bytes + 8)
            return _Variant("attention_tensor_core.cu", width, 128, 64, shared_bytes, 2 if width > 64 else 3)
        width = round_up(op.head_width, 32)
        floats = (owned_tiles * 32 + 2 * 16) * (width + 4) + owned_tiles * 32 * 16
        return _Variant("attention_simt.cu", width, BLOCK, 32, 4 * floats, 2)


def _shape(op: AttentionOp, launcher: Launcher, head_blocks: int) -> tuple[tuple[int], Argument]:
    """Returns the grid with that many blocks for each head, and the AttentionShape struct."""
    channels = launcher.stored_channels(op.qkv), launcher.stored_channels(op.y)
    sizes = op.tokens, op.head_width, *channels, round_up(op.tokens, _TERMS_MULTIPLE)
    struct = *sizes, op.scale, FastDivmod.of(op.heads), FastDivmod.of(head_blocks)
    return (op.y.shape[0] * op.heads * head_blocks,), struct


def _launch(op: AttentionOp, launcher: Launcher, kernel: str, *arguments: Argument, kinds_of_block: int) -> Launch:
    variant = _Variant.of(op, launcher)
    module = launcher.module(variant.file, HEAD_WIDTH=variant.head_width, RESIDENT_BLOCKS=variant.resident_blocks)
    grid, shape = _shape(op, launcher, kinds_of_block * ceil_div(op.tokens, variant.owned_rows))
    threads, shared_bytes = variant.threads, variant.shared_bytes
    return launcher.launch(
        module, kernel, grid, *arguments, shape, threads=threads, shared_bytes=shared_bytes, flops=gemm_flops(op)
    )


@launches.register
def _forward(op: Attention, launcher: Launcher) -> list[Launch]:
    return [_launch(op, launcher, "attention_forward", op.qkv, op.y, op.log_sum_exp, kinds_of_block=1)]


@launches.register
def _backward(op: AttentionBackward, launcher: Launcher) -> list[Launch]:
    padded_tokens = round_up(op.tokens, _TERMS_MULTIPLE)
    terms = scratch(2 * op.y.shape[0] * op.heads * padded_tokens)
    grid, shape = _shape(op, launcher, padded_tokens // _TERMS_BLOCK_QUERIES)
    return [
        launcher.launch("attention_terms.cu", "attention_terms", grid, op.y, op.dy, op.log_sum_exp, terms, shape),
        _launch(op, launcher, "attention_backward", op.qkv, op.dy, terms, op.dqkv, kinds_of_block=2),
    ]
