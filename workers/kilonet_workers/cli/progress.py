"""Shows how far a long piece of work has come, on standard error: a bar on a terminal, and otherwise a rare line."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from kilonet_workers.cli.terminal import complain, printable, terminal_columns

_LINE_EVERY_S = 30.0

Advance = Callable[[int], object]


@contextmanager
def progress(description: str, total: int | None, *, shown: bool = True) -> Iterator[Advance]:
    if not shown:
        yield lambda amount: None
        return
    columns = terminal_columns()
    if not (columns or terminal_columns(sys.stderr)):
        yield _Lines(description, total).advance
        return
    with Progress(
        *(TextColumn("{task.description}", markup=False), BarColumn(20), TaskProgressColumn(), TimeRemainingColumn()),
        console=Console(file=sys.stderr, force_terminal=True, width=columns),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(description), total=total)
        yield lambda amount: bar.advance(task, amount)


class _Lines:
    def __init__(self, description: str, total: int | None) -> None:
        self._description, self._total, self._done = description, total, 0
        self._shown = time.monotonic()

    def advance(self, amount: int) -> None:
        self._done += amount
        if time.monotonic() - self._shown > _LINE_EVERY_S:
            self._shown = time.monotonic()
            done = f"{self._done / self._total:.0%}" if self._total else f"{self._done:,}"
            complain(f"{self._description}: {done}")
