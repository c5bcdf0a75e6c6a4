"""A plan with its arena, bound to a device."""

from functools import partial
from typing import Any

from kilonet.backends.base import Call
from kilonet.graph.passes.buckets import cut_stages
from kilonet.graph.passes.plan import Plan
from kilonet.graph.tensor import MemorySpace, Tensor
from kilonet.runtime.buffers import Buffers
from kilonet.runtime.reduction import Reduction


class Program:
    """One pass of a network at one input shape, ready to run.

    `feed` copies in the values of the graph's inputs, and `run` makes the pass. Neither allocates.
    """

    def __init__(self, plan: Plan, buffers: Buffers, reduction: Reduction | None) -> None:
        self.plan, self._buffers, self._reduction = plan, buffers, reduction
        backend, storage = buffers.backend, plan.storage
        backend.prepare(plan.ops)  # first, so that the tuner can use the memory that the arena will take
        arena = backend.zeros(plan.arena_bytes)
        arrays = {
            tensor: backend.view(arena, offset, storage.shape(tensor), storage.dtype(tensor))
            for tensor, offset in plan.offsets.items()
        }
        # Not a method: calls keep it, and a cycle through the program would leave the arena to the garbage collector.
        self.array = partial(_array_of, arrays, buffers)
        self.calls = [backend.bind(op, self.array) for op in plan.ops]
        self.feed = backend.feeder([arrays[tensor] for tensor in plan.graph.inputs])
        stages = cut_stages(plan.ops, buffers.layout, reduction.buckets) if reduction else [slice(None)]
        self._stages = list(map(self._stage, stages))

    def run(self, *, is_final: bool = False) -> None:
        """Makes one pass. `is_final` says that this is the last one before the update, so the allreduce can start."""
        for bucket, stage in enumerate(self._stages):
            stage()
            if self._reduction:
                self._reduction.release(bucket, is_final=is_final)

    def _stage(self, ops: slice) -> Call:
        return self._buffers.backend.replayable([call for calls in self.calls[ops] for call in calls])


def _array_of(arena: dict[Tensor, Any], buffers: Buffers, tensor: Tensor) -> Any:
    return arena[tensor] if tensor.space is MemorySpace.ARENA else buffers.array(tensor)
