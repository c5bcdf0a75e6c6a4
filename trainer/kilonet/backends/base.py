"""What the engine asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from kilonet.backends.stopwatches import Stopwatch
from kilonet.backends.target import Target
from kilonet.graph.ops import Op
from kilonet.graph.tensor import HostArray, Storage, Tensor

Array = TypeVar("Array")
Call = Callable[[], object]
Feed = Callable[[Sequence[HostArray]], None]
# Sleeps for a moment and returns True, or returns False if no other work could use the core.
Pause = Callable[[], bool]
Edit = Callable[[HostArray, Pause], None]


class Stream(Enum):
    """Work on one stream runs in the order given, and beside that of the others."""

    COMPUTE = auto()
    COPY = auto()
    NETWORK = auto()


class Handover(NamedTuple):
    """What one stream does after `acquire` follows what another did before the latest `release`."""

    release: Call
    acquire: Call


class Reader(NamedTuple):
    """Copies one array to the host, again and again, into the same memory.

    `start` queues a copy after all earlier work and does not wait. `result` waits for the latest copy and returns it.
    """

    start: Call
    result: Callable[[], HostArray]


class Limits(NamedTuple):
    flops_per_s: float
    bytes_per_s: float


def in_turn(calls: Iterable[Call]) -> Call:
    return partial(_call_each, tuple(calls))


def _call_each(calls: Iterable[Call]) -> None:
    for call in calls:
        call()


class Backend(ABC, Generic[Array]):
    """Memory and ops on one device. Work goes to COMPUTE unless said otherwise, and may end after the call returns."""

    target: Target
    description: str
    on_host: bool  # whether its arithmetic uses the cores that the loader needs too
    uses_host_memory = False
    queues_work: bool  # whether a call on COMPUTE returns before its work is done

    @property
    def storage(self) -> Storage:
        return self.target.storage

    @abstractmethod
    def environment(self) -> dict[str, str]:
        """The device's name as `--device` takes it, and the hardware and libraries on which its bits depend."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def zeros(self, nbytes: int) -> Array: ...

    @abstractmethod
    def view(self, block: Array, offset_bytes: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array: ...

    @abstractmethod
    def write(self, target: Array, values: HostArray) -> None:
        """Waits for all earlier work."""

    @abstractmethod
    def feeder(self, targets: Sequence[Array]) -> Feed:
        """A call that writes the arrays without waiting. The caller may change the values as soon as it returns."""

    @abstractmethod
    def read(self, source: Array) -> HostArray:
        """A copy, after all earlier work."""

    @abstractmethod
    def reader(self, source: Array) -> Reader:
        """Allocates host memory for repeated reads of the array, which are faster than `read` and need not wait."""

    @abstractmethod
    def host_editor(self, array: Array, edit: Edit) -> Call:
        """A call that lets host code, such as MPI, change the array in place as part of NETWORK."""

    @abstractmethod
    def handover(self, giver: Stream, taker: Stream) -> Handover: ...

    @abstractmethod
    def stopwatch(self) -> Stopwatch: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all streams."""

    @abstractmethod
    def prepare(self, ops: Sequence[Op]) -> None:
        """Does for many ops at once what makes binding them quick and their calls fast."""

    @abstractmethod
    def bind(self, op: Op, array_of: Callable[[Tensor], Array], stream: Stream = Stream.COMPUTE) -> list[Call]:
        """A call for each of the op's costs. All choosing and allocating happens here, and none in the calls."""

    @abstractmethod
    def replayable(self, calls: Sequence[Call]) -> Call:
        """One call that does what those bound ones do, at less cost to the host."""

    @abstractmethod
    def seconds_for_each(self, calls: Sequence[Call]) -> list[float]:
        """Runs bound calls in turn, and gives the device's time for each."""

    @abstractmethod
    def measure_limits(self) -> Limits:
        """The rates of arithmetic alone and of copying alone. A copy's bytes count as read and as written."""
