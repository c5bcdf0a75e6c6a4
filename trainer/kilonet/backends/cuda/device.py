"""The interface that a GPU and the emulator both implement: memory, streams, events, launches and CUDA graphs."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from kilonet.backends.base import Call, Stream
from kilonet.backends.cuda.launch import DeviceArray, Launch
from kilonet.backends.cuda.launchers.tiles import DeviceProperties
from kilonet.backends.cuda.sources import Module
from kilonet.graph.tensor import HostArray
from kilonet.host.resources import core_count


class Event(ABC):
    """A CUDA event, with the methods of `torch.cuda.Event`.

    A wait is for the latest `record` before it, and returns at once if the event was never recorded.
    """

    @abstractmethod
    def record(self, stream: Stream) -> None: ...

    @abstractmethod
    def wait(self, stream: Stream) -> None:
        """Makes the stream's later work wait for this event, without blocking the host (cudaStreamWaitEvent)."""

    @abstractmethod
    def synchronize(self) -> None:
        """Blocks the host until the work before this event has finished (cudaEventSynchronize)."""

    @abstractmethod
    def seconds_since(self, earlier: "Event") -> float:
        """Returns the device time between two events. Both must be timed events that have completed."""


class Device(ABC):
    """Something that compiles and runs kernels: one GPU, or the emulator.

    Allocation is immediate. Copies and launches are asynchronous: they are queued on a stream (COMPUTE by default), and
    their results are visible to the host only after it synchronises.
    """

    name: str
    capability: int  # 80 for sm_80
    properties: DeviceProperties
    is_emulated = False

    @abstractmethod
    def environment(self) -> dict[str, str]: ...

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> DeviceArray:
        """Allocates uninitialised device memory, as a flat uint8 array."""

    @abstractmethod
    def allocate_pinned(self, nbytes: int) -> HostArray:
        """Allocates page-locked host memory, which asynchronous copies need, as a flat uint8 array."""

    @abstractmethod
    def clear(self, target: DeviceArray) -> None: ...

    @abstractmethod
    def copy(self, target: DeviceArray, source: DeviceArray) -> None: ...

    @abstractmethod
    def upload(self, target: DeviceArray, pinned: HostArray, stream: Stream = Stream.COMPUTE) -> None: ...

    @abstractmethod
    def download(self, pinned: HostArray, source: DeviceArray, stream: Stream = Stream.COMPUTE) -> None: ...

    @abstractmethod
    def compile(self, module: Module) -> Path:
        """Returns the path of the module's compiled code, compiling it unless it is cached. Thread-safe."""

    @abstractmethod
    def bind(self, launch: Launch, stream: Stream = Stream.COMPUTE) -> Call:
        """Compiles the kernel if need be, and returns a call that queues it."""

    @abstractmethod
    def capture(self, calls: Sequence[Call]) -> Call:
        """Captures what the calls queue on COMPUTE as a CUDA graph, and returns a call that launches the graph."""

    @abstractmethod
    def event(self, *, timed: bool = False) -> Event: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all streams."""

    def compile_all(self, modules: Iterable[Module]) -> None:
        # Each rank of a node compiles in a different order, so that they share the work instead of waiting on one lock.
        shuffled = list(set(modules))
        random.Random().shuffle(shuffled)
        with self.compiling(shuffled):
            pass

    @contextmanager
    def compiling(self, modules: Iterable[Module]) -> Iterator[None]:
        """Compiles the modules in order while the block runs, and waits for them after it. An error drops the rest."""
        pool = ThreadPoolExecutor(core_count())
        try:
            files = pool.map(self.compile, dict.fromkeys(modules))
            yield
            list(files)
        finally:
            pool.shutdown(cancel_futures=True)

    def seconds_for_each(self, calls: Sequence[Call]) -> list[float]:
        """Runs the calls in order, and returns the device time of each."""
        events = [self.event(timed=True) for _ in range(len(calls) + 1)]
        events[0].record(Stream.COMPUTE)
        for call, event in zip(calls, events[1:], strict=True):
            call()
            event.record(Stream.COMPUTE)
        events[-1].synchronize()
        return [end.seconds_since(start) for start, end in pairwise(events)]
