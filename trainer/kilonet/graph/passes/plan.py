"""Runs the passes, and gives every activation and activation gradient an offset in one arena, by its lifetime."""

import bisect
from collections.abc import Callable, Set
from dataclasses import dataclass

from kilonet.graph.graph import Graph
from kilonet.graph.ops import GRADIENT_SCALE, Op
from kilonet.graph.passes.backward import with_backward
from kilonet.graph.passes.fixed_point import with_fixed_point
from kilonet.graph.passes.fusion import ACTIVATIONS, LATE_PASSES, TOKENS
from kilonet.graph.passes.fusion.pointwise import drop_unread_pre_activations, fuse_pointwise
from kilonet.graph.passes.fusion.sequence import OpSequence
from kilonet.graph.passes.fusion.tokens import take_tokens_early
from kilonet.graph.passes.residual_stream import with_float32_stream
from kilonet.graph.tensor import MemorySpace, Storage, Tensor, ceil_div, round_up

ALIGNMENT_BYTES = 256


@dataclass(frozen=True)
class Plan:
    """The ops of one pass in their final form, and the layout of its arena. It needs no device."""

    graph: Graph
    storage: Storage
    ops: list[Op]
    origins: list[Op]  # for each op, the graph's op that it is or comes from
    live_bytes: list[int]  # for each op, how much of the arena is in use
    offsets: dict[Tensor, int]
    arena_bytes: int


def make_plan(
    graph: Graph,
    storage: Storage,
    batch: int,
    fusions: Set[str],
    *,
    exact: bool = False,
    gradient_scale: float = GRADIENT_SCALE,
    reuse_buffers: bool = True,
    grouping: Callable[[OpSequence], None] | None = None,
) -> Plan:
    """Fuses a graph, differentiates it if it is for training, and plans its memory.

    `batch` is the number of images that the gradients are averaged over. `exact` accumulates them in fixed point,
    multiplied by `gradient_scale`. `grouping` is a backend's own pass over the fused ops.
    """
    sequence = _fused_ops(graph, storage, batch, fusions, gradient_scale if exact else None)
    if grouping:
        grouping(sequence)
    ops = sequence.ops()
    last_use = {tensor: index for index, op in enumerate(ops) for tensor in op.tensors().values()}
    kept = {*graph.inputs, *graph.outputs}
    arena, live_bytes = _Arena(), []
    sizes = {
        tensor: round_up(storage.nbytes(tensor), ALIGNMENT_BYTES)
        for tensor in (*graph.inputs, *last_use)
        if tensor.space is MemorySpace.ARENA
    }
    offsets = {tensor: arena.allocate(sizes[tensor]) for tensor in graph.inputs}
    for index, op in enumerate(ops):
        offsets |= {tensor: arena.allocate(sizes[tensor]) for tensor in op.outputs() if tensor in sizes}
        live_bytes.append(arena.size - sum(end - start for start, end in arena.gaps))
        for tensor in dict.fromkeys(op.tensors().values()):
            if reuse_buffers and tensor in sizes and tensor not in kept and last_use[tensor] == index:
                arena.free(offsets[tensor], sizes[tensor])
    return Plan(graph, storage, ops, list(map(sequence.origin, ops)), live_bytes, offsets, arena.size)


def _fused_ops(graph: Graph, storage: Storage, batch: int, fusions: Set[str], fixed_scale: float | None) -> OpSequence:
    traced = {op: op for op in graph.ops}
    if TOKENS in fusions:
        traced = take_tokens_early(traced)
    if ACTIVATIONS in fusions:
        traced = {fused: traced[op] for fused, op in fuse_pointwise(list(traced)).items()}
    if storage.operand != storage.floating:
        traced = with_float32_stream(traced)
    forward_of = {op: op for op in traced}
    if graph.training:
        forward_of = with_backward(list(traced), batch, graph.trainable)
    micro_batches = ceil_div(batch, graph.images.shape[0])
    ops = with_fixed_point(list(forward_of), micro_batches, fixed_scale) if fixed_scale else list(forward_of)
    sequence = OpSequence(zip(ops, (traced[forward] for forward in forward_of.values()), strict=True))
    drop_unread_pre_activations(sequence)
    for name, rewrite in LATE_PASSES.items():
        if name in fusions:
            rewrite(sequence)
    return sequence


class _Arena:
    """Best-fit allocation, which grows the arena only when no gap is large enough."""

    def __init__(self) -> None:
        self.size = 0
        self.gaps: list[tuple[int, int]] = []  # (start, end), sorted and never touching

    def allocate(self, nbytes: int) -> int:
        fitting = [(end - start, start, end) for start, end in self.gaps if end - start >= nbytes]
        if not fitting:
            start = self.gaps.pop()[0] if self.gaps and self.gaps[-1][1] == self.size else self.size
            self.size = start + nbytes
            return start
        _, start, end = min(fitting)
        self.gaps.remove((start, end))
        if start + nbytes < end:
            bisect.insort(self.gaps, (start + nbytes, end))
        return start

    def free(self, start: int, nbytes: int) -> None:
        end = start + nbytes
        index = bisect.bisect(self.gaps, (start, end))
        if index < len(self.gaps) and self.gaps[index][0] == end:
            end = self.gaps.pop(index)[1]
        if index > 0 and self.gaps[index - 1][1] == start:
            index -= 1
            start = self.gaps.pop(index)[0]
        self.gaps.insert(index, (start, end))
