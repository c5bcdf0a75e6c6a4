"""Tensors as the graph describes them, and as a backend stores them."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

HostArray = NDArray[Any]


def bfloat16() -> np.dtype[Any]:
    """Returns the bfloat16 dtype, and registers its name with NumPy.

    The import is lazy because it can take most of a second, and few processes need it.
    """
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


class DType(Enum):
    """A tensor's logical dtype. A backend's `Storage` maps it to a NumPy dtype."""

    OPERAND = auto()  # activations, their gradients and convolution weights: bf16 under `precision=bf16`
    FLOAT = auto()  # whatever is accumulated or updated: float32, or float64 in the reference
    FIXED_POINT = auto()  # the int64 gradient buffer of `reduce=exact`
    BF16 = auto()  # gradients during the allreduce of `reduce=bf16`
    BYTE = auto()  # uint8
    INDEX = auto()  # int32
    KEY = auto()  # a uint64 RNG key


class MemorySpace(Enum):
    """Which allocation holds a tensor."""

    ARENA = auto()  # alive for part of one pass; ops overwrite it
    WEIGHTS = auto()  # a named slice of the flat buffer of weights and running statistics
    GRADIENTS = auto()  # a named slice of the flat buffer that is allreduced; ops add to it
    SCRATCH = auto()  # a backend's workspace, alive for one op


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor's description, without memory. Activations are N,H,W,C and convolution weights K,R,S,C."""

    name: str
    shape: tuple[int, ...]
    dtype: DType = DType.OPERAND
    space: MemorySpace = MemorySpace.ARENA
    channel_axes: tuple[int, ...] = field(default=(-1,))  # the axes that a backend may pad with zeros

    def like(self, name: str) -> "Tensor":
        """A new arena tensor with the same shape and dtype."""
        return Tensor(name, self.shape, self.dtype, MemorySpace.ARENA, self.channel_axes)

    def gradient(self) -> "Tensor":
        """The slice of the gradient buffer that accumulates this parameter's gradient, or this statistic's batch
        values.
        """
        return Tensor(self.name, self.shape, DType.FLOAT, MemorySpace.GRADIENTS, self.channel_axes)

    @property
    def channels(self) -> int:
        return self.shape[-1]

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def nhwc(self) -> tuple[int, ...]:
        """The shape with ones put before it up to four dimensions, as broadcasting sees it."""
        return (1,) * (4 - len(self.shape)) + self.shape

    def describe(self) -> str:
        """The shape for messages, such as (N, 7, 7, 512)."""
        has_batch = len(self.shape) == 4 and self.shape[0] > 1
        return f"(N, {', '.join(map(str, self.shape[1:]))})" if has_batch else str(self.shape)


@dataclass(frozen=True)
class Storage:
    """A backend's dtypes and padding. Channels are padded to a multiple, and every op keeps the padding at zero."""

    operand: np.dtype[Any]
    floating: np.dtype[Any]
    channel_multiple: int

    def dtype(self, tensor: Tensor) -> np.dtype[Any]:
        dtypes: dict[DType, np.dtype[Any]] = {
            DType.OPERAND: self.operand,
            DType.FLOAT: self.floating,
            DType.FIXED_POINT: np.dtype(np.int64),
            DType.BYTE: np.dtype(np.uint8),
            DType.INDEX: np.dtype(np.int32),
            DType.KEY: np.dtype(np.uint64),
        }
        return bfloat16() if tensor.dtype is DType.BF16 else dtypes[tensor.dtype]

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        shape = list(tensor.shape)
        for axis in tensor.channel_axes:
            shape[axis] = round_up(shape[axis], self.channel_multiple)
        return tuple(shape)

    def padded(self, values: HostArray, tensor: Tensor) -> HostArray:
        """The values as the tensor is stored."""
        stored = np.zeros(self.shape(tensor), self.dtype(tensor))
        unpadded(stored, tensor)[...] = values.reshape(tensor.shape)
        return stored

    def size(self, tensor: Tensor) -> int:
        return math.prod(self.shape(tensor))

    def nbytes(self, tensor: Tensor) -> int:
        return self.size(tensor) * self.dtype(tensor).itemsize


def host_storage(operand: DTypeLike) -> Storage:
    """The CPU's storage, which has no padding. What is not an operand has its dtype too, but float32 at least."""
    return Storage(np.dtype(operand), np.promote_types(operand, np.float32), channel_multiple=1)


def unpadded(stored: HostArray, tensor: Tensor) -> HostArray:
    """A view of the stored array without its padding."""
    return stored[tuple(slice(extent) for extent in tensor.shape)]


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
