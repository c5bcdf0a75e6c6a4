"""A thread that notices what the main one cannot while it computes or waits in MPI.

That is a second Ctrl-C, the death of the launcher, and the death of a child. It then ends this rank, and the launcher
ends the others.
"""

import logging
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from subprocess import Popen
from typing import NoReturn

from kilonet_workers.distributed.exit_status import FAILED, INTERRUPTED_UNSAVED
from kilonet_workers.distributed.supervision import shared_memory, signals

logger = logging.getLogger(__name__)

SIGNALLED = "signalled, so saving and stopping after this update"

_POLL_S = 0.1
# Time for the main thread to meet a dead child itself, and end in good order.
_CHILD_GRACE_S = 1.0

# Ends the process from any thread, with an exit status and perhaps a message.
Terminate = Callable[[int, str | None], NoReturn]


class Watchdog:
    """Holds the signal, if any, that has asked this rank to stop. It does nothing unless it is `running`."""

    def __init__(self, has_launcher: bool = False, stops_on_signals: bool = False) -> None:
        self.stop_signal: signal.Signals | None = None
        self.launcher = os.getppid() if has_launcher else None
        self._stops_on_signals = stops_on_signals
        self._name, self._is_first = "a rank", False
        self._children: dict[Popen[bytes], str] = {}
        self._received: list[int] = []
        self._is_needed = True

    @contextmanager
    def running(self, terminate: Terminate) -> Iterator[None]:
        """Starts the thread, and with `stops_on_signals` takes over the stop signals for the rest of the process."""
        self._terminate = terminate
        self._signal_numbers, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._stops_on_signals:
            # Python runs handlers only between bytecodes, but writes each signal's number here at once.
            signal.set_wakeup_fd(self._wakeup)
            for number in signals.STOP_SIGNALS:
                signal.signal(number, self._handle_signal)
                signal.siginterrupt(number, False)  # MPI libraries do not all expect EINTR
        signals.release()
        threading.Thread(target=self._keep_watch, name="kilonet-watchdog", daemon=True).start()
        try:
            yield
        finally:
            if self._stops_on_signals:
                # The interpreter drops handlers as it exits, and a late signal would turn a saved run into a failure.
                for number in signals.STOP_SIGNALS:
                    signal.signal(number, signal.SIG_IGN)
                signal.set_wakeup_fd(-1)
            # A rank may yet wait in MPI as it exits, so it is watched to the end.
            self._is_needed = self.launcher is not None

    def set_rank(self, name: str, is_first: bool) -> None:
        """Names the rank in messages. Only the first reports what all ranks see, such as a signal."""
        self._name, self._is_first = name, is_first

    @contextmanager
    def watching(self, role: str, children: Sequence[Popen[bytes]]) -> Iterator[None]:
        """Ends the rank if one of these processes dies during the block."""
        before = self._children
        self._children = before | dict.fromkeys(children, role)
        try:
            yield
        finally:
            self._children = before

    def _handle_signal(self, number: int, _: object) -> None:
        self.stop_signal = signal.Signals(number)

    def _keep_watch(self) -> None:
        while self._is_needed:
            if select.select([self._signal_numbers], [], [], _POLL_S)[0]:
                self._react_to_signal(os.read(self._signal_numbers, 1)[0])
            if self.launcher not in (None, os.getppid()):
                self._end(FAILED, f"{self._name}: its launcher has died")
            for child, role in self._children.items():
                if child.poll() is not None:
                    time.sleep(_CHILD_GRACE_S)
                    if child in self._children:
                        self._end(FAILED, f"{self._name}: {role} process {child.pid} ended with status {child.poll()}")
        os.close(self._signal_numbers)
        os.close(self._wakeup)

    def _react_to_signal(self, number: int) -> None:
        if signal.getsignal(number) != self._handle_signal:  # a debugger has taken it
            return
        if number == signal.SIGINT and number in self._received:
            self._end(INTERRUPTED_UNSAVED, "ending at once; the last checkpoint stands" if self._is_first else None)
        if self._is_first and not self._received:
            logger.info(f"{SIGNALLED}; press Ctrl-C again to end at once" if number == signal.SIGINT else SIGNALLED)
        self._received.append(number)

    def _end(self, status: int, message: str | None) -> NoReturn:
        shared_memory.unlink(shared_memory.segments(os.getpid()))
        self._terminate(status, message)
