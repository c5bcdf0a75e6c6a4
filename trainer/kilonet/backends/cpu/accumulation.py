"""Accumulates into the gradient buffer, in floating point or in 64-bit fixed point."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.compiling import compiled, contiguous, strided_call
from kilonet.backends.cpu.threads import MAX_TASKS
from kilonet.graph.ops import AccumulatingOp, ConvBackwardWeights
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


class BiasGradient:
    """Sums chunks of a weight gradient's dy over their pixels, if the op has a bias's gradient too.

    Sums are in float64, first within each part and then over the parts in order.
    """

    def __init__(self, binder: Binder, op: ConvBackwardWeights) -> None:
        self._binder, self._op = binder, op
        self._sums = binder.scratch.take(("channel sums", 0), MAX_TASKS, 1, op.dy.channels, dtype=np.float64)
        self._started: set[tuple[int, int]] = set()

    def add(self, part: int, dy: HostArray, first_filter: int = 0) -> list[Call]:
        """Returns the calls that add a chunk, which has the filters from that one on. A part is one thread's."""
        if not self._op.dbias:
            return []
        sums, is_first = self._sums[part, 0, first_filter:], (part, first_filter) not in self._started
        self._started.add((part, first_filter))
        return [strided_call(_add_rows, dy, sums, is_first)]

    def finish(self) -> list[Call]:
        if not self._op.dbias:
            return []
        sums = self._sums[: 1 + max(self._started)[0]]
        return [add_partial_sums(self._binder, self._op, sums, self._binder.matrix(self._op.dbias))]

    def as_separate_pass(self) -> list[Call]:
        dy = self._binder.matrix(self._op.dy)
        if not self._op.dbias:
            return []
        return [self._binder.by_chunks(dy.shape, lambda task, rows: self.add(task, dy[rows])), *self.finish()]


@compiled
def _add_rows(values: HostArray, sums: HostArray, is_first: bool) -> None:
    """Adds the rows to the float64 `sums`, four at a time to save loads and stores."""
    total, in_fours = contiguous(sums), len(values) // 4 * 4
    for c in range(values.shape[1] if is_first else 0):
        total[c] = 0
    for row in range(0, in_fours, 4):
        p, q = contiguous(values[row]), contiguous(values[row + 1])
        r, s = contiguous(values[row + 2]), contiguous(values[row + 3])
        for c in range(len(p)):
            total[c] += (np.float64(p[c]) + q[c]) + (np.float64(r[c]) + s[c])
    for row in range(in_fours, len(values)):
        p = contiguous(values[row])
        for c in range(len(p)):
            total[c] += p[c]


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
