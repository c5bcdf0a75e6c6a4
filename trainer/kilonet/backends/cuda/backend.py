"""Device memory, copies through pinned host memory, and the table of kernel launchers."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from kilonet.backends.base import Backend, Call
from kilonet.backends.cuda.device import Device, DeviceArray
from kilonet.backends.cuda.launchers import Launcher, launches
from kilonet.config.recipe import Precision
from kilonet.errors import InputError
from kilonet.graph.ops import Op
from kilonet.graph.tensor import Element, Home, HostArray, Storage, Tensor, bfloat16

TENSOR_CORE_CAPABILITY = 80
# With two, the host fills one while the device copies from the other.
_STAGING_DEPTH = 2


def cuda_storage(precision: Precision) -> Storage:
    operand = np.float32 if precision == "fp32" else bfloat16()
    return Storage(np.dtype(operand), np.dtype(np.float32), channel_multiple=8)


class CudaBackend(Backend[DeviceArray]):
    def __init__(self, device: Device, precision: Precision = "auto") -> None:
        has_bf16 = device.capability >= TENSOR_CORE_CAPABILITY
        if precision == "bf16" and not has_bf16:
            raise InputError(f"precision: bf16 needs sm_80, and {device.name} is sm_{device.capability}; use fp32")
        if precision == "auto":
            precision = "bf16" if has_bf16 else "fp32"
        self.device = device
        self.on_host = device.is_emulated
        self.storage = cuda_storage(precision)
        self.description = f"{device.name} ({precision})"
        self._precision = precision
        self._scratch = device.allocate(256)
        # By size: pinned buffers, oldest first, each with the wait for its last copy.
        self._staging: defaultdict[int, deque[tuple[HostArray, Call]]] = defaultdict(deque)

    def environment(self) -> dict[str, str]:
        return self.device.environment() | {"precision": self._precision}

    def zeros(self, nbytes: int) -> DeviceArray:
        block = self.device.allocate(nbytes)
        self.device.clear(block)
        return block

    def view(self, block: DeviceArray, offset_bytes: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        view = DeviceArray(block.address + offset_bytes, shape, dtype, block.owner)
        assert offset_bytes + view.nbytes <= block.nbytes
        return view

    def write(self, target: DeviceArray, values: HostArray) -> None:
        pinned = self._take_pinned(target)
        pinned[...] = values
        self._upload(target, pinned)

    def read(self, source: DeviceArray) -> HostArray:
        pinned = self._download(source)
        self._staging[source.nbytes].appendleft((pinned, lambda: None))
        return pinned.copy()

    def reader(self, source: DeviceArray) -> Callable[[], HostArray]:
        pinned = self.device.allocate_pinned(source.nbytes).view(source.dtype).reshape(source.shape)

        def read() -> HostArray:
            self.device.download(pinned, source)
            self.synchronize()
            return pinned

        return read

    def edit_on_host(self, array: DeviceArray, edit: Callable[[HostArray], None]) -> None:
        pinned = self._download(array)
        edit(pinned)
        self._upload(array, pinned)

    def synchronize(self) -> None:
        self.device.record_event()()

    def bind(self, op: Op, array_of: Callable[[Tensor], DeviceArray]) -> list[Call]:
        # An op without sums shares its modules with those that add exactly, which is the default.
        has_real_sums = any(t.home is Home.SUMS and t.element is Element.REAL for t in op.tensors().values())
        launcher = Launcher(array_of, self._take_scratch, self.storage, has_real_sums)
        return [self.device.bind(launch) for launch in launches(op, launcher)]

    def _take_scratch(self, floats: int) -> DeviceArray:
        if self._scratch.nbytes < 4 * floats:
            # Launches bound earlier keep the old block. Doubling bounds that waste.
            self.synchronize()
            self._scratch = self.device.allocate(max(4 * floats, 2 * self._scratch.nbytes))
        return replace(self._scratch, shape=(floats,), dtype=self.storage.real)

    def _take_pinned(self, like: DeviceArray) -> HostArray:
        slots = self._staging[like.nbytes]
        if len(slots) < _STAGING_DEPTH:
            pinned = self.device.allocate_pinned(like.nbytes)
        else:
            pinned, wait = slots.popleft()
            wait()
        return pinned.reshape(-1).view(like.dtype).reshape(like.shape)

    def _upload(self, target: DeviceArray, pinned: HostArray) -> None:
        self.device.upload(target, pinned)
        self._staging[target.nbytes].append((pinned, self.device.record_event()))

    def _download(self, source: DeviceArray) -> HostArray:
        pinned = self._take_pinned(source)
        self.device.download(pinned, source)
        self.synchronize()
        return pinned
