"""A thread that notices what the main one cannot while it computes or waits in MPI.

That is a second Ctrl-C, the death of the launcher, and the death of a child. It then ends this rank, and the launcher
ends the others.
"""

import os
import select
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from subprocess import Popen
from typing import NoReturn, Self

from kilonet_workers.cli.terminal import complain, show_cursor
from kilonet_workers.distributed.exit_status import FAILED, INTERRUPTED_UNSAVED
from kilonet_workers.distributed.supervision import shared_memory, signals

SIGNALLED = "signalled, so saving and stopping after this update"

_POLL_S = 0.1
# Time for the main thread to meet a dead child itself, and end in good order.
_CHILD_GRACE_S = 1.0


class Watchdog:
    def __init__(self, has_launcher: bool, stops_on_signals: bool) -> None:
        self.stop_signal: signal.Signals | None = None
        self.launcher = os.getppid() if has_launcher else None
        self._stops_on_signals = stops_on_signals
        self._name, self._speaks_for_all = "a rank", False
        self._children: dict[Popen[bytes], str] = {}
        self._signal_numbers, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._heard: list[int] = []
        self._is_needed = True

    def __enter__(self) -> Self:
        if self._stops_on_signals:
            # Python runs handlers only between bytecodes, but writes each signal's number here at once.
            signal.set_wakeup_fd(self._wakeup)
            for number in signals.STOP_SIGNALS:
                signal.signal(number, self._note)
                signal.siginterrupt(number, False)  # MPI libraries do not all expect EINTR
        signals.release()
        threading.Thread(target=self._keep_watch, name="kilonet-watchdog", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        # The interpreter drops handlers as it exits, and a late signal would then turn a saved run into a failure.
        for number in signals.STOP_SIGNALS if self._stops_on_signals else ():
            signal.signal(number, signal.SIG_IGN)
        if self._stops_on_signals:
            signal.set_wakeup_fd(-1)
        # A rank may yet wait in MPI as it exits, so it is watched to the end.
        self._is_needed = self.launcher is not None

    def introduce(self, name: str, speaks_for_all: bool) -> None:
        self._name, self._speaks_for_all = name, speaks_for_all

    @contextmanager
    def watching(self, role: str, children: Sequence[Popen[bytes]]) -> Iterator[None]:
        before = self._children
        self._children = before | dict.fromkeys(children, role)
        try:
            yield
        finally:
            self._children = before

    def _note(self, number: int, _: object) -> None:
        self.stop_signal = signal.Signals(number)

    def _keep_watch(self) -> None:
        while self._is_needed:
            if select.select([self._signal_numbers], [], [], _POLL_S)[0]:
                self._hear(os.read(self._signal_numbers, 1)[0])
            if self.launcher not in (None, os.getppid()):
                self._end(FAILED, f"{self._name}: its launcher has died")
            for child, role in self._children.items():
                if child.poll() is not None:
                    time.sleep(_CHILD_GRACE_S)
                    if child in self._children:
                        self._end(FAILED, f"{self._name}: {role} process {child.pid} ended with status {child.poll()}")
        os.close(self._signal_numbers)
        os.close(self._wakeup)

    def _hear(self, number: int) -> None:
        if signal.getsignal(number) != self._note:  # a debugger has taken it
            return
        if number == signal.SIGINT and number in self._heard:
            self._end(INTERRUPTED_UNSAVED, "ending at once; the last checkpoint stands" * self._speaks_for_all)
        if self._speaks_for_all and not self._heard:
            again = "; press Ctrl-C again to end at once" * (number == signal.SIGINT)
            complain(SIGNALLED + again)
        self._heard.append(number)

    def _end(self, status: int, message: str) -> NoReturn:
        shared_memory.unlink(shared_memory.segments(os.getpid()))
        with suppress(OSError):  # the output may have gone with the launcher
            show_cursor()
            if message:
                complain(message)
        os._exit(status)
