"""The rank's side of --stall-limit: it starts the sentinel process, and sends it heartbeats."""

import faulthandler
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from kilonet_workers.distributed.supervision import sentinel, signals
from kilonet_workers.distributed.supervision.watchdog import Watchdog

DEFAULT_LIMIT_S = 600.0
# Starting and ending MPI wait for the slowest rank's interpreter.
_MPI_S = 60.0

# StallLimit.beat, for code that needs no more of the job.
Beat = Callable[[float], None]


class StallLimit:
    """While it is entered, the rank is killed if `limit_s` passes between two beats. A limit of 0 means none.

    Under a launcher the sentinel runs even so, until the rank exits, to notice the launcher's death.
    """

    def __init__(self, limit_s: float, watchdog: Watchdog) -> None:
        self._limit_s, self._watchdog = limit_s, watchdog
        self._pipe: int | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        if self._limit_s or self._watchdog.launcher is not None:
            theirs, self._pipe = os.pipe()
            with signals.held():
                process = subprocess.Popen([sys.executable, "-I", "-S", sentinel.__file__], stdin=theirs)
            os.close(theirs)
            faulthandler.register(sentinel.STACK_SIGNAL, self._pipe)
            if self._watchdog.launcher is not None:
                self._send(json.dumps({"rank": str(os.getpid()), "launcher": str(self._watchdog.launcher)}))
            else:
                self._cleanup.callback(process.wait)
                self._cleanup.callback(os.close, self._pipe)
                self._cleanup.callback(faulthandler.unregister, sentinel.STACK_SIGNAL)
            self._cleanup.enter_context(self._watchdog.watching("sentinel", [process]))
            self.beat(_MPI_S)
        return self

    def __exit__(self, *exception: object) -> None:
        self.beat(_MPI_S)
        self._cleanup.close()

    def beat(self, extra_s: float) -> None:
        """Says that the rank has made progress, and gives its next work `extra_s` on top of the limit."""
        self._send((self._limit_s or math.inf) + extra_s)

    def set_rank(self, name: str) -> None:
        self._send(json.dumps({"name": name}))

    def report_to(self, run: Path, token: str | None) -> None:
        """Has a stall reported in the run's train.log too, for as long as its run.json has that token."""
        self._send(json.dumps({"run": str(run), "token": token}))

    def _send(self, line: object) -> None:
        if self._pipe is not None:
            with suppress(BrokenPipeError):  # the watchdog reports a dead sentinel
                os.write(self._pipe, f"{line}\n".encode())
