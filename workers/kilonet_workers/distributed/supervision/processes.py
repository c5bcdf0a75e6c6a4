"""What /proc says of processes, and finding all those of one attempt on this host, orphans too."""

import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# Every process of an attempt inherits this. Its value is the token of the run's lease.
ATTEMPT_VARIABLE = "KILONET_ATTEMPT"

# Time for a launcher to end its ranks, and for them to clear up.
_GRACE_S = 2.0
# One that waits for a disk or a driver cannot be killed.
_DYING_S = 15.0
_POLL_S = 0.05


class ProcessStatus(NamedTuple):
    name: str
    state: str
    parent: int
    terminal: int  # 0 for none
    started: int  # in ticks since the boot

    @property
    def is_zombie(self) -> bool:
        return self.state in "ZX"


def status_of_process(pid: int) -> ProcessStatus | None:
    """What /proc says of a process, or None if it is gone or hidden."""
    try:
        name, _, rest = Path(f"/proc/{pid}/stat").read_text("latin-1").partition("(")[2].rpartition(") ")
    except OSError:
        return None
    fields = rest.split()
    return ProcessStatus(name, fields[0], int(fields[1]), int(fields[4]), int(fields[19])) if fields else None


def ancestors() -> Iterator[ProcessStatus]:
    """This process, its parent, and so on."""
    pid = os.getpid()
    while process := status_of_process(pid):
        yield process
        pid = process.parent


def has_child(parent: int) -> bool:
    return any(found and found.parent == parent and not found.is_zombie for found in map(status_of_process, _pids()))


class AttemptProcesses:
    """The processes on this host whose environment has an attempt's token."""

    def __init__(self, token: str) -> None:
        self._mark = f"{ATTEMPT_VARIABLE}={token}".encode()
        self._stopped_s: dict[int, float] = {}

    def stopped_for(self, limit_s: float, tick_s: float) -> str | None:
        """Called at each tick. Names a process that has been stopped for that long, which holds up all the others."""
        stopped = (pid for pid in _pids() if (process := status_of_process(pid)) and process.state == "T")
        self._stopped_s = {pid: self._stopped_s.get(pid, 0) + tick_s for pid in stopped if self._is_own(pid)}
        if stalled := [pid for pid, seconds in self._stopped_s.items() if seconds > limit_s]:
            return f"process {stalled[0]} on {socket.gethostname()} stalled: it was stopped by a signal (--stall-limit)"
        return None

    def send(self, number: signal.Signals) -> None:
        for pid in filter(self._is_own, _pids()):
            with suppress(OSError):
                os.kill(pid, number)

    def wait(self, patience_s: float) -> bool:
        """Waits up to that long for all to end, and returns whether they have."""
        deadline = time.monotonic() + patience_s
        while any(map(self._is_own, _pids())):
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_S)
        return True

    def end(self) -> None:
        """Kills those that do not end by themselves, so that the next attempt finds their GPUs free."""
        deadline = time.monotonic() + _DYING_S
        while not self.wait(_GRACE_S) and time.monotonic() < deadline:
            self.send(signal.SIGKILL)

    def _is_own(self, pid: int) -> bool:
        try:
            return self._mark in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        except OSError:
            return False


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]  # noqa: PTH208
