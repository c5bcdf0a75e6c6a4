"""Shows the library's log records on standard output and standard error, with progress bars on a terminal."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kilonet.host.formatting import printable
from kilonet.host.progress import ProgressState
from kilonet_workers.cli.terminal import complain, say, terminal_columns
from kilonet_workers.monitoring import TRAINING_LOGGER

if TYPE_CHECKING:  # rich is imported only for a terminal, so that the relay stays small
    from rich.progress import Progress, TaskID


@contextmanager
def logging_to_console() -> Iterator[None]:
    """Within the block, the training log goes to standard output and all other records to standard error."""
    handler = _ConsoleHandler()
    loggers = logging.getLogger("kilonet"), logging.getLogger("kilonet_workers")
    for logger in loggers:
        logger.setLevel(logging.DEBUG)
        logger.addHandler(handler)
        logger.propagate = False  # a script may have given the root logger a handler
    try:
        yield
    finally:
        for logger in loggers:
            logger.setLevel(logging.NOTSET)
            logger.removeHandler(handler)
            logger.propagate = True


class _ConsoleHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._training, self._notices = _TrainingOutput(), _Notices()

    def createLock(self) -> None:
        """There is none, so that the watchdog can give its last message while the main thread is stuck in a write."""
        self.lock = None

    def handle(self, record: logging.LogRecord) -> bool:
        output = self._training if record.name == TRAINING_LOGGER else self._notices
        state = getattr(record, "progress", None)
        if state and output.has_terminal():
            output.draw(state)
        elif record.levelno >= logging.INFO:
            prefix = "warning: " if record.levelno == logging.WARNING else ""
            output.write(prefix + record.getMessage(), record)
        return True


class _Notices:
    """Standard error, with a bar for each task that is in progress."""

    def __init__(self) -> None:
        self._bars: dict[str, tuple[Progress, TaskID]] = {}

    def has_terminal(self) -> bool:
        return bool(terminal_columns() or terminal_columns(sys.stderr))

    def write(self, line: str, record: logging.LogRecord) -> None:
        complain(line)

    def draw(self, state: ProgressState) -> None:
        if state.description not in self._bars:
            self._bars[state.description] = self._start_bar(state)
        bar, task = self._bars[state.description]
        bar.update(task, completed=state.done)
        if state.has_ended:
            del self._bars[state.description]
            bar.stop()

    def _start_bar(self, state: ProgressState) -> "tuple[Progress, TaskID]":
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

        bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            console=Console(file=sys.stderr, force_terminal=True, width=terminal_columns()),
            transient=True,
            redirect_stdout=False,
        )
        bar.start()
        return bar, bar.add_task(printable(state.description), total=state.total)


class _TrainingOutput:
    """Standard output. On a terminal, one progress bar replaces the line of each logged step."""

    def __init__(self) -> None:
        self._bar: Progress | None = None

    def has_terminal(self) -> bool:
        return bool(terminal_columns())

    def write(self, line: str, record: logging.LogRecord) -> None:
        if self._bar is None:
            say(line)
        elif not getattr(record, "is_step_line", False):
            self._bar.console.print(printable(line), markup=False, emoji=False, highlight=False, soft_wrap=True)

    def draw(self, state: ProgressState) -> None:
        bar = self._bar or self._start_bar(state)
        bar.update(bar.task_ids[0], completed=state.done, description=state.description, refresh=True)
        self._bar = bar
        if state.has_ended:
            self._bar = None
            bar.stop()

    def _start_bar(self, state: ProgressState) -> "Progress":
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        # No thread and no redirection, so that a debugger's prompt works.
        bar = Progress(
            BarColumn(10),
            TextColumn("{task.description}", markup=False),
            console=Console(force_terminal=True, width=terminal_columns()),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        bar.add_task(state.description, total=state.total, completed=state.done)
        bar.start()
        return bar
