"""Builds the expressions of prologues and epilogues, which run on chunks of a matrix of pixels by channels.

Backward recomputes an activation's input, and a prologue recomputes an output that was not stored. Both must match the
forward pass bitwise, so all of them use `RowOperands.normalized`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise

from kilonet.backends.base import Call
from kilonet.backends.cpu.bf16 import is_bf16, rounded
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.channel_sums import ChannelSums
from kilonet.backends.cpu.expression_loop import ExpressionLoop, Total
from kilonet.graph.expressions import Expression, variable, where
from kilonet.graph.ops import ActivationGradient, BatchNorm, Epilogue, Normalization, NormBackward
from kilonet.graph.tensor import HostArray, Tensor

# The chunk that a loop is given. It may be in scratch memory.
CHUNK = variable(0)

# From a range of rows, their chunk and the arrays for their results, to the calls that compute those.
RowLoop = Callable[[slice, HostArray, Sequence[HostArray]], list[Call]]
# From a task, a range of rows and their chunk, to the calls that compute those.
Stage = Callable[[int, slice, HostArray], list[Call]]


class RowOperands:
    """Collects the arrays that a loop reads beside its chunk. Each method returns an expression of their values."""

    def __init__(self, binder: Binder, columns: int) -> None:
        self._binder, self._columns = binder, columns
        self._readers: list[Callable[[slice], HostArray]] = []  # each gives what a range of rows reads
        self._matrices: dict[Tensor, Expression] = {}
        self._image_rows: int | None = None  # if an operand has one row for each image, or the same for all

    def vector(self, values: HostArray) -> Expression:
        """An array with one value for each column."""
        return self._add(lambda rows: values)

    def matrix(self, tensor: Tensor) -> Expression:
        if tensor not in self._matrices:
            self._matrices[tensor] = self._add(self._binder.array(tensor).reshape(-1, self._columns).__getitem__)
        return self._matrices[tensor]

    def broadcast(self, tensor: Tensor, like: Tensor) -> Expression:
        """A tensor that broadcasts to the shape of `like`, whose pixels are the rows. It has both sides or neither."""
        values, area = self._binder.matrix(tensor), like.pixels // like.nhwc[0]
        if len(values) == 1:
            return self.vector(values)
        if len(values) == like.pixels:
            return self._add(values.__getitem__)
        self._image_rows = area
        if tensor.nhwc[0] > 1:
            return self._add(lambda rows: values[rows.start // area])
        return self._add(lambda rows: values[rows.start % area :][: rows.stop - rows.start])

    def times_image_scale(self, values: Expression, op: BatchNorm | NormBackward) -> Expression:
        return values * self.broadcast(op.image_scale, op.x) if op.image_scale else values

    def as_operand(self, value: Expression) -> Expression:
        """The value as it would be read back from an activation, so that fusion does not change its rounding."""
        return rounded(value) if self._binder.in_bf16 else value

    def results(self, value: Expression, output: Tensor, epilogue: Epilogue | None) -> dict[Tensor, Expression]:
        """What an op whose own result is `value` stores in its output, and in the copies of its epilogue."""
        if epilogue is None:
            return {output: value}
        inputs = value, *(self.broadcast(operand, output) for operand in epilogue.operands)
        stored = zip((output, *epilogue.copies), epilogue.expressions, strict=True)
        return {tensor: expression(*inputs) for tensor, expression in stored}

    def normalized(self, x: Expression, norm: Normalization) -> Expression:
        """The batch norm of x, before its activation."""
        array = self._binder.array
        mean, inverse_std, scale, bias = map(self.vector, (*array(norm.moments), array(norm.scale), array(norm.bias)))
        return (x - mean) * (inverse_std * scale) + bias

    def prologue(self, x: Expression, norm: Normalization) -> Expression:
        """The output of a batch norm and its activation, which was not stored."""
        return self.as_operand(norm.activation.function(self.normalized(x, norm)))

    def slope(self, gradient: ActivationGradient, x: Tensor | None) -> Expression:
        """The factor by which that part multiplies dy. x is the batch norm's input."""
        if gradient.norm:
            assert x
            return gradient.slope(self.normalized(self.matrix(x), gradient.norm))
        if gradient.signs:
            is_positive = self._add(self._binder.matrix(gradient.signs).__getitem__)
            return where(is_positive, gradient.slope(1), gradient.slope(-1))
        return gradient.slope(self.matrix(gradient.saved)) if gradient.saved else gradient.slope

    def loop(self, *results: Expression, totals: Sequence[Total] = ()) -> RowLoop:
        """The loop's arrays are one for each result, and then one row for each total."""
        loop = ExpressionLoop(results, 1 + len(self._readers), totals)

        def calls_for(rows: slice, chunk: HostArray, outputs: Sequence[HostArray]) -> list[Call]:
            calls, stored, sums = [], outputs[: len(results)], outputs[len(results) :]
            for part in self._within_images(rows):
                local = slice(part.start - rows.start, part.stop - rows.start)
                inputs = chunk[local], *(read(part) for read in self._readers)
                calls.append(loop.call(inputs, [*(output[local] for output in stored), *sums]))
            return calls

        return calls_for

    def stages(
        self, chunked: Tensor, results: Mapping[Tensor, Expression], sums: Sequence[ChannelSums] = ()
    ) -> list[Stage]:
        """The loop that is given chunks of one tensor, stores the results that are new, and adds to the sums.

        There is none if that would do nothing. A chunk of bf16 is always new, as it may be a `float_chunk`.
        """
        unchanged = None if is_bf16(self._binder.array(chunked).dtype) else (chunked, CHUNK)
        stored = {tensor: result for tensor, result in results.items() if (tensor, result) != unchanged}
        if not (stored or sums):
            return []
        loop = self.loop(*stored.values(), totals=[term for own in sums for term in own.terms])
        arrays = [self._binder.array(tensor).reshape(-1, self._columns) for tensor in stored]

        def calls_for(task: int, rows: slice, chunk: HostArray) -> list[Call]:
            calls, outputs = list[Call](), [array[rows] for array in arrays]
            for starting, partial_sums in (own.of_task(task) for own in sums):
                calls, outputs = calls + starting, outputs + partial_sums
            return calls + loop(rows, chunk, outputs)

        return [calls_for]

    def _add(self, read: Callable[[slice], HostArray]) -> Expression:
        self._readers.append(read)
        return variable(len(self._readers))

    def _within_images(self, rows: slice) -> Iterator[slice]:
        length = self._image_rows
        borders = range((rows.start // length + 1) * length, rows.stop, length) if length else ()
        return (slice(*part) for part in pairwise((rows.start, *borders, rows.stop)))


def prologue_loop(binder: Binder, norm: Normalization) -> RowLoop:
    """The loop that applies a batch norm and its activation to a chunk."""
    operands = RowOperands(binder, norm.scale.channels)
    return operands.loop(operands.prologue(CHUNK, norm))
