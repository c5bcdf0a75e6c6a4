"""Brings the next inputs to the device while it works on the last."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate

from kilonet.backends.base import Stream
from kilonet.backends.cuda.device import Device
from kilonet.backends.cuda.launch import DeviceArray
from kilonet.graph.passes.plan import ALIGNMENT_BYTES
from kilonet.graph.tensor import HostArray, round_up

# With two, the host fills one while the other is copied.
_PINNED_SLOTS = 2


class Feeder:
    """Values go from pinned memory to a landing buffer on COPY, and from there to their places on COMPUTE.

    So a graph's addresses never change. The host waits only once it is two feeds ahead of the device.
    """

    def __init__(self, device: Device, targets: Sequence[DeviceArray]) -> None:
        *offsets, size = accumulate((round_up(target.nbytes, ALIGNMENT_BYTES) for target in targets), initial=0)
        self._device, self._places = device, list(zip(targets, offsets, strict=True))
        self._landing, self._landing_is_free = device.allocate(size), device.event()
        self._slots = deque((device.allocate_pinned(size), device.event()) for _ in range(_PINNED_SLOTS))

    def __call__(self, values: Sequence[HostArray]) -> None:
        self._slots.rotate()
        pinned, has_landed = self._slots[0]
        has_landed.synchronize()
        for (target, offset), own in zip(self._places, values, strict=True):
            shaped_like(target, pinned[offset:])[...] = own
        self._landing_is_free.wait(Stream.COPY)
        self._device.upload(self._landing, pinned, Stream.COPY)
        has_landed.record(Stream.COPY)
        has_landed.wait(Stream.COMPUTE)
        for target, offset in self._places:
            self._device.copy(target, self._landing.view(offset, target.shape, target.dtype))
        self._landing_is_free.record(Stream.COMPUTE)


def shaped_like(array: DeviceArray, host_bytes: HostArray) -> HostArray:
    return host_bytes[: array.nbytes].view(array.dtype).reshape(array.shape)
