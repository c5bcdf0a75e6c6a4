"""Implements `Device` on a GPU with CuPy's memory, streams, graphs and launches. CuPy's arrays are never used."""

import gc
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from kilonet.backends.base import Call, Stream, chain_calls
from kilonet.backends.cuda.device import Device, Event
from kilonet.backends.cuda.gpu.compiler import cubin_file
from kilonet.backends.cuda.gpu.discovery import Gpu, cuda_versions
from kilonet.backends.cuda.launch import DeviceArray, Launch, encode
from kilonet.backends.cuda.launchers.tiles import DeviceProperties
from kilonet.backends.cuda.sources import Module
from kilonet.errors import InputError
from kilonet.graph.tensor import HostArray
from kilonet.host.resources import available_bytes


class CupyEvent(Event):
    def __init__(self, streams: Mapping[Stream, Any], timed: bool) -> None:
        self._streams = streams
        # A blocking event sleeps instead of spinning, which leaves the core to the data loader.
        self._event = cupy.cuda.Event(block=True, disable_timing=not timed)

    def record(self, stream: Stream) -> None:
        self._event.record(self._streams[stream])

    def wait(self, stream: Stream) -> None:
        self._streams[stream].wait_event(self._event)

    def synchronize(self) -> None:
        self._event.synchronize()

    def seconds_since(self, earlier: Event) -> float:
        assert isinstance(earlier, CupyEvent)
        return float(cupy.cuda.get_elapsed_time(earlier._event, self._event)) / 1e3


class CupyDevice(Device):
    def __init__(self, gpu: Gpu) -> None:
        """Opens the GPU and makes it this thread's current device, which it must be whenever this is used."""
        self.gpu = gpu
        self.name = f"cuda:{gpu.index}, {gpu.name}"
        self.capability = gpu.capability
        sizes = runtime.getDeviceProperties(gpu.index)
        self.properties = DeviceProperties(
            sizes["multiProcessorCount"],
            sizes["sharedMemPerMultiprocessor"],
            sizes["sharedMemPerBlockOptin"],
            has_wgmma=gpu.capability == 90,
        )
        self._is_integrated = bool(sizes["integrated"])
        self.make_current()
        # A lower number is a higher priority. NCCL's blocks would otherwise queue behind a whole backward kernel.
        self.streams = {
            stream: cupy.cuda.Stream(non_blocking=True, priority=-1 if stream is Stream.NETWORK else 0)
            for stream in Stream
        }
        self._idle = self.event()
        self._load = cache(lambda module: cupy.RawModule(path=str(cubin_file(module, gpu.capability))))

    def make_current(self) -> None:
        runtime.setDevice(self.gpu.index)

    def environment(self) -> dict[str, str]:
        return {"device": "cuda", "GPU": self.gpu.name, "NVRTC": cuda_versions().get("NVRTC", "none")}

    def free_bytes(self) -> int:
        # An integrated GPU shares the host's memory, and CUDA counts the page cache there as used.
        return available_bytes() if self._is_integrated else int(runtime.memGetInfo()[0])

    def allocate(self, nbytes: int) -> DeviceArray:
        try:
            # Not CuPy's pool: these blocks are few and long-lived, and freed ones should go back to the driver.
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
        runtime.memsetAsync(target.address, 0, target.nbytes, self.streams[Stream.COMPUTE].ptr)

    def copy(self, target: DeviceArray, source: DeviceArray) -> None:
        self._copy(target.address, source.address, target.nbytes, runtime.memcpyDeviceToDevice, Stream.COMPUTE)

    def upload(self, target: DeviceArray, pinned: HostArray, stream: Stream = Stream.COMPUTE) -> None:
        self._copy(target.address, pinned.ctypes.data, target.nbytes, runtime.memcpyHostToDevice, stream)

    def download(self, pinned: HostArray, source: DeviceArray, stream: Stream = Stream.COMPUTE) -> None:
        self._copy(pinned.ctypes.data, source.address, source.nbytes, runtime.memcpyDeviceToHost, stream)

    def compile(self, module: Module) -> Path:
        return cubin_file(module, self.capability)

    def bind(self, launch: Launch, stream: Stream = Stream.COMPUTE) -> Call:
        kernel = self._load(launch.module).get_function(launch.kernel)
        # The limit belongs to the kernel, so it is never lowered: earlier launches may need more.
        if launch.shared_bytes > kernel.max_dynamic_shared_size_bytes:
            kernel.max_dynamic_shared_size_bytes = launch.shared_bytes
        # CuPy passes a NumPy array of size one by value.
        return partial(_queue, kernel, launch, tuple(map(encode, launch.arguments)), self.streams[stream])

    def capture(self, calls: Sequence[Call]) -> Call:
        stream, was_collecting = self.streams[Stream.COMPUTE], gc.isenabled()
        gc.disable()  # freeing memory waits for the device, which would break the capture
        stream.begin_capture()
        try:
            chain_calls(calls)()
        finally:
            graph = stream.end_capture()
            if was_collecting:
                gc.enable()
        return partial(_replay, graph, stream, tuple(calls))

    def event(self, *, timed: bool = False) -> Event:
        return CupyEvent(self.streams, timed)

    def synchronize(self) -> None:
        for stream in Stream:
            self._idle.record(stream)
            self._idle.synchronize()

    def _copy(self, target: int, source: int, nbytes: int, kind: int, stream: Stream) -> None:
        runtime.memcpyAsync(target, source, nbytes, kind, self.streams[stream].ptr)


def _queue(kernel: Any, launch: Launch, arguments: tuple[HostArray, ...], stream: Any) -> None:
    kernel(launch.grid, (launch.threads,), arguments, shared_mem=launch.shared_bytes, stream=stream)


def _replay(graph: Any, stream: Any, keeping_memory_alive: object) -> None:
    graph.launch(stream)
