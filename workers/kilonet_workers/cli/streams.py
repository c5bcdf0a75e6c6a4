"""Standard output and error that may be closed, or whose reader may exit or hang, without ending a run."""

import atexit
import io
import os
import select
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from kilonet_workers.distributed.supervision import signals

# For a reader that takes nothing, such as a frozen ssh session or `less`.
_PATIENCE_S, _PATIENCE_AT_EXIT_S = 2.0, 10.0
_MAX_BACKLOG_BYTES = 1 << 22

_writers: dict[int, "_BackgroundWriter"] = {}
os.register_at_fork(after_in_child=_writers.clear)  # a child has none of their threads


def fill_closed_streams() -> None:
    """Opens /dev/null on any closed standard stream. Otherwise the next file would get its number and its output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
        name = ("stdin", "stdout", "stderr")[descriptor]
        stream = open(descriptor, "w" if descriptor else "r", encoding="utf-8", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    os.close(descriptor)


def outlive_readers() -> None:
    """From now on, what cannot be written to standard output or error is dropped."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if (stream := getattr(sys, name)) is getattr(sys, f"__{name}__"):
            _writers[descriptor] = _BackgroundWriter(descriptor)
            atexit.register(_drain, descriptor)
            file = _Dropping(descriptor, "w", closefd=False)
            setattr(sys, name, io.TextIOWrapper(file, stream.encoding, "backslashreplace", line_buffering=True))


def write_or_drop(descriptor: int, content: bytes) -> None:
    """Writes to descriptor 1 or 2. It never raises, and after `outlive_readers` never blocks for long."""
    if writer := _writers.get(descriptor):
        writer.write(content)
    else:
        _write(descriptor, content)


def _drain(descriptor: int) -> None:
    """Writes the backlog at exit. Threads stop then, so later output is written directly, unless the reader hangs."""
    if (writer := _writers.get(descriptor)) and writer.catch_up():
        del _writers[descriptor]


def _write(descriptor: int, content: bytes) -> None:
    with suppress(OSError):
        while content:
            try:
                content = content[os.write(descriptor, content) :]
            except BlockingIOError:
                select.select([], [descriptor], [])


class _BackgroundWriter:
    """Writes from a thread. The caller waits for that, except while the reader is behind."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._pieces = descriptor, SimpleQueue[tuple[bytes, threading.Event]]()
        self._given_bytes = self._written_bytes = 0
        self._last_written, self._is_behind = threading.Event(), False
        self._last_written.set()
        with signals.held():  # or the thread would take those that the main one holds
            threading.Thread(target=self._keep_writing, name="kilonet-output", daemon=True).start()

    def write(self, content: bytes) -> None:
        self._is_behind &= not self._last_written.is_set()
        if self._given_bytes - self._written_bytes < _MAX_BACKLOG_BYTES:
            self._given_bytes += len(content)
            self._last_written = written = threading.Event()
            self._pieces.put((content, written))
            self._is_behind = self._is_behind or not written.wait(_PATIENCE_S)

    def catch_up(self) -> bool:
        """Waits for as long as the reader takes any. Returns whether it has taken all."""
        before = self._written_bytes
        while not self._last_written.wait(_PATIENCE_AT_EXIT_S):
            if self._written_bytes == before:
                return False
            before = self._written_bytes
        return True

    def _keep_writing(self) -> None:
        while True:
            content, written = self._pieces.get()
            _write(self._descriptor, content)
            self._written_bytes += len(content)
            written.set()


class _Dropping(io.FileIO):
    def write(self, content: Any) -> int:
        write_or_drop(self.fileno(), bytes(content))
        return len(content)
