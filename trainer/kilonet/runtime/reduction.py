"""Allreduces the gradient buffer one bucket at a time, overlapped with the rest of backward."""

from collections.abc import Callable
from typing import Any

from kilonet.backends.base import Call, Stream, chain_calls
from kilonet.graph.ops import Convert, flat_buffer
from kilonet.graph.passes.buckets import cut_buckets
from kilonet.graph.tensor import DType
from kilonet.runtime.buffers import Buffers

# Takes a device array, and returns a call that sums it over the ranks on NETWORK.
BindAllreduce = Callable[[Any], Call]


class Reduction:
    """The bucketed allreduce of one replica. Whatever writes to a bucket must then `release` it."""

    def __init__(self, buffers: Buffers, bind_allreduce: BindAllreduce, *, as_bf16: bool) -> None:
        self._buffers, self._bind_allreduce = buffers, bind_allreduce
        backend, layout = buffers.backend, buffers.layout
        self._bf16_gradients = (
            buffers.allocate(flat_buffer("bf16_gradients", layout.size, DType.BF16)) if as_bf16 else None
        )
        self.buckets = cut_buckets(layout)
        self._ready_events = [backend.stream_event(Stream.COMPUTE, Stream.NETWORK) for _ in self.buckets]
        self._sends = [
            chain_calls([ready.wait, *self._allreduce_calls(bucket)])
            for ready, bucket in zip(self._ready_events, self.buckets, strict=True)
        ]
        self._join = chain_calls(backend.stream_event(Stream.NETWORK, Stream.COMPUTE))
        self._sent = 0
        self.release_all()

    def release(self, bucket: int, *, is_final: bool) -> None:
        """Marks a bucket as written by the work queued so far. After the final pass, its allreduce may start.

        A backend that queues its work leaves the launch to `finish`, as the device will not be far into the pass by
        then.
        """
        self._ready_events[bucket].record()
        if is_final and not self._buffers.backend.queues_work:
            self._sends[bucket]()
            self._sent = bucket + 1

    def release_all(self) -> None:
        for ready in self._ready_events:
            ready.record()

    def finish(self) -> None:
        """Starts the remaining allreduces. Later work on COMPUTE sees the gradients summed over all ranks."""
        chain_calls([*self._sends[self._sent :], self._join])()
        self._sent = 0

    def _allreduce_calls(self, bucket: range) -> list[Call]:
        buffers, size = self._buffers, self._buffers.layout.size
        if self._bf16_gradients is None:
            return [self._bind_allreduce(buffers.array(buffers.part(buffers.update.gradients, bucket)))]
        gradients = range(bucket.start, min(bucket.stop, size))
        full, rounded = (buffers.part(buffer, gradients) for buffer in (buffers.update.gradients, self._bf16_gradients))
        calls = [
            *buffers.backend.bind(Convert(full, rounded), buffers.array, Stream.NETWORK),
            self._bind_allreduce(buffers.array(rounded)),
            *buffers.backend.bind(Convert(rounded, full), buffers.array, Stream.NETWORK),
        ]
        if bucket.stop > size:  # the totals stay in float32, as bf16 would keep only two digits of the loss
            calls.append(self._bind_allreduce(buffers.array(buffers.record.totals)))
        return calls
