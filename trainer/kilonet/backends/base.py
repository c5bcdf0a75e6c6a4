"""The interface that the runtime needs from a backend."""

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
from kilonet.images.deferred import DeferredCrop


class DeviceImages(ABC):
    """N,H,W,3 uint8 images that an ImagePipeline is making on the device. They last until its next call."""

    dtype = np.dtype(np.uint8)

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def copy_to(self, target: Any) -> None:
        """Queues a copy into a device array, on COMPUTE."""

    @abstractmethod
    def to_host(self) -> HostArray:
        """Waits for the device, and returns a copy."""

    @abstractmethod
    def start_read(self) -> Callable[[], HostArray]:
        """Queues a copy to the host without waiting. Returns a function that waits for it and gives it."""


Images = HostArray | DeviceImages
# Starts the transforms of a crop's rows, which may be reused as soon as it returns. It gives a whole micro-batch, in
# which any images beyond those rows are arbitrary.
ImagePipeline = Callable[[DeferredCrop, HostArray], Images]
Array = TypeVar("Array")
# Work that is bound to its arguments.
Call = Callable[[], object]
# Copies one value into each of a fixed list of device arrays. Only the first may be on the device already.
Feed = Callable[[Sequence[Images]], None]
# Sleeps for a moment and returns True, or returns False if no other work could use the core.
Pause = Callable[[], bool]
# Host code that changes an array in place, and calls the Pause whenever it has to wait.
HostCallback = Callable[[HostArray, Pause], None]


class Stream(Enum):
    """A queue of work, as a CUDA stream is. Work on one stream runs in order, and concurrently with the others."""

    COMPUTE = auto()
    COPY = auto()  # transfers between the host and the device
    NETWORK = auto()  # allreduces


class StreamEvent(NamedTuple):
    """Orders two streams, as a CUDA event does.

    Work that the waiting stream queues after `wait` runs after all that the other queued before the latest `record`.
    """

    record: Call
    wait: Call


class Reader(NamedTuple):
    """Copies one array to the host, again and again, into the same memory.

    `start` queues a copy after all earlier work and does not wait. `result` waits for the latest copy and returns it.
    """

    start: Call
    result: Callable[[], HostArray]


class Limits(NamedTuple):
    """A device's measured peak arithmetic throughput and memory bandwidth."""

    flops_per_s: float
    bytes_per_s: float


def as_host_array(images: Images) -> HostArray:
    return images.to_host() if isinstance(images, DeviceImages) else images


def chain_calls(calls: Iterable[Call]) -> Call:
    """Returns one call that makes the given calls in order."""
    return partial(_call_each, tuple(calls))


def _call_each(calls: Iterable[Call]) -> None:
    for call in calls:
        call()


class Backend(ABC, Generic[Array]):
    """Memory and ops on one device. Work goes to COMPUTE by default, and may finish after the call returns."""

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
        """The device's name as `--device` takes it, and the hardware and libraries that its exact results depend on."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def zeros(self, nbytes: int) -> Array: ...

    @abstractmethod
    def view(self, block: Array, offset_bytes: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array: ...

    @abstractmethod
    def write(self, target: Array, values: HostArray) -> None:
        """Copies host values to the device, after waiting for all earlier work."""

    @abstractmethod
    def feeder(self, targets: Sequence[Array]) -> Feed:
        """Returns a function that writes the arrays without waiting. The values may be reused as soon as it returns."""

    def image_pipeline(self, micro_batch: int, crops: Sequence[DeferredCrop]) -> ImagePipeline | None:
        """Allocates a pipeline for crops no larger than these. Returns None if the backend has no image kernels."""
        return None

    @abstractmethod
    def read(self, source: Array) -> HostArray:
        """Returns a copy on the host, after waiting for all earlier work."""

    @abstractmethod
    def reader(self, source: Array) -> Reader:
        """Allocates host memory for repeated reads of the array, which are faster than `read` and need not wait."""

    @abstractmethod
    def host_callback(self, array: Array, edit: HostCallback) -> Call:
        """Returns a call that queues host code on NETWORK, such as an MPI allreduce, to change the array in place."""

    @abstractmethod
    def stream_event(self, recording: Stream, waiting: Stream) -> StreamEvent:
        """Returns an event that the first stream records and the second waits for."""

    @abstractmethod
    def stopwatch(self) -> Stopwatch: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all streams."""

    @abstractmethod
    def prepare(self, ops: Sequence[Op]) -> None:
        """Compiles and tunes the kernels of many ops at once, ahead of binding them."""

    @abstractmethod
    def bind(self, op: Op, array_of: Callable[[Tensor], Array], stream: Stream = Stream.COMPUTE) -> list[Call]:
        """Returns the calls that run an op, one for each entry of `target.costs(op)`.

        All choosing and allocating happens here, and none in the calls.
        """

    @abstractmethod
    def replayable(self, calls: Sequence[Call]) -> Call:
        """Returns one call that does what those bound calls do with less host overhead: on a GPU, a CUDA graph."""

    @abstractmethod
    def seconds_for_each(self, calls: Sequence[Call]) -> list[float]:
        """Runs bound calls in order, and returns the device time of each."""

    @abstractmethod
    def measure_limits(self) -> Limits:
        """Measures the throughput of arithmetic alone and of copying alone. Copied bytes count as read and written."""
