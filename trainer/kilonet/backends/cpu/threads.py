"""Runs an op's work on a pool of threads.

The work is partitioned into tasks by the tensors' shapes alone, so results are bitwise identical for any number of
threads. A thread works through a task in cache-sized chunks.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.helper_thread import HelperThread
from kilonet.backends.cpu.native_calls import joined
from kilonet.graph.tensor import ceil_div

MAX_TASKS = 32
# About what L2 holds.
CHUNK_ELEMENTS = 1 << 17
# A smaller task takes less time than waking a thread.
_MIN_TASK_ELEMENTS = 1 << 17


def partition(extent: int, min_length: int, max_tasks: int = MAX_TASKS, multiple: int = 1) -> list[slice]:
    """Partitions range(extent) into near-equal tasks, each of which starts on a `multiple`.

    Their number is a power of two, so that common thread counts get equal work.
    """
    tasks = 1 << (min(max(extent // max(min_length, multiple), 1), max_tasks).bit_length() - 1)
    starts = (ceil_div(extent, multiple) * index // tasks * multiple for index in range(tasks))
    return [slice(start, end) for start, end in pairwise([*starts, extent])]


def partition_rows(rows: int, row_elements: int, multiple: int = 1) -> list[slice]:
    """Partitions rows into tasks, for a loop that does little with each element."""
    return partition(rows, _MIN_TASK_ELEMENTS // row_elements, multiple=multiple)


def split(span: slice, length: int) -> Iterator[slice]:
    """Splits a slice into slices of that length. The last may be shorter."""
    return (slice(start, min(start + length, span.stop)) for start in range(span.start, span.stop, length))


class Chunk(NamedTuple):
    task: int
    rows: slice
    next_rows: slice  # the rows that its thread takes next, if any


class Threads:
    """A pool of `count` threads, which includes the calling one. Task i always runs on thread i % count."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._helpers: list[HelperThread] = []  # started when an op first needs them

    def thread_of(self, task: int) -> int:
        return task % self.count

    def in_chunks(
        self, tasks: Sequence[slice], length: int, calls_for: Callable[[Chunk], list[Call]]
    ) -> list[list[Call]]:
        """Splits each task into chunks of that length, and returns each task's calls for `parallel`."""
        chunks = [list(split(rows, length)) for rows in tasks] + [[slice(0, 0)]] * self.count
        calls: list[list[Call]] = [[] for _ in tasks]
        for task, task_calls in enumerate(calls):
            for rows, next_rows in pairwise([*chunks[task], chunks[task + self.count][0]]):
                task_calls += calls_for(Chunk(task, rows, next_rows))
        return calls

    def parallel(self, tasks: Sequence[Sequence[Call]]) -> Call:
        """Returns one call that runs all the tasks and waits for them. A task's calls run in order, on one thread."""
        by_thread = (chain(*tasks[thread :: self.count]) for thread in range(max(min(self.count, len(tasks)), 1)))
        own, *shares = (partial(_run_in_order, list(joined(calls))) for calls in by_thread)
        self._helpers += [HelperThread() for _ in shares[len(self._helpers) :]]
        return partial(_run_together, own, list(zip(self._helpers, shares, strict=False))) if shares else own


def _run_together(own: Call, shares: Sequence[tuple[HelperThread, Call]]) -> None:
    outcomes = [helper.start(share) for helper, share in shares]
    try:
        own()
    finally:
        errors = [outcome.get() for outcome in outcomes]
    for error in filter(None, errors):
        raise error


def _run_in_order(calls: list[Call]) -> None:
    # A diverging run is reported by its loss, as on a GPU, and not by NumPy's warnings.
    with np.errstate(all="ignore"):
        for call in calls:
            call()
