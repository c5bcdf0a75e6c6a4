"""The thin interface between the launch code and what runs the kernels."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from kilonet.backends.base import Call, Stream
from kilonet.backends.cuda.launch import DeviceArray, Launch
from kilonet.backends.cuda.launchers.tiles import DeviceProperties
from kilonet.backends.cuda.sources import Module
from kilonet.graph.tensor import HostArray
from kilonet.host.cores import core_count


class Event(ABC):
    """A point in a stream. Waits are for the latest recording before them, and for nothing if there was none."""

    @abstractmethod
    def record(self, stream: Stream) -> None: ...

    @abstractmethod
    def wait(self, stream: Stream) -> None:
        """The stream's later work waits. The host does not."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def seconds_since(self, earlier: "Event") -> float:
        """Both must be timed, and have been waited for."""


class Device(ABC):
    """Everything but allocation is queued, on COMPUTE unless said otherwise, and has happened only after a wait."""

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
        """Bytes with any content."""

    @abstractmethod
    def allocate_pinned(self, nbytes: int) -> HostArray:
        """Host bytes that copies may use while the host goes on."""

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
        """The file of its code, from the cache if it is there. Any thread may call this."""

    @abstractmethod
    def bind(self, launch: Launch, stream: Stream = Stream.COMPUTE) -> Call:
        """Compiles the kernel if need be, and returns a call that queues it."""

    @abstractmethod
    def capture(self, calls: Sequence[Call]) -> Call:
        """Makes a graph of what the calls queue on COMPUTE, without running it. The result queues the graph."""

    @abstractmethod
    def event(self, *, timed: bool = False) -> Event: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all streams."""

    def compile_all(self, modules: Iterable[Module]) -> None:
        # Each rank of a node has an order of its own, so that they share the work and do not queue for one lock.
        shuffled = list(set(modules))
        random.Random().shuffle(shuffled)
        with ThreadPoolExecutor(core_count()) as pool:
            list(pool.map(self.compile, shuffled))

    def seconds_for_each(self, calls: Sequence[Call]) -> list[float]:
        events = [self.event(timed=True) for _ in range(len(calls) + 1)]
        events[0].record(Stream.COMPUTE)
        for call, event in zip(calls, events[1:], strict=True):
            call()
            event.record(Stream.COMPUTE)
        events[-1].synchronize()
        return [end.seconds_since(start) for start, end in pairwise(events)]
