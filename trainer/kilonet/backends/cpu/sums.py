"""Additions to the buffer that is allreduced, in real numbers or in fixed point."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.compiling import compiled
from kilonet.graph.ops import AccumulatingOp
from kilonet.graph.tensor import HostArray


def adder(binder: Binder, op: AccumulatingOp, sums: HostArray, first_column: int = 0) -> Callable[[HostArray], None]:
    """A function that adds a vector or a matrix to the contiguous `sums`, from that column on."""
    matrix = np.atleast_2d(sums)
    if op.overflow is None:
        return partial(_add_reals, matrix[:, first_column:])
    overflow = binder.array(op.overflow)

    def add(addend: HostArray) -> None:
        real = addend.dtype.type
        if not _add_fixed(matrix, first_column, np.atleast_2d(addend), real(op.fixed_scale), real(op.limit)):
            overflow[0] = 1

    return add


def add_partial_sums(binder: Binder, op: AccumulatingOp, partial_sums: HostArray, sums: HostArray) -> Call:
    """Adds up the matrices in order, and their total to the sums."""

    def calls_for(piece: int, rows: slice) -> list[Call]:
        add = adder(binder, op, sums[rows])
        return [partial(_add_to_first, partial_sums, rows.start, rows.stop), partial(add, partial_sums[0, rows])]

    return binder.by_chunks(partial_sums.swapaxes(0, 1).shape, calls_for)


@compiled
def _add_to_first(partial_sums: HostArray, first_row: int, end_row: int) -> None:
    for row in range(first_row, end_row):
        total = partial_sums[0, row]
        for piece in range(1, len(partial_sums)):
            own = partial_sums[piece, row]
            for column in range(len(total)):
                total[column] += own[column]


def _add_reals(sums: HostArray, addend: HostArray) -> None:
    sums[:, : addend.shape[-1]] += addend


@compiled
def _add_fixed(sums: HostArray, first_column: int, addend: HostArray, scale: float, limit: float) -> bool:
    """Whether every value was within the limit. The others count as zero."""
    outside, zero = 0, addend.dtype.type(0)
    for row in range(addend.shape[0]):
        target, values = sums[row, first_column:], addend[row]
        for column in range(len(values)):
            scaled = values[column] * scale
            fits = abs(scaled) < limit
            outside += not fits
            target[column] += np.int64(np.rint(scaled if fits else zero))
    return outside == 0
