"""Reports how far a long task has come, as log records that a handler can draw as a bar.

Each record has a `progress` attribute that holds a ProgressState. Most are DEBUG. About twice a minute one is INFO, so
a plain log gets an occasional line such as "packing: 40%".
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

logger = logging.getLogger(__name__)

_RECORD_EVERY_S = 0.1
_INFO_EVERY_S = 30.0

# Adds an amount to the work that is done.
Advance = Callable[[int], object]


class ProgressState(NamedTuple):
    """How far a task has come. Its last record has `has_ended`, whether or not it succeeded."""

    description: str
    done: int
    total: int | None  # None if it is not known
    has_ended: bool = False

    def __str__(self) -> str:
        amount = f"{self.done / self.total:.0%}" if self.total else f"{self.done:,}"
        return f"{self.description}: {amount}"


@contextmanager
def progress(description: str, total: int | None, *, shown: bool = True) -> Iterator[Advance]:
    """Reports the progress of the task in the block, unless `shown` is false, as on all ranks but one."""
    if not shown:
        yield lambda amount: None
        return
    task = _Task(ProgressState(description, 0, total))
    _report(logging.DEBUG, task.state)
    try:
        yield task.advance
    finally:
        _report(logging.DEBUG, task.state._replace(has_ended=True))


class _Task:
    def __init__(self, start: ProgressState) -> None:
        self._start, self._done = start, 0
        self._recorded_at = self._info_at = time.monotonic()

    @property
    def state(self) -> ProgressState:
        return self._start._replace(done=self._done)

    def advance(self, amount: int) -> None:
        self._done += amount
        now = time.monotonic()
        if now - self._info_at > _INFO_EVERY_S:
            self._info_at = self._recorded_at = now
            _report(logging.INFO, self.state)
        elif now - self._recorded_at > _RECORD_EVERY_S:
            self._recorded_at = now
            _report(logging.DEBUG, self.state)


def _report(level: int, state: ProgressState) -> None:
    logger.log(level, str(state), extra={"progress": state})
