"""Resizes and augments the loader's micro-batches on the device, beside the step before them."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kilonet.backends.base import Backend, Call, DeviceImages, Stream, chain_calls
from kilonet.backends.cuda.device import Device, Event
from kilonet.backends.cuda.feeder import PINNED_SLOTS
from kilonet.backends.cuda.launch import DeviceArray
from kilonet.backends.cuda.launchers.images import ImageMemory, image_launches, memory_sizes
from kilonet.graph.tensor import HostArray
from kilonet.images.deferred import DeferredCrop


def pipeline_bytes(micro_batch: int, crops: Sequence[DeferredCrop]) -> int:
    """The device memory of a pipeline for those crops."""
    return sum(_buffer_sizes(micro_batch, crops))


def _buffer_sizes(micro_batch: int, crops: Sequence[DeferredCrop]) -> list[int]:
    return [max(sizes) for sizes in zip(*(memory_sizes(crop, micro_batch) for crop in crops), strict=True)]


class CudaImagePipeline:
    """Uploads deferred rows, and runs their kernels on the COPY stream. All its memory is allocated at the start."""

    def __init__(
        self, backend: Backend[DeviceArray], device: Device, micro_batch: int, crops: Sequence[DeferredCrop]
    ) -> None:
        """`crops` are the largest that it will get."""
        self._backend, self._device, self._micro_batch = backend, device, micro_batch
        self._memory = ImageMemory(*map(device.allocate, _buffer_sizes(micro_batch, crops)))
        nbytes = self._memory.collated.nbytes
        self._slots = deque((device.allocate_pinned(nbytes), device.event()) for _ in range(PINNED_SLOTS))
        self._ready, self._taken = device.event(), device.event()
        self._stages: dict[tuple[DeferredCrop, int], list[Call]] = {}
        for crop in crops:  # compiles now, and not within a step's stall limit
            self._stages_for(crop, micro_batch)

    def __call__(self, crop: DeferredCrop, rows: HostArray) -> DeviceImages:
        self._slots.rotate()
        pinned, uploaded = self._slots[0]
        uploaded.synchronize()
        nbytes = crop.collate(rows, pinned)
        self._device.upload(self._memory.collated.view(0, (nbytes,), pinned.dtype), pinned[:nbytes], Stream.COPY)
        uploaded.record(Stream.COPY)
        self._taken.wait(Stream.COPY)
        for stage in self._stages_for(crop, len(rows))[: 1 + rows["region"]["effects"].max()]:
            stage()
        self._ready.record(Stream.COPY)
        images = self._memory.images.view(0, (self._micro_batch, *crop.crop.shape), pinned.dtype)
        return CudaImages(images, self._backend, self._device, self._ready, self._taken)

    def _stages_for(self, crop: DeferredCrop, count: int) -> list[Call]:
        if (crop, count) not in self._stages:
            self._stages[crop, count] = [
                chain_calls(self._device.bind(launch, Stream.COPY) for launch in pair)
                for pair in image_launches(crop, count, self._memory)
            ]
        return self._stages[crop, count]


@dataclass(frozen=True)
class CudaImages(DeviceImages):
    array: DeviceArray
    backend: Backend[DeviceArray]
    device: Device
    ready: Event
    taken: Event  # after which the pipeline may overwrite the array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def copy_to(self, target: DeviceArray) -> None:
        self.ready.wait(Stream.COMPUTE)
        self.device.copy(target, self.array)
        self.taken.record(Stream.COMPUTE)

    def to_host(self) -> HostArray:
        self.ready.wait(Stream.COMPUTE)
        return self.backend.read(self.array)

    def start_read(self) -> Callable[[], HostArray]:
        reader = self.backend.reader(self.array)
        self.ready.wait(Stream.COMPUTE)
        reader.start()
        self.taken.record(Stream.COMPUTE)
        return reader.result
