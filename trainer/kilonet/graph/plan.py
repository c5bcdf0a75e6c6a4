"""Runs the passes and gives every short-lived tensor a place in one arena."""

import bisect
from dataclasses import dataclass

from kilonet.graph.backward import with_backward
from kilonet.graph.exact import with_exact_sums
from kilonet.graph.fusion import fuse
from kilonet.graph.graph import Graph
from kilonet.graph.ops import Op
from kilonet.graph.tensor import Home, Storage, Tensor, ceil_div, round_up

ALIGNMENT_BYTES = 256


@dataclass(frozen=True)
class Passes:
    """Each optimisation can be switched off, to test it or to rule it out."""

    fusion: bool = True
    buffer_reuse: bool = True


ALL_PASSES = Passes()


@dataclass(frozen=True)
class Plan:
    graph: Graph
    storage: Storage
    ops: list[Op]
    origins: list[Op]  # for each op, the forward op that it is or comes from
    offsets: dict[Tensor, int]
    arena_bytes: int

    @property
    def bytes_moved(self) -> int:
        """Each op reads its inputs and writes its outputs once. What it adds to is both read and written."""
        tensors = [tensor for op in self.ops for tensor in op.tensors().values()]
        return sum(self.storage.nbytes(tensor) * (2 if tensor.home is Home.SUMS else 1) for tensor in tensors)


def make_plan(graph: Graph, storage: Storage, batch: int, passes: Passes = ALL_PASSES, *, exact: bool = False) -> Plan:
    """`batch` is the number of images that a training graph's gradients are averaged over."""
    forward = fuse(graph.ops) if passes.fusion else graph.ops
    origins = with_backward(forward, batch) if graph.training else {op: op for op in forward}
    micro_batches = ceil_div(batch, graph.images.shape[0])
    ops = [with_exact_sums(op, micro_batches) if exact else op for op in origins]

    last_use = {tensor: index for index, op in enumerate(ops) for tensor in op.tensors().values()}
    kept = {*graph.inputs, *graph.outputs}
    arena = _Arena()
    sizes = {
        tensor: round_up(storage.nbytes(tensor), ALIGNMENT_BYTES)
        for tensor in (*graph.inputs, *last_use)
        if tensor.home is Home.ARENA
    }
    offsets = {tensor: arena.take(sizes[tensor]) for tensor in graph.inputs}
    for index, op in enumerate(ops):
        offsets |= {tensor: arena.take(sizes[tensor]) for tensor in op.outputs() if tensor in sizes}
        for tensor in dict.fromkeys(op.tensors().values()):
            if passes.buffer_reuse and tensor in sizes and tensor not in kept and last_use[tensor] == index:
                arena.give_back(offsets[tensor], sizes[tensor])
    return Plan(graph, storage, ops, list(origins.values()), offsets, arena.size)


class _Arena:
    """Best-fit allocation, which grows the arena only when no gap is large enough."""

    def __init__(self) -> None:
        self.size = 0
        self.gaps: list[tuple[int, int]] = []  # (start, end), sorted and never touching

    def take(self, nbytes: int) -> int:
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

    def give_back(self, start: int, nbytes: int) -> None:
        end = start + nbytes
        index = bisect.bisect(self.gaps, (start, end))
        if index < len(self.gaps) and self.gaps[index][0] == end:
            end = self.gaps.pop(index)[1]
        if index > 0 and self.gaps[index - 1][1] == start:
            index -= 1
            start = self.gaps.pop(index)[0]
        self.gaps.insert(index, (start, end))
