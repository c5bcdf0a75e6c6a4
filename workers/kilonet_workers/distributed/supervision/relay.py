"""Stands between the user and the ranks that `train` starts, so that nothing at the user's end can cost a save.

It turns every request to stop into SIGUSR1, the one signal that all launchers just pass on. Open MPI's kills the ranks
within two seconds of the others, and MPICH's exits with status 0 after a second Ctrl-C. It also carries their output,
as a launcher kills its ranks when its own reader goes away.
"""

import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, NamedTuple

from kilonet_workers.distributed.exit_status import FAILED, INTERRUPTED_UNSAVED
from kilonet_workers.distributed.mpiexec import Mpiexec
from kilonet_workers.distributed.supervision import signals
from kilonet_workers.distributed.supervision.processes import has_child
from kilonet_workers.distributed.supervision.symptoms import Symptoms
from kilonet_workers.distributed.supervision.watchdog import SIGNALLED, Terminate

RANKS_VARIABLE, RESTART_VARIABLE, SUBMISSION_VARIABLE = "KILONET_RANKS", "KILONET_RESTART", "KILONET_SUBMISSION"

TICK_S = 0.05
# A launcher drops a signal that comes before its ranks have started.
_REPEAT_S = 5.0
# Between two looks that must both find mpiexec without a child.
_NOTICING_S = 5.0
DEAD_HELPER = "a helper of mpiexec died before the ranks had started"


class Terminal(NamedTuple):
    """The relay's access to the user's end, which the command line provides."""

    write: Callable[[int, bytes], None]  # to descriptor 1 or 2, without ever failing or blocking for long
    show_cursor: Callable[[], None]
    terminate: Terminate


class Plan(NamedTuple):
    """Which ranks the relay is to start, and how often."""

    ranks: int
    mpiexec: Mpiexec | None  # None for one rank on this host
    slots: dict[str, int]  # by host; empty without a host file
    run: str | None  # with --restarts or --hostfile
    restarts: int
    stall_limit_s: float


class Ending(NamedTuple):
    """How one attempt at a job has ended."""

    status: int
    cause: str  # if it was a failure
    has_lost_host: bool = False


class Relay:
    """Runs `program` on the ranks. Creating it takes over the process's stop signals."""

    def __init__(self, mpiexec: Mpiexec | None, program: Sequence[str], terminal: Terminal) -> None:
        self._mpiexec, self._program, self._terminal = mpiexec, program, terminal
        self._received: set[int] = set()
        for number in signals.STOP_SIGNALS:
            signal.signal(number, self._handle_signal)
        signals.release()

    @property
    def was_signalled(self) -> bool:
        return bool(self._received)

    def run(
        self,
        ranks: int,
        hosts: Mapping[str, int] | None = None,
        variables: Mapping[str, str] | None = None,
        find_trouble: Callable[[], str | None] = lambda: None,
    ) -> Ending:
        """Runs the ranks once. They are killed if `find_trouble`, which is called every tick, names any."""
        environment = {**os.environ, RANKS_VARIABLE: str(ranks), **(variables or {})}
        command = [*(self._mpiexec.words(ranks, environment, hosts) if self._mpiexec else ()), *self._program]
        symptoms, trouble, signalled_at = Symptoms(), None, -_REPEAT_S
        is_watched = self._mpiexec and self._mpiexec.keeps_a_child(environment)
        with signals.start_apart(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            forwarders = [
                threading.Thread(target=self._forward_output, args=(process, pipe, descriptor, symptoms), daemon=True)
                for pipe, descriptor in ((process.stdout, 1), (process.stderr, 2))
            ]
            for forwarder in forwarders:
                forwarder.start()
            start = _StartupWatch(process.pid, symptoms) if is_watched else None
            while process.poll() is None:
                if trouble := trouble or find_trouble() or (start.trouble() if start else None):
                    process.kill()
                elif (
                    self._received and not symptoms.has_said(SIGNALLED) and time.monotonic() - signalled_at > _REPEAT_S
                ):
                    process.send_signal(signal.SIGUSR1)
                    signalled_at = time.monotonic()
                time.sleep(TICK_S)
            for forwarder in forwarders:
                forwarder.join()
        if status := process.returncode:
            self._terminal.show_cursor()
        cause = symptoms.cause(status, trouble, is_a_rank=self._mpiexec is None)
        if trouble:
            return Ending(FAILED, cause)
        return Ending(status if status >= 0 else 128 - status, cause)

    def _handle_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self._received:
            self._terminal.terminate(INTERRUPTED_UNSAVED, None)  # which kills mpiexec, and so the ranks
        self._received.add(number)
        if number == signal.SIGINT:
            self._terminal.write(2, b"kilonet: press Ctrl-C again to end at once\n")

    def _forward_output(
        self, process: subprocess.Popen[bytes], pipe: IO[bytes], descriptor: int, symptoms: Symptoms
    ) -> None:
        """Copies one of the launcher's pipes until the launcher ends, even if an orphan keeps the pipe open."""
        while True:
            has_ended = process.returncode is not None
            if select.select([pipe], [], [], 10 * TICK_S)[0]:
                if not (content := os.read(pipe.fileno(), 1 << 16)):
                    return
                symptoms.read(descriptor, content)
                self._terminal.write(descriptor, content)
            elif has_ended:
                return


class _StartupWatch:
    """Notices when MPICH's mpiexec waits for ever for a local proxy that died before any rank could report it."""

    def __init__(self, launcher: int, symptoms: Symptoms) -> None:
        self._launcher, self._symptoms = launcher, symptoms
        self._looked_at, self._was_childless = time.monotonic(), False

    def trouble(self) -> str | None:
        if self._symptoms.has_heard_a_rank or time.monotonic() - self._looked_at < _NOTICING_S:
            return None
        before, self._was_childless = self._was_childless, not has_child(self._launcher)
        self._looked_at = time.monotonic()
        return DEAD_HELPER if before and self._was_childless else None
