"""Adds up the replicas' sums, a bucket at a time, beside the rest of backward."""

from collections.abc import Callable
from typing import Any

from kilonet.backends.base import Call, Stream, in_turn
from kilonet.graph.ops import Convert, flat_buffer
from kilonet.graph.passes.buckets import cut_buckets
from kilonet.graph.tensor import DType
from kilonet.runtime.buffers import Buffers

# Takes an array of the backend's, and gives a call that sums it over the ranks on NETWORK.
BindAllreduce = Callable[[Any], Call]


class Reduction:
    """Whatever writes to a bucket must then release it."""

    def __init__(self, buffers: Buffers, bind_allreduce: BindAllreduce, *, as_bf16: bool) -> None:
        self._buffers, self._bind_allreduce = buffers, bind_allreduce
        backend, layout = buffers.backend, buffers.layout
        self._narrow = buffers.allocate(flat_buffer("narrow", layout.size, DType.BF16)) if as_bf16 else None
        self.buckets = cut_buckets(layout)
        self._handovers = [backend.handover(Stream.COMPUTE, Stream.NETWORK) for _ in self.buckets]
        self._sends = [
            in_turn([ready.acquire, *self._exchange(bucket)])
            for ready, bucket in zip(self._handovers, self.buckets, strict=True)
        ]
        self._join = in_turn(backend.handover(Stream.NETWORK, Stream.COMPUTE))
        self._sent = 0
        self.release_all()

    def release(self, bucket: int, *, is_final: bool) -> None:
        """Where work is queued, sending can wait for `finish`: the device will not be far into the pass by then."""
        self._handovers[bucket].release()
        if is_final and not self._buffers.backend.queues_work:
            self._sends[bucket]()
            self._sent = bucket + 1

    def release_all(self) -> None:
        for ready in self._handovers:
            ready.release()

    def finish(self) -> None:
        """Later work on COMPUTE sees the sums of all ranks."""
        in_turn([*self._sends[self._sent :], self._join])()
        self._sent = 0

    def _exchange(self, bucket: range) -> list[Call]:
        buffers, size = self._buffers, self._buffers.layout.size
        if self._narrow is None:
            return [self._bind_allreduce(buffers.array(buffers.part(buffers.update.gradients, bucket)))]
        gradients = range(bucket.start, min(bucket.stop, size))
        wide, narrow = (buffers.part(buffer, gradients) for buffer in (buffers.update.gradients, self._narrow))
        calls = [
            *buffers.backend.bind(Convert(wide, narrow), buffers.array, Stream.NETWORK),
            self._bind_allreduce(buffers.array(narrow)),
            *buffers.backend.bind(Convert(narrow, wide), buffers.array, Stream.NETWORK),
        ]
        if bucket.stop > size:  # bf16 would leave the loss two digits
            calls.append(self._bind_allreduce(buffers.array(buffers.record.totals)))
        return calls
