"""Prefetches the next inputs to the device while it computes on the previous ones."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate

from kilonet.backends.base import DeviceImages, Images, Stream
from kilonet.backends.cuda.device import Device
from kilonet.backends.cuda.launch import DeviceArray
from kilonet.graph.passes.plan import ALIGNMENT_BYTES
from kilonet.graph.tensor import HostArray, round_up

# With two, the host fills one while the other is copied.
PINNED_SLOTS = 2


class Feeder:
    """Copies host arrays into fixed device arrays without blocking the host.

    Values go from pinned memory to a device staging buffer on the COPY stream, and from there to the targets on
    COMPUTE, so the addresses captured in a CUDA graph never change. The host blocks only when it is two calls ahead of
    the device.
    """

    def __init__(self, device: Device, targets: Sequence[DeviceArray]) -> None:
        # The first target is staged last, so that the upload can stop short of it if its value is on the device.
        *offsets, size = accumulate((round_up(target.nbytes, ALIGNMENT_BYTES) for target in targets[::-1]), initial=0)
        self._device, self._targets = device, list(zip(targets, offsets[::-1], strict=True))
        self._staging, self._staging_is_free = device.allocate(size), device.event()
        self._slots = deque((device.allocate_pinned(size), device.event()) for _ in range(PINNED_SLOTS))

    def __call__(self, values: Sequence[Images]) -> None:
        self._slots.rotate()
        pinned, uploaded = self._slots[0]
        uploaded.synchronize()
        staged = []
        for (target, offset), value in zip(self._targets, values, strict=True):
            if isinstance(value, DeviceImages):
                value.copy_to(target)
            else:
                shaped_like(target, pinned[offset:])[...] = value
                staged.append((target, offset))
        nbytes = max(offset + target.nbytes for target, offset in staged)
        self._staging_is_free.wait(Stream.COPY)
        self._device.upload(self._staging.view(0, (nbytes,), pinned.dtype), pinned[:nbytes], Stream.COPY)
        uploaded.record(Stream.COPY)
        uploaded.wait(Stream.COMPUTE)
        for target, offset in staged:
            self._device.copy(target, self._staging.view(offset, target.shape, target.dtype))
        self._staging_is_free.record(Stream.COMPUTE)


def shaped_like(array: DeviceArray, host_bytes: HostArray) -> HostArray:
    """Views the start of a flat uint8 host array with the shape and dtype of a device array."""
    return host_bytes[: array.nbytes].view(array.dtype).reshape(array.shape)
