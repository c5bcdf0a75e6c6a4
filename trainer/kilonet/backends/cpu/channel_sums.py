"""Sums over pixels for each channel. They are taken in float64, first within each task and then over the tasks."""

from collections.abc import Callable, Sequence

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.expression_loop import Total, clear
from kilonet.backends.cpu.threads import MAX_TASKS
from kilonet.graph.tensor import HostArray


class ChannelSums:
    """The partial sums of some `terms`. `use_totals` gets their totals at the end, as terms by channels.

    Reductions that run at the same time need different `slot`s.
    """

    def __init__(
        self,
        binder: Binder,
        channels: int,
        terms: Sequence[Total],
        use_totals: Callable[[HostArray], None],
        slot: int = 0,
    ) -> None:
        self._binder, self.terms, self._use_totals = binder, terms, use_totals
        self._sums = binder.scratch.take(("channel sums", slot), MAX_TASKS, len(terms), channels, dtype=np.float64)
        self._started: set[tuple[int, int]] = set()

    def of_task(self, task: int, channels: slice = slice(0, None)) -> tuple[list[Call], list[HostArray]]:
        """The calls that must come before the task's next chunk, and the task's sum of each term."""
        sums, is_new = self._sums[task, :, channels], (task, channels.start) not in self._started
        self._started.add((task, channels.start))
        return [clear(sums)] if is_new else [], list(sums)

    def finish(self) -> Call:
        """Returns the call that adds up the tasks' partial sums in order, and passes them to `use_totals`."""
        sums, use_totals = self._sums[: 1 + max(self._started)[0]], self._use_totals
        return self._binder.threads.parallel([[lambda: use_totals(sums.sum(axis=0))]])
