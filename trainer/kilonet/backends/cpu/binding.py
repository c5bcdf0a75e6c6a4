"""What the code that binds an op to CPU loops works with."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, singledispatch
from typing import Any, overload

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.batch_norm_loops import Norm
from kilonet.backends.cpu.scratch import Scratch
from kilonet.backends.cpu.threads import CHUNK_ELEMENTS, Threads, cut_rows, steps
from kilonet.graph.ops import Normalization, Op
from kilonet.graph.tensor import HostArray, Tensor, ceil_div, round_up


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

    def by_chunks(
        self, shape: tuple[int, ...], calls_for: Callable[[int, slice], list[Call]], multiple: int = 1
    ) -> Call:
        """Shares out an array's first axis in pieces, and runs `calls_for(piece, rows)` on each chunk of one."""
        row_elements = math.prod(shape[1:])
        chunk_rows = round_up(ceil_div(CHUNK_ELEMENTS // 2, row_elements), multiple)
        pieces = enumerate(cut_rows(shape[0], row_elements, multiple))
        return self.threads.share(
            [[call for chunk in steps(own, chunk_rows) for call in calls_for(piece, chunk)] for piece, own in pieces]
        )

    def room(self, piece: int, rows: slice, like: Tensor) -> HostArray:
        """Scratch for those of its pixels."""
        return self.scratch.take(("out", self.threads.thread_of(piece)), rows.stop - rows.start, like.channels)

    def norm(self, norm: Normalization) -> Norm:
        above, below = self.reals(norm.slopes)
        return self.array(norm.moments), self.array(norm.scale), self.array(norm.bias), above, below

    def reals(self, values: tuple[float, ...]) -> tuple[Any, ...]:
        """Scalars in the arrays' precision; Python floats would make a float32 loop work in float64."""
        return tuple(self.real(value) for value in values)


def rows_of(arrays: list[HostArray | None], piece: slice) -> list[HostArray | None]:
    return [None if array is None else array[piece] for array in arrays]


@singledispatch
def bind(op: Op, binder: Binder) -> list[Call]:
    raise TypeError(f"the CPU backend has no {type(op).__name__}")
