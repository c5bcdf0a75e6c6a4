"""Pointwise ops and their sums.

Neighbouring axes along which every tensor broadcasts alike are merged first, so that loops get long rows. Sums are
taken in float64, first within each task and then over the tasks in order.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import groupby

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.accumulation import accumulator
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.compiling import compiled, inlined, loop_call
from kilonet.backends.cpu.expression_loop import ExpressionLoop, Total, clear
from kilonet.backends.cpu.threads import MAX_TASKS, partition_rows
from kilonet.graph import ops
from kilonet.graph.tensor import HostArray, MemorySpace

# A larger sum is divided among the tasks, as a partial sum of all of it for each task would not stay in the cache.
_MAX_PARTIAL_ELEMENTS = 1 << 15


@bind.register
def _pointwise(op: ops.Pointwise, binder: Binder) -> list[Call]:
    shape, inputs, y = _merged_arrays(binder, op, op.y.nhwc)
    loop = ExpressionLoop([op.expression], len(inputs))
    axis = max(range(len(shape)), key=lambda axis: min(shape[axis], MAX_TASKS))
    tasks = partition_rows(shape[axis], y.size // shape[axis])
    calls = [[loop.call([_part(x, axis, span) for x in inputs], [_part(y, axis, span)])] for span in tasks]
    return [binder.threads.parallel(calls)]


@bind.register
def _pointwise_sum(op: ops.PointwiseSum, binder: Binder) -> list[Call]:
    shape, inputs, y = _merged_arrays(binder, op, op.shape)
    # The generated loop sums over rows by itself. For any other sum it stores the values first.
    sums_rows = len(shape) > 1 and y.shape[-2:] == (1, shape[-1])
    loop = (
        ExpressionLoop([], len(inputs), [Total(op.expression)])
        if sums_rows
        else ExpressionLoop([op.expression], len(inputs))
    )
    axis = next(axis for axis, extent in enumerate(y.shape) if extent > 1 or y.size <= _MAX_PARTIAL_ELEMENTS)
    row_elements, is_summed = math.prod(shape) // shape[axis], y.shape[axis] == 1
    tasks = partition_rows(shape[axis], row_elements)
    sums = binder.scratch.take(("channel sums", 0), len(tasks) if is_summed else 1, *y.shape, dtype=np.float64)

    def calls_for(task: int, span: slice) -> list[Call]:
        own_sums, parts = _part(sums[task if is_summed else 0], axis, span), [_part(x, axis, span) for x in inputs]
        calls: list[Call] = [clear(own_sums)] if not is_summed or span.start == tasks[task].start else []
        if sums_rows:
            return [*calls, loop.call(parts, [own_sums])]
        chunk_shape = *shape[:axis], span.stop - span.start, *shape[axis + 1 :]
        values = binder.scratch.take(("out", binder.threads.thread_of(task)), *chunk_shape)
        adding = loop_call(_add_to_sums, _four_dimensional(values), _four_dimensional(own_sums))
        return [*calls, loop.call(parts, [values]), adding]

    flat, is_gradient = y.reshape(-1), op.y.space is MemorySpace.GRADIENTS
    finish = accumulator(binder, op, flat) if is_gradient else partial(np.copyto, flat, casting="unsafe")
    adding = binder.by_chunks((shape[axis], row_elements), calls_for)
    return [adding, binder.threads.parallel([[lambda: finish(sums.sum(axis=0).reshape(-1))]])]


def _merged_arrays(
    binder: Binder, op: ops.Pointwise | ops.PointwiseSum, shape: tuple[int, ...]
) -> tuple[tuple[int, ...], list[HostArray], HostArray]:
    """The op's shape, its loop's inputs and y, all with their axes merged."""
    arrays = [_four_dimensional(binder.array(tensor)) for tensor in op.operands]
    if op.keys:
        arrays += binder.array(op.keys).reshape(-1, 1, 1, 1), _positions(shape[1:])
    arrays.append(_four_dimensional(binder.array(op.y)))
    long_axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    runs = [list(run) for _, run in groupby(long_axes, lambda axis: [x.shape[axis] > 1 for x in arrays])] or [[]]

    def merged(extents: Sequence[int]) -> tuple[int, ...]:
        return tuple(math.prod(extents[axis] for axis in run) for run in runs)

    *inputs, y = (array.reshape(merged(array.shape)) for array in arrays)
    return merged(shape), inputs, y


@lru_cache(16)
def _positions(image_shape: tuple[int, ...]) -> HostArray:
    return np.arange(math.prod(image_shape), dtype=np.uint32).reshape(1, *image_shape)


def _part(array: HostArray, axis: int, span: slice) -> HostArray:
    """That span along the axis, or the whole array if it broadcasts along it."""
    return array[(slice(None),) * axis + (span,)] if array.shape[axis] > 1 else array


def _four_dimensional(array: HostArray) -> HostArray:
    return array[(None,) * (4 - array.ndim)]


@compiled
def _add_to_sums(values: HostArray, sums: HostArray) -> None:
    """Adds the values to the float64 `sums`, over each axis on which those have an extent of 1."""
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            x, totals = values[i, j], sums[min(i, sums.shape[0] - 1), min(j, sums.shape[1] - 1)]
            if totals.shape[1] < x.shape[1]:
                for row in range(len(x)):
                    totals[min(row, len(totals) - 1), 0] += _sum_of(x[row])
                continue
            for row in range(len(x)):
                addend, total = x[row], totals[min(row, len(totals) - 1)]
                for c in range(len(total)):
                    total[c] += addend[c]


@inlined
def _sum_of(row: HostArray) -> float:
    """Keeps four running sums, as each addition to one must wait for the last."""
    p = q = r = s = 0.0
    in_fours = len(row) // 4 * 4
    for c in range(0, in_fours, 4):
        p, q, r, s = p + row[c], q + row[c + 1], r + row[c + 2], s + row[c + 3]
    for c in range(in_fours, len(row)):
        p += row[c]
    return (p + q) + (r + s)
