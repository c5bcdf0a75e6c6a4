"""Adds up the replicas' sums, a bucket at a time, beside the rest of backward."""

from collections.abc import Callable
from typing import Any

from kilonet.backends.base import Call, Stream, in_turn
from kilonet.buffers import Buffers
from kilonet.graph.buckets import cut_buckets
from kilonet.graph.ops import Convert
from kilonet.graph.tensor import Element
from kilonet.graph.update import flat_buffer

# Takes an array of the backend's, and gives a call that sums it over the ranks on NETWORK.
BindAllreduce = Callable[[Any], Call]


class Reduction:
    """Whatever writes to a bucket must then call that bucket's release.

    The host queues a whole pass before the device is far into it. So although `run` is called after the last pass,
    each bucket leaves as soon as the device reaches its release.
    """

    def __init__(self, buffers: Buffers, bind_allreduce: BindAllreduce, *, as_bf16: bool) -> None:
        self._buffers, self._bind_allreduce = buffers, bind_allreduce
        backend, layout = buffers.backend, buffers.layout
        self._narrow = buffers.allocate(flat_buffer("narrow", layout.size, Element.BF16)) if as_bf16 else None
        self.buckets = cut_buckets(layout)
        self.releases: list[Call] = []
        calls: list[Call] = []
        for bucket in self.buckets:
            ready = backend.handover(Stream.COMPUTE, Stream.NETWORK)
            self.releases.append(ready.release)
            calls += [ready.acquire, *self._exchange(bucket)]
        self.run = in_turn([*calls, *backend.handover(Stream.NETWORK, Stream.COMPUTE)])
        in_turn(self.releases)()

    def _exchange(self, bucket: range) -> list[Call]:
        buffers, size = self._buffers, self._buffers.layout.size
        if self._narrow is None:
            return [self._bind_allreduce(buffers.array(buffers.part(buffers.update.sums, bucket)))]
        gradients = range(bucket.start, min(bucket.stop, size))
        wide, narrow = (buffers.part(buffer, gradients) for buffer in (buffers.update.sums, self._narrow))
        calls = [
            *buffers.backend.bind(Convert(wide, narrow), buffers.array, Stream.NETWORK),
            self._bind_allreduce(buffers.array(narrow)),
            *buffers.backend.bind(Convert(narrow, wide), buffers.array, Stream.NETWORK),
        ]
        if bucket.stop > size:  # bf16 would leave the loss two digits
            calls.append(self._bind_allreduce(buffers.array(buffers.record.totals)))
        return calls
