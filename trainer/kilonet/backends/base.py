"""What the engine asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from kilonet.graph.ops import Op
from kilonet.graph.tensor import HostArray, Storage, Tensor

Array = TypeVar("Array")
Call = Callable[[], object]


class Backend(ABC, Generic[Array]):
    """Memory and ops on one device. Work runs in the order given, and may finish after the call returns."""

    storage: Storage
    description: str
    on_host: bool  # whether its arithmetic uses the cores that the loader needs too

    @abstractmethod
    def environment(self) -> dict[str, str]:
        """The device's name as `--device` takes it, and the hardware and libraries on which its bits depend."""

    @abstractmethod
    def zeros(self, nbytes: int) -> Array: ...

    @abstractmethod
    def view(self, block: Array, offset_bytes: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array: ...

    @abstractmethod
    def write(self, target: Array, values: HostArray) -> None:
        """The caller may change `values` as soon as this returns."""

    @abstractmethod
    def read(self, source: Array) -> HostArray:
        """A copy, after all earlier work."""

    @abstractmethod
    def reader(self, source: Array) -> Callable[[], HostArray]:
        """A call that reads as `read` does, but faster: each time, it overwrites the copy that it made before."""

    @abstractmethod
    def edit_on_host(self, array: Array, edit: Callable[[HostArray], None]) -> None:
        """Lets host code, such as an MPI library that knows nothing of GPUs, change the array in place."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def bind(self, op: Op, array_of: Callable[[Tensor], Array]) -> list[Call]:
        """Calls that run the op. All choosing and allocating happens here, and none in the calls."""
