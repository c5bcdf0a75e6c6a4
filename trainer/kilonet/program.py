"""A plan with its arena, bound to a device."""

from typing import Any

from kilonet.backends.base import Call, in_turn
from kilonet.buffers import Buffers
from kilonet.graph.buckets import cut_stages
from kilonet.graph.plan import Plan
from kilonet.graph.tensor import Home, Tensor
from kilonet.reduction import Reduction


class Program:
    """`feed` takes values for the graph's inputs, and `run` makes one pass. Neither allocates."""

    def __init__(self, plan: Plan, buffers: Buffers, reduction: Reduction | None) -> None:
        self.plan, self._buffers = plan, buffers
        backend, storage = buffers.backend, plan.storage
        backend.prepare(plan.ops)  # first, so that the tuner can use the arena's room
        arena = backend.zeros(plan.arena_bytes)
        self._arrays = {
            tensor: backend.view(arena, offset, storage.shape(tensor), storage.dtype(tensor))
            for tensor, offset in plan.offsets.items()
        }
        self.calls = [backend.bind(op, self.array) for op in plan.ops]
        self.feed = backend.feeder([self._arrays[tensor] for tensor in plan.graph.inputs])
        if reduction:
            stages = map(self._stage, cut_stages(plan.ops, buffers.layout, reduction.buckets))
            self.run = in_turn(call for pair in zip(stages, reduction.releases, strict=True) for call in pair)
        else:
            self.run = self._stage(slice(None))

    def array(self, tensor: Tensor) -> Any:
        return self._arrays[tensor] if tensor.home is Home.ARENA else self._buffers.array(tensor)

    def _stage(self, ops: slice) -> Call:
        return self._buffers.backend.replayable([call for calls in self.calls[ops] for call in calls])
