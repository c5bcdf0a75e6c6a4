"""Accumulates into the gradient buffer, in floating point or in 64-bit fixed point."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.compiling import compiled
from kilonet.graph.ops import AccumulatingOp
from kilonet.graph.tensor import HostArray


def accumulator(
    binder: Binder, op: AccumulatingOp, gradients: HostArray, first_column: int = 0
) -> Callable[[HostArray], None]:
    """Returns a function that adds a vector or a matrix to `gradients`, from that column on.

    `gradients` is a contiguous part of the gradient buffer. In fixed point, the function sets the op's overflow flag if
    a value is out of range.
    """
    matrix = np.atleast_2d(gradients)
    if op.overflow is None:
        return partial(_add_floats, matrix[:, first_column:])
    overflow = binder.array(op.overflow)

    def add(addend: HostArray) -> None:
        to_float = addend.dtype.type
        if not _add_fixed_point(
            matrix, first_column, np.atleast_2d(addend), to_float(op.fixed_scale), to_float(op.limit)
        ):
            overflow[0] = 1

    return add


def add_partial_sums(binder: Binder, op: AccumulatingOp, partial_sums: HostArray, gradients: HostArray) -> Call:
    """Returns a call that adds up the matrices of `partial_sums` in order, and accumulates their total."""

    def calls_for(task: int, rows: slice) -> list[Call]:
        add = accumulator(binder, op, gradients[rows])
        return [partial(_add_to_first, partial_sums, rows.start, rows.stop), partial(add, partial_sums[0, rows])]

    return binder.by_chunks(partial_sums.swapaxes(0, 1).shape, calls_for)


@compiled
def _add_to_first(partial_sums: HostArray, first_row: int, end_row: int) -> None:
    for row in range(first_row, end_row):
        total = partial_sums[0, row]
        for task in range(1, len(partial_sums)):
            addend = partial_sums[task, row]
            for column in range(len(total)):
                total[column] += addend[column]


def _add_floats(gradients: HostArray, addend: HostArray) -> None:
    gradients[:, : addend.shape[-1]] += addend


@compiled
def _add_fixed_point(gradients: HostArray, first_column: int, addend: HostArray, scale: float, limit: float) -> bool:
    """Adds round(addend * scale), and returns whether every value was within the limit. The others count as zero."""
    outside, zero = 0, addend.dtype.type(0)
    for row in range(addend.shape[0]):
        target, values = gradients[row, first_column:], addend[row]
        for column in range(len(values)):
            scaled = values[column] * scale
            fits = abs(scaled) < limit
            outside += not fits
            target[column] += np.int64(np.rint(scaled if fits else zero))
    return outside == 0
