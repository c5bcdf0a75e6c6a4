"""Binding turns an op into calls that take no arguments. All sizes, views and scratch memory are fixed at that time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, singledispatch
from typing import Any, overload

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.scratch import Scratch
from kilonet.backends.cpu.threads import CHUNK_ELEMENTS, Threads, partition_rows, split
from kilonet.graph.ops import Op
from kilonet.graph.tensor import HostArray, Tensor, ceil_div, round_up


@dataclass(frozen=True)
class Binder:
    """What an op's `bind` function works with: its tensors' arrays, the threads and the scratch memory."""

    array: Callable[[Tensor], HostArray]
    threads: Threads
    scratch: Scratch
    float_type: type[np.floating[Any]]

    @overload
    def matrix(self, tensor: Tensor) -> HostArray: ...

    @overload
    def matrix(self, tensor: Tensor | None) -> HostArray | None: ...

    def matrix(self, tensor: Tensor | None) -> HostArray | None:
        """The tensor's array as a matrix of pixels by channels."""
        return None if tensor is None else self.array(tensor).reshape(-1, tensor.channels)

    def by_rows(self, loop: Callable[..., object], arrays: Sequence[HostArray | None], *shared: object) -> Call:
        """Returns a call that runs `loop(*arrays, *shared)` in parallel, each task on its rows of every array."""
        given = [array for array in arrays if array is not None]
        tasks = partition_rows(len(given[0]), max(array[0].size for array in given))
        return self.threads.parallel([[partial(loop, *rows_of(arrays, task), *shared)] for task in tasks])

    def by_chunks(
        self, shape: tuple[int, ...], calls_for: Callable[[int, slice], list[Call]], multiple: int = 1
    ) -> Call:
        """Returns a call that runs `calls_for(task, rows)` for each cache-sized chunk of an array's first axis.

        The tasks run in parallel. Tasks and chunks start on a `multiple` of rows.
        """
        row_elements = math.prod(shape[1:])
        chunk_rows = round_up(ceil_div(CHUNK_ELEMENTS // 2, row_elements), multiple)
        tasks = enumerate(partition_rows(shape[0], row_elements, multiple))
        return self.threads.parallel(
            [[call for chunk in split(rows, chunk_rows) for call in calls_for(task, chunk)] for task, rows in tasks]
        )

    def workspace(self, task: int, rows: slice, like: Tensor) -> HostArray:
        """Scratch memory of the task's thread, shaped as those pixels of the tensor by its channels."""
        return self.scratch.take(("out", self.threads.thread_of(task)), rows.stop - rows.start, like.channels)

    def scalars(self, values: tuple[float, ...]) -> tuple[Any, ...]:
        """Converts scalars to the arrays' dtype. Python floats would make a float32 loop compute in float64."""
        return tuple(self.float_type(value) for value in values)


def rows_of(arrays: Sequence[HostArray | None], task: slice) -> list[HostArray | None]:
    return [None if array is None else array[task] for array in arrays]


@singledispatch
def bind(op: Op, binder: Binder) -> list[Call]:
    """Returns the calls that run the op, in order. Each op's module registers a function for it."""
    raise TypeError(f"the CPU backend has no {type(op).__name__}")
