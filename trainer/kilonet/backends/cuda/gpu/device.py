"""A GPU. CuPy gives memory, a stream and launches; its arrays are never used."""

from functools import partial
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from kilonet.backends.base import Call
from kilonet.backends.cuda.device import Device, DeviceArray, Launch, encode
from kilonet.backends.cuda.gpu.compiler import load_module
from kilonet.backends.cuda.gpu.discovery import Gpu, cuda_versions
from kilonet.backends.cuda.sources import Module
from kilonet.errors import InputError
from kilonet.graph.tensor import HostArray

_DEFAULT_SHARED_LIMIT_BYTES = 48 * 1024


class CupyDevice(Device):
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.name = f"cuda:{gpu.index}, {gpu.name}"
        self.capability = gpu.capability
        cupy.cuda.Device(gpu.index).use()
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._functions: dict[tuple[Module, str, int], Any] = {}

    def environment(self) -> dict[str, str]:
        return {"device": "cuda", "GPU": self.gpu.name, "NVRTC": cuda_versions().get("NVRTC", "none")}

    def allocate(self, nbytes: int) -> DeviceArray:
        try:
            # Not CuPy's pool: these blocks are few and last, and freed ones should go back to the driver.
            memory = cupy.cuda.Memory(nbytes)
        except runtime.CUDARuntimeError as error:
            if "cudaErrorMemoryAllocation" not in str(error):
                raise
            raise InputError(f"{self.name} has no room for {nbytes / 2**30:.1f} GiB more; lower micro_batch") from None
        return DeviceArray(memory.ptr, (nbytes,), np.dtype(np.uint8), memory)

    def allocate_pinned(self, nbytes: int) -> HostArray:
        # Not CuPy's pool, which rounds sizes up to a power of two.
        return np.frombuffer(cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(nbytes), 0), np.uint8, nbytes)

    def clear(self, target: DeviceArray) -> None:
        runtime.memsetAsync(target.address, 0, target.nbytes, self.stream.ptr)

    def upload(self, target: DeviceArray, pinned: HostArray) -> None:
        runtime.memcpyAsync(
            target.address, pinned.ctypes.data, target.nbytes, runtime.memcpyHostToDevice, self.stream.ptr
        )

    def download(self, pinned: HostArray, source: DeviceArray) -> None:
        runtime.memcpyAsync(
            pinned.ctypes.data, source.address, source.nbytes, runtime.memcpyDeviceToHost, self.stream.ptr
        )

    def bind(self, launch: Launch) -> Call:
        key = launch.module, launch.kernel, launch.shared_bytes
        if key not in self._functions:
            kernel = load_module(launch.module).get_function(launch.kernel)
            if launch.shared_bytes > _DEFAULT_SHARED_LIMIT_BYTES:
                kernel.max_dynamic_shared_size_bytes = launch.shared_bytes
            self._functions[key] = kernel
        # CuPy passes a NumPy array of size one by value.
        return partial(self._queue, self._functions[key], launch, tuple(map(encode, launch.arguments)))

    def record_event(self) -> Call:
        event = cupy.cuda.Event(block=True, disable_timing=True)  # sleeping leaves the core to the loader
        event.record(self.stream)
        wait: Call = event.synchronize
        return wait

    def _queue(self, kernel: Any, launch: Launch, arguments: tuple[HostArray, ...]) -> None:
        kernel(launch.grid, (launch.threads,), arguments, shared_mem=launch.shared_bytes, stream=self.stream)
