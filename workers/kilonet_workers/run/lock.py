"""One job at a time in a run directory. The kernel holds the lock, so it goes with its job however that ends."""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kilonet.errors import InputError

# A job that has just been killed needs a moment to end.
_PATIENCE_S = 5.0
_RETRY_S = 0.1
# Some file systems keep a lock to its own node, so its holder also touches the file. The limit allows for clocks that
# differ, and for NFS, which may show a file as it was a minute ago.
_PULSE_S, _PULSE_LIMIT_S = 15.0, 120.0


class RunLock:
    def __init__(self, run: Path) -> None:
        self._path = run / "run.lock"
        self._held = ExitStack()

    def holder(self) -> str | None:
        """The job that has the lock, if any. Writes nothing."""
        if not self._path.exists():
            return None
        with self._path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read().decode(errors="replace").strip() or "another process"
            except OSError:  # take() reports a file system without locks
                pass
        return None

    def live_job(self) -> str | None:
        """The holder, or else a job on another machine that has lately shown itself to be alive."""
        if (holder := self.holder()) or not self._path.exists():
            return holder
        last = self._path.read_bytes().decode(errors="replace").strip()
        is_local = last.partition(" on ")[2].partition(",")[0] == socket.gethostname()
        has_pulse = time.time() - self._path.stat().st_mtime < _PULSE_LIMIT_S
        return last or "another process" if has_pulse and not is_local else None

    def refuse_if_held(self) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while holder := self.holder():
            if time.monotonic() > deadline:
                raise self._in_use(holder)
            time.sleep(_RETRY_S)

    def take(self) -> str | None:
        """Holds the lock until `release`. Returns the reason if the file system has no locks."""
        descriptor, deadline = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), time.monotonic() + _PATIENCE_S
        self._held.callback(os.close, descriptor)
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise self._in_use(self.holder() or "another process") from None
                time.sleep(_RETRY_S)
            except OSError as error:
                os.ftruncate(descriptor, 0)
                self._held.enter_context(_pulsing(descriptor))
                return error.strerror
        slurm_job = f", Slurm job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}{slurm_job}\n".encode())
        self._held.enter_context(_pulsing(descriptor))
        return None

    def release(self) -> None:
        self._held.close()

    def _in_use(self, holder: str) -> InputError:
        return InputError(
            f"{self._path.parent}: is locked by a job that is still running ({holder}). "
            "End it with `kilonet stop`, or choose another --out"
        )


@contextmanager
def _pulsing(descriptor: int) -> Iterator[None]:
    ended = threading.Event()

    def pulse() -> None:
        while not ended.is_set():
            with suppress(OSError):  # the job's own writes report a failing disk
                os.utime(descriptor)
            ended.wait(_PULSE_S)

    threading.Thread(target=pulse, name="kilonet-pulse", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
