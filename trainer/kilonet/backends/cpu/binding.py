"""Binding turns an op into calls that take no arguments. All sizes, views and scratch memory are fixed at that time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, singledispatch
from typing import Any, overload

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.bf16 import is_bf16
from kilonet.backends.cpu.scratch import Scratch
from kilonet.backends.cpu.staging import Staging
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
    in_bf16: bool  # whether operands are stored so
    outputs: Sequence[Tensor]  # of the op

    @overload
    def matrix(self, tensor: Tensor) -> HostArray: ...

    @overload
    def matrix(self, tensor: Tensor | None) -> HostArray | None: ...

    def matrix(self, tensor: Tensor | None) -> HostArray | None:
        """The tensor's array as a matrix of pixels by channels."""
        return None if tensor is None else self.array(tensor).reshape(-1, tensor.channels)

    def by_rows(self, loop: Callable[..., object], arrays: Sequence[HostArray | None], *shared: object) -> Call:
        """Returns a call that runs `loop(*arrays, *shared)` in parallel, each task on its rows of every array.

        In place of a bf16 array, the loop gets a chunk of it as float32. It must fill those of the op's outputs.
        """
        given = [array for array in arrays if array is not None]
        shape = len(given[0]), max(array[0].size for array in given)
        if not any(is_bf16(array.dtype) for array in given):
            tasks = partition_rows(*shape)
            return self.threads.parallel([[partial(loop, *rows_of(arrays, task), *shared)] for task in tasks])
        outputs = list(map(self.array, self.outputs))

        def calls_for(task: int, rows: slice) -> list[Call]:
            staging = self.staging(task)

            def staged(chunk: HostArray) -> HostArray:
                is_output = any(np.may_share_memory(chunk, output) for output in outputs)
                return staging.written(chunk) if is_output else staging.read(chunk)

            chunks = [None if chunk is None else staged(chunk) for chunk in rows_of(arrays, rows)]
            return staging.around(partial(loop, *chunks, *shared))

        return self.by_chunks(shape, calls_for)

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

    def staging(self, task: int | None) -> Staging:
        """For one chunk of a task, or without a task for copies that all threads read."""
        return Staging(self.scratch, None if task is None else self.threads.thread_of(task))

    def float_chunk(self, task: int | None, output: HostArray) -> HostArray:
        """Where a kernel puts its sums for an epilogue to finish: in the output, or if that is bf16 in scratch."""
        if not is_bf16(output.dtype):
            return output
        return self.scratch.take(("chunk", None if task is None else self.threads.thread_of(task)), *output.shape)

    def scalars(self, values: tuple[float, ...]) -> tuple[Any, ...]:
        """Converts scalars to the arrays' dtype. Python floats would make a float32 loop compute in float64."""
        return tuple(self.float_type(value) for value in values)


def rows_of(arrays: Sequence[HostArray | None], task: slice) -> list[HostArray | None]:
    return [None if array is None else array[task] for array in arrays]


@singledispatch
def bind(op: Op, binder: Binder) -> list[Call]:
    """Returns the calls that run the op, in order. Each op's module registers a function for it."""
    raise TypeError(f"the CPU backend has no {type(op).__name__}")
