"""The gradient of a convolution's bias, which is summed from the chunks of dy that its weight gradient reads."""

from kilonet.backends.base import Call
from kilonet.backends.cpu.accumulation import accumulator
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.channel_sums import ChannelSums
from kilonet.backends.cpu.expression_loop import ExpressionLoop, Total
from kilonet.graph.activations import X
from kilonet.graph.ops import ConvBackwardWeights
from kilonet.graph.tensor import HostArray

_TERMS = [Total(X)]
_SUM = ExpressionLoop([], 1, _TERMS)


class BiasGradient:
    """If the op has no `dbias`, each method returns no calls."""

    def __init__(self, binder: Binder, op: ConvBackwardWeights) -> None:
        self._binder, self._dy, self._sums = binder, binder.matrix(op.dy), None
        if op.dbias:
            self._sums = ChannelSums(binder, op.dy.channels, _TERMS, accumulator(binder, op, binder.array(op.dbias)))

    def add(self, task: int, dy: HostArray, first_filter: int = 0) -> list[Call]:
        """Returns the calls that add a chunk, whose columns are the filters from that one on."""
        if self._sums is None:
            return []
        starting, sums = self._sums.of_task(task, slice(first_filter, first_filter + dy.shape[1]))
        return [*starting, _SUM.call([dy], sums)]

    def finish(self) -> list[Call]:
        return [self._sums.finish()] if self._sums else []

    def as_separate_pass(self) -> list[Call]:
        if self._sums is None:
            return []
        adding = self._binder.by_chunks(self._dy.shape, lambda task, rows: self.add(task, self._dy[rows]))
        return [adding, self._sums.finish()]
