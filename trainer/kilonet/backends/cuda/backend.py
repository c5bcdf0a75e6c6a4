"""Implements `Backend` on a CUDA device: memory, copies through pinned host memory, and ops bound to launches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from kilonet.backends.base import Backend, Call, Feed, HostCallback, Limits, Reader, Stream, StreamEvent, chain_calls
from kilonet.backends.cuda.device import Device
from kilonet.backends.cuda.feeder import Feeder, shaped_like
from kilonet.backends.cuda.image_pipeline import CudaImagePipeline
from kilonet.backends.cuda.launch import DeviceArray, Launch
from kilonet.backends.cuda.launchers import bitwise_identical_tiles, launches_for
from kilonet.backends.cuda.launchers.overlap import members
from kilonet.backends.cuda.launchers.tiles import TensorCoreTile
from kilonet.backends.cuda.limits import measure_limits
from kilonet.backends.cuda.stopwatch import DeviceStopwatch
from kilonet.backends.cuda.target import cuda_target
from kilonet.backends.cuda.tuner import tune
from kilonet.config.recipe import Precision
from kilonet.errors import InputError
from kilonet.graph.ops import Op
from kilonet.graph.tensor import HostArray, MemorySpace, Tensor
from kilonet.images.deferred import DeferredCrop

TENSOR_CORE_CAPABILITY = 80


class CudaBackend(Backend[DeviceArray]):
    """Runs ops as CUDA kernels on a GPU or the emulator. Precision `auto` is bf16 from sm_80, and otherwise fp32."""

    queues_work = True

    def __init__(self, device: Device, precision: Precision = "auto") -> None:
        has_bf16 = device.capability >= TENSOR_CORE_CAPABILITY
        if precision == "bf16" and not has_bf16:
            raise InputError(f"precision: bf16 needs sm_80, and {device.name} is sm_{device.capability}; use fp32")
        if precision == "auto":
            precision = "bf16" if has_bf16 else "fp32"
        self.device = device
        self.on_host = device.is_emulated
        self.tunes = not device.is_emulated
        self.target = cuda_target(precision)
        self.description = f"{device.name} ({precision})"
        self.precision: Precision = precision
        self.tuned: WeakKeyDictionary[Op, TensorCoreTile] = WeakKeyDictionary()
        self._scratch: dict[str, DeviceArray] = {}
        self._staging = device.allocate_pinned(256)

    def environment(self) -> dict[str, str]:
        return self.device.environment() | {"precision": self.precision}

    def free_bytes(self) -> int:
        return self.device.free_bytes()

    def zeros(self, nbytes: int) -> DeviceArray:
        block = self.device.allocate(nbytes)
        self.device.clear(block)
        return block

    def view(self, block: DeviceArray, offset_bytes: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        return block.view(offset_bytes, shape, dtype)

    def write(self, target: DeviceArray, values: HostArray) -> None:
        pinned = self._staged(target)
        pinned[...] = values
        self.device.upload(target, pinned)
        self.synchronize()

    def feeder(self, targets: Sequence[DeviceArray]) -> Feed:
        return Feeder(self.device, targets)

    def image_pipeline(self, micro_batch: int, crops: Sequence[DeferredCrop]) -> CudaImagePipeline:
        return CudaImagePipeline(self, self.device, micro_batch, crops)

    def read(self, source: DeviceArray) -> HostArray:
        pinned = self._staged(source)
        self.device.download(pinned, source)
        self.synchronize()
        return pinned.copy()

    def reader(self, source: DeviceArray) -> Reader:
        pinned, copied = shaped_like(source, self.device.allocate_pinned(source.nbytes)), self.device.event()

        def result() -> HostArray:
            copied.synchronize()
            return pinned

        download = partial(self.device.download, pinned, source)
        return Reader(chain_calls([download, partial(copied.record, Stream.COMPUTE)]), result)

    def host_callback(self, array: DeviceArray, edit: HostCallback) -> Call:
        pinned, copied = shaped_like(array, self.device.allocate_pinned(array.nbytes)), self.device.event()
        return chain_calls(
            [
                partial(self.device.download, pinned, array, Stream.NETWORK),
                partial(copied.record, Stream.NETWORK),
                copied.synchronize,
                partial(edit, pinned, lambda: False),
                partial(self.device.upload, array, pinned, Stream.NETWORK),
            ]
        )

    def stream_event(self, recording: Stream, waiting: Stream) -> StreamEvent:
        event = self.device.event()
        return StreamEvent(partial(event.record, recording), partial(event.wait, waiting))

    def stopwatch(self) -> DeviceStopwatch:
        return DeviceStopwatch(self.device)

    def synchronize(self) -> None:
        self.device.synchronize()

    def prepare(self, ops: Sequence[Op]) -> None:
        launches = [launch for op in ops for launch in self.launches(op)]
        self.device.compile_all(launch.module for launch in launches)
        if self.tunes:
            self.tuned.update(tune(self.device, self.storage, [member for op in ops for member in members(op)]))
        scratch = [tensor for launch in launches for tensor in launch.tensors() if tensor.space is MemorySpace.SCRATCH]
        for tensor in sorted(scratch, key=self.storage.nbytes, reverse=True):
            self._take_scratch(tensor)

    def bind(self, op: Op, array_of: Callable[[Tensor], DeviceArray], stream: Stream = Stream.COMPUTE) -> list[Call]:
        def resolve(tensor: Tensor) -> DeviceArray:
            return self._take_scratch(tensor) if tensor.space is MemorySpace.SCRATCH else array_of(tensor)

        return [self.device.bind(launch.resolved(resolve), stream) for launch in self.launches(op)]

    def launches(self, op: Op) -> list[Launch]:
        """Returns the op's launches. A GEMM uses the tile that the tuner chose, or else this device's default."""
        tiles = {gemm: tile for gemm in members(op) if (tile := self.tuned.get(gemm) or self._default_tile(gemm))}
        return launches_for(op, self.storage, tiles)

    def replayable(self, calls: Sequence[Call]) -> Call:
        return self.device.capture(calls) if calls else chain_calls(())

    def seconds_for_each(self, calls: Sequence[Call]) -> list[float]:
        return self.device.seconds_for_each(calls)

    def measure_limits(self) -> Limits:
        return measure_limits(self.device, self.storage)

    def _default_tile(self, op: Op) -> TensorCoreTile | None:
        return next(iter(bitwise_identical_tiles(op, self.storage, self.device.properties)), None)

    def _take_scratch(self, tensor: Tensor) -> DeviceArray:
        """Returns a view of the block that all scratch of that name shares, growing the block if it is too small."""
        block, nbytes = self._scratch.get(tensor.name), self.storage.nbytes(tensor)
        if block is None or block.nbytes < nbytes:
            self.synchronize()
            block = self._scratch[tensor.name] = self.device.allocate(nbytes)  # earlier launches keep the old block
        return block.view(0, tensor.shape, self.storage.dtype(tensor))

    def _staged(self, like: DeviceArray) -> HostArray:
        """Returns a pinned host array with the shape and dtype of `like`, valid until the next call."""
        if self._staging.nbytes < like.nbytes:
            self._staging = self.device.allocate_pinned(like.nbytes)
        return shaped_like(like, self._staging)
