"""Implements `Device` on the CPU. Queued work runs only when the host waits, so a missing wait gives stale data."""

import ctypes
import os
import platform
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from kilonet.backends.base import Call, Stream, chain_calls
from kilonet.backends.cuda.device import Device, Event
from kilonet.backends.cuda.emulator import build
from kilonet.backends.cuda.emulator.errors import KernelError
from kilonet.backends.cuda.emulator.kernels import BoundKernel, Counts
from kilonet.backends.cuda.emulator.streams import Clock, Streams, Work
from kilonet.backends.cuda.launch import DeviceArray, Launch
from kilonet.backends.cuda.launchers.tiles import DeviceProperties
from kilonet.backends.cuda.sources import Module
from kilonet.errors import InputError
from kilonet.graph.tensor import HostArray

_ALIGNMENT_BYTES = 256
# New memory is filled with this byte, which makes NaN in both bf16 and float32.
_POISON = 0xFF


class EmulatedDevice(Device):
    name = "cuda-emu"
    capability = 80
    properties = DeviceProperties(108, 164 * 1024, 163 * 1024, has_wgmma=True)  # otherwise an A100's
    is_emulated = True

    def __init__(self) -> None:
        if build.compiler_version() is None:
            raise InputError(f"--device cuda-emu needs g++. {build.INSTALL_HINT}")
        self.reverse = False  # if set, blocks, warps and lanes run from last to first
        self.counts: list[Counts] | None = None  # if a list, it gets each launch's Counts, which slows launches down
        self.memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.streams = Streams()
        self._load = cache(build.load_library)
        self._blocks: WeakValueDictionary[int, HostArray] = WeakValueDictionary()
        self._pinned: WeakValueDictionary[int, HostArray] = WeakValueDictionary()
        self._captured: list[Work] | None = None

    def environment(self) -> dict[str, str]:
        return {"device": self.name, "compiler": f"{build.compiler_version()} for {platform.machine()}"}

    def free_bytes(self) -> int:
        return self.memory_bytes - sum(block.nbytes for block in self._blocks.values())

    def allocate(self, nbytes: int) -> DeviceArray:
        self.refuse_in_capture("allocating")
        block = np.full(nbytes + 2 * _ALIGNMENT_BYTES, _POISON, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % _ALIGNMENT_BYTES
        self._blocks[address] = block
        return DeviceArray(address, (nbytes,), block.dtype, block)

    def allocate_pinned(self, nbytes: int) -> HostArray:
        self.refuse_in_capture("allocating")
        pinned = np.full(nbytes, _POISON, np.uint8)
        self._pinned[pinned.ctypes.data] = pinned
        return pinned

    def clear(self, target: DeviceArray) -> None:
        self._submit(Stream.COMPUTE, Work("a clear", lambda: ctypes.memset(target.address, 0, target.nbytes), [target]))

    def copy(self, target: DeviceArray, source: DeviceArray) -> None:
        assert target.nbytes == source.nbytes
        move = partial(ctypes.memmove, target.address, source.address, target.nbytes)
        self._submit(Stream.COMPUTE, Work("a copy", move, [target, source]))

    def upload(self, target: DeviceArray, pinned: HostArray, stream: Stream = Stream.COMPUTE) -> None:
        self._check_copy(pinned, target)
        work = Work("an upload", lambda: ctypes.memmove(target.address, pinned.ctypes.data, target.nbytes), [target])
        self._submit(stream, work)

    def download(self, pinned: HostArray, source: DeviceArray, stream: Stream = Stream.COMPUTE) -> None:
        self._check_copy(pinned, source)
        work = Work("a download", lambda: ctypes.memmove(pinned.ctypes.data, source.address, source.nbytes), [source])
        self._submit(stream, work)

    def compile(self, module: Module) -> Path:
        return build.library_file(module)

    def bind(self, launch: Launch, stream: Stream = Stream.COMPUTE) -> Call:
        self.refuse_in_capture("loading a kernel")
        if launch.shared_bytes > self.properties.max_block_shared_bytes:
            raise KernelError(f"{launch.kernel}: {launch.shared_bytes} bytes of shared memory are more than there are")
        kernel = BoundKernel(self._load(launch.module), launch)
        return partial(self._submit, stream, Work(launch.kernel, partial(self._run, kernel), kernel.arrays))

    def capture(self, calls: Sequence[Call]) -> Call:
        self.refuse_in_capture("another capture")
        graph = self._captured = list[Work]()
        try:
            chain_calls(calls)()
        finally:
            self._captured = None
        return partial(self._replay, graph)

    def event(self, *, timed: bool = False) -> Event:
        return _EmulatedEvent(self, timed)

    def synchronize(self) -> None:
        self.refuse_in_capture("a wait by the host")
        for stream in Stream:
            self.streams.run_until(self.streams.now(stream))

    def refuse_in_capture(self, what: str) -> None:
        """Raises during a graph capture, for a call that CUDA would reject or would run once and not record."""
        if self._captured is not None:
            raise KernelError(f"graph capture does not allow {what}")

    def _submit(self, stream: Stream, work: Work) -> None:
        if stream is Stream.COMPUTE and self._captured is not None:
            self._captured.append(work)
        else:
            self.refuse_in_capture("work on another stream")
            self.streams.submit(stream, work)

    def _replay(self, graph: list[Work]) -> None:
        self.refuse_in_capture("launching a graph")
        for work in graph:
            self.streams.submit(Stream.COMPUTE, work)

    def _run(self, kernel: BoundKernel) -> None:
        counts = kernel.run(reverse=self.reverse, counting=self.counts is not None)
        if self.counts is not None:
            self.counts.append(counts)

    def _check_copy(self, pinned: HostArray, array: DeviceArray) -> None:
        if pinned.ctypes.data not in self._pinned or pinned.nbytes != array.nbytes:
            raise KernelError(f"a copy of {array.nbytes} bytes needs as many bytes of pinned host memory")


class _EmulatedEvent(Event):
    def __init__(self, device: EmulatedDevice, timed: bool) -> None:
        self._device, self._timed, self._clock = device, timed, Clock()
        self._reached_at: float | None = None

    def record(self, stream: Stream) -> None:
        self._device.refuse_in_capture("an event")
        if self._timed:
            self._reached_at = None
            self._device.streams.submit(stream, Work("an event", partial(self._reach, stream)))
        self._clock = self._device.streams.now(stream)

    def wait(self, stream: Stream) -> None:
        self._device.refuse_in_capture("an event")
        self._device.streams.follow(stream, self._clock)

    def synchronize(self) -> None:
        self._device.refuse_in_capture("a wait by the host")
        self._device.streams.run_until(self._clock)

    def seconds_since(self, earlier: Event) -> float:
        assert isinstance(earlier, _EmulatedEvent)
        if self._reached_at is None or earlier._reached_at is None:
            raise KernelError("only timed events that have been reached have a time")
        return self._reached_at - earlier._reached_at

    def _reach(self, stream: Stream) -> None:
        self._reached_at = self._device.streams.reached_at[stream]
