"""What the code that binds an op to CPU loops works with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, singledispatch
from typing import Any, TypeVar, cast, overload

import numba
import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.threads import Threads, cut_rows
from kilonet.graph.operation import Op
from kilonet.graph.tensor import HostArray, Tensor

Loop = TypeVar("Loop", bound=Callable[..., Any])


def compiled(loop: Loop) -> Loop:
    """numba's cache misses a change to a function in another file, so a loop calls only loops in its own."""
    return cast(Loop, numba.njit(cache=True, nogil=True, error_model="numpy")(loop))


class Scratch:
    """Memory that any op may use while it runs, by name."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        self._buffers: dict[object, HostArray] = {}

    def take(self, name: object, *shape: int) -> HostArray:
        size = int(np.prod(shape))
        if name not in self._buffers or self._buffers[name].size < size:
            # Calls bound earlier keep the old buffer. Doubling bounds that waste, and untouched pages cost nothing.
            self._buffers[name] = np.empty(2 * size, self._dtype)
        return self._buffers[name][:size].reshape(shape)


@dataclass(frozen=True)
class Binder:
    array: Callable[[Tensor], HostArray]
    threads: Threads
    scratch: Scratch
    real: type[np.floating[Any]]

    @overload
    def matrix(self, tensor: Tensor) -> HostArray: ...

    @overload
    def matrix(self, tensor: Tensor | None) -> HostArray | None: ...

    def matrix(self, tensor: Tensor | None) -> HostArray | None:
        """The tensor as pixels by channels."""
        return None if tensor is None else self.array(tensor).reshape(-1, tensor.channels)

    def by_rows(self, loop: Callable[..., object], arrays: list[HostArray | None], *shared: object) -> Call:
        """Runs `loop(*arrays, *shared)` in pieces, each on the same rows of all the arrays."""
        given = [array for array in arrays if array is not None]
        pieces = cut_rows(len(given[0]), max(array[0].size for array in given))
        return self.threads.share([[partial(loop, *rows_of(arrays, piece), *shared)] for piece in pieces])

    def reals(self, values: tuple[float, ...]) -> tuple[np.floating[Any], ...]:
        """Scalars in the arrays' precision; Python floats would make a float32 loop work in float64."""
        return tuple(self.real(value) for value in values)


def rows_of(arrays: list[HostArray | None], piece: slice) -> list[HostArray | None]:
    return [None if array is None else array[piece] for array in arrays]


@singledispatch
def bind(op: Op, binder: Binder) -> list[Call]:
    raise TypeError(f"the CPU backend has no {type(op).__name__}")
