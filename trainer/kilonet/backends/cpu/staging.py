"""Lets a float32 kernel work on bf16 arrays, through cache-sized copies in scratch memory."""

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.bf16 import PAIR, is_bf16, pair_of
from kilonet.backends.cpu.expression_loop import ExpressionLoop, copy
from kilonet.backends.cpu.scratch import Scratch
from kilonet.graph.expressions import constant, variable
from kilonet.graph.tensor import HostArray, ceil_div

_PAIR_ROWS = ExpressionLoop([pair_of(variable(0), variable(1))], 2)
_PAIR_WITH_ZEROS = ExpressionLoop([pair_of(variable(0), constant(0))], 1)


class Staging:
    """The copies for one chunk of work on one thread. Its methods return an array that is not bf16 as it is.

    Give the kernel's calls the arrays that they return, and then pass those calls to `around`.
    """

    def __init__(self, scratch: Scratch, thread: int | None) -> None:
        """`thread` is None for copies that all threads read."""
        self._scratch, self._thread, self._count = scratch, thread, 0
        self._before: list[Call] = []
        self._after: list[Call] = []

    def read(self, array: HostArray) -> HostArray:
        """The array widened to float32. One of its axes must be contiguous."""
        if not is_bf16(array.dtype):
            return array
        source, wide, in_given_order = self._float_copy(array)
        self._before.append(copy(source, wide))
        return in_given_order

    def written(self, array: HostArray) -> HostArray:
        """float32 memory for the kernel to fill, which is then rounded into the array."""
        if not is_bf16(array.dtype):
            return array
        target, wide, in_given_order = self._float_copy(array)
        self._after.append(copy(wide, target))
        return in_given_order

    def right_operand(self, matrix: HostArray, in_pairs: bool) -> HostArray:
        """A K by N matrix as a GEMM multiplies it: widened, or in pairs, which needs a copy unless K is contiguous."""
        if not in_pairs:
            return self.read(matrix)
        assert is_bf16(matrix.dtype)
        if matrix.strides[0] == matrix.itemsize:
            return matrix.T.view(PAIR).T
        (k, columns), whole = matrix.shape, len(matrix) // 2
        pairs = self._scratch.padded_rows(self._next_name(), ceil_div(k, 2), columns)[:, :columns]
        if whole:
            self._before.append(_PAIR_ROWS.call([matrix[: 2 * whole : 2], matrix[1::2]], [pairs[:whole]]))
        if k % 2:
            self._before.append(_PAIR_WITH_ZEROS.call([matrix[-1]], [pairs[-1]]))
        return pairs.view(PAIR)

    def left_operand(self, matrix: HostArray, in_pairs: bool) -> HostArray:
        """The same for an M by K matrix."""
        return self.right_operand(matrix.T, in_pairs).T

    def around(self, *calls: Call) -> list[Call]:
        """The calls, after those that copy what they read and before those that round what they write."""
        return [*self._before, *calls, *self._after]

    def _float_copy(self, array: HostArray) -> tuple[HostArray, HostArray, HostArray]:
        """The array and scratch memory with their axes in the order of memory, and the latter shaped as the array."""
        order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        ordered = array.transpose(order)
        wide = self._scratch.take(self._next_name(), *ordered.shape)
        in_given_order = wide.transpose(np.argsort(order))
        if ordered.flags.c_contiguous:
            return ordered.reshape(-1), wide.reshape(-1), in_given_order
        return ordered, wide, in_given_order

    def _next_name(self) -> object:
        self._count += 1
        return "staged", self._thread, self._count
