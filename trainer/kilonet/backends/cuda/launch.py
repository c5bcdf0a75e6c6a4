"""Describes one kernel launch, and encodes its arguments as the bytes of kernel parameters."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kilonet.backends.cuda.sources import Module
from kilonet.graph.tensor import HostArray, Tensor


@dataclass(frozen=True)
class DeviceArray:
    """A contiguous array in device memory."""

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

    def view(self, offset_bytes: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> "DeviceArray":
        view = DeviceArray(self.address + offset_bytes, shape, dtype, self.owner)
        assert offset_bytes + view.nbytes <= self.nbytes
        return view


# A kernel argument. An int is passed as int32, a float as float32, and a tuple as a struct. The rest are pointers: None
# is null, and a Tensor stands for a DeviceArray until `Launch.resolved` replaces it.
Argument = Tensor | DeviceArray | None | int | float | np.uint32 | tuple[Any, ...]


@dataclass(frozen=True)
class Launch:
    """A kernel, its launch configuration and its arguments: kernel<<<grid, threads, shared_bytes>>>(*arguments)."""

    module: Module
    kernel: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    arguments: tuple[Argument, ...]
    bytes_moved: int = 0  # global memory traffic, for the cost accounting
    flops: int = 0  # the op's, in the one launch that has its products

    def tensors(self) -> list[Tensor]:
        return [field for field in fields_of(self.arguments) if isinstance(field, Tensor)]

    def arrays(self) -> list[DeviceArray]:
        return [field for field in fields_of(self.arguments) if isinstance(field, DeviceArray)]

    def resolved(self, array_of: Callable[[Tensor], Argument]) -> "Launch":
        """Returns this launch with each Tensor among its arguments replaced by `array_of(tensor)`."""
        return replace(self, arguments=tuple(_resolved(argument, array_of) for argument in self.arguments))


def _resolved(argument: Argument, array_of: Callable[[Tensor], Argument]) -> Argument:
    # Not a nested function: a recursive closure is a reference cycle, which would keep `array_of` and its arena alive.
    if isinstance(argument, tuple):
        return tuple(_resolved(field, array_of) for field in argument)
    return array_of(argument) if isinstance(argument, Tensor) else argument


def fields_of(struct: tuple[Argument, ...]) -> Iterator[Argument]:
    """Yields the scalars and pointers of a struct, flattening nested structs."""
    for field in struct:
        yield from fields_of(field) if isinstance(field, tuple) else (field,)


def encode(argument: Argument) -> HostArray:
    """Returns an array of size one that holds the argument in the C layout of a kernel parameter."""
    value, dtype = _typed(argument)
    return np.array([value], dtype)


def _typed(argument: Argument) -> tuple[object, np.dtype[Any]]:
    assert not isinstance(argument, Tensor)
    if isinstance(argument, tuple):
        values, dtypes = zip(*map(_typed, argument), strict=True)
        return values, np.dtype([("", dtype) for dtype in dtypes], align=True)
    if argument is None or isinstance(argument, DeviceArray):
        return argument.address if argument else 0, np.dtype(np.uint64)
    if isinstance(argument, np.uint32):
        return argument, argument.dtype
    return argument, np.dtype(np.float32 if isinstance(argument, float) else np.int32)
