"""The thin interface between the launch code and what runs the kernels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cuda.sources import Module
from kilonet.graph.tensor import HostArray


@dataclass(frozen=True)
class DeviceArray:
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object  # keeps the allocation alive

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


# An array or None is a pointer, an int an int32, a float a float32, and a tuple a struct of those scalars.
Argument = DeviceArray | None | int | float | np.uint32 | tuple[Any, ...]


@dataclass(frozen=True)
class Launch:
    module: Module
    kernel: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    arguments: tuple[Argument, ...]


def encode(argument: Argument) -> HostArray:
    """An array of size one that holds the bytes of a kernel parameter."""
    if argument is None or isinstance(argument, DeviceArray):
        return np.array([argument.address if argument else 0], np.uint64)
    if isinstance(argument, tuple):
        fields = [encode(field) for field in _scalars(argument)]
        return np.frombuffer(
            b"".join(field.tobytes() for field in fields),
            [(f"f{index}", field.dtype) for index, field in enumerate(fields)],
        ).copy()
    if isinstance(argument, np.uint32):
        return np.array([argument])
    return np.array([argument], np.float32 if isinstance(argument, float) else np.int32)


def _scalars(struct: tuple[Any, ...]) -> Iterator[Any]:
    for field in struct:
        yield from _scalars(field) if isinstance(field, tuple) else (field,)


class Device(ABC):
    """One stream of work. Everything but allocation is queued, and has happened only after a wait."""

    name: str
    capability: int  # 80 for sm_80
    is_emulated = False

    @abstractmethod
    def environment(self) -> dict[str, str]: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> DeviceArray:
        """Bytes with any content."""

    @abstractmethod
    def allocate_pinned(self, nbytes: int) -> HostArray:
        """Host bytes that copies may use while the host goes on."""

    @abstractmethod
    def clear(self, target: DeviceArray) -> None: ...

    @abstractmethod
    def upload(self, target: DeviceArray, pinned: HostArray) -> None: ...

    @abstractmethod
    def download(self, pinned: HostArray, source: DeviceArray) -> None: ...

    @abstractmethod
    def bind(self, launch: Launch) -> Call:
        """Compiles the kernel if need be, and returns a call that queues it."""

    @abstractmethod
    def record_event(self) -> Call:
        """A call that waits for the work queued so far."""
