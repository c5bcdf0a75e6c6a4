"""One job at a time in a run directory. The kernel holds the lock, so it goes with its job however that ends."""

import fcntl
import os
import socket
import time
from pathlib import Path

from kilonet.errors import InputError

# A job that has just been killed needs a moment to end.
_PATIENCE_S = 5.0
_RETRY_S = 0.1


class RunLock:
    def __init__(self, run: Path) -> None:
        self._path = run / "run.lock"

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

    def refuse_if_held(self) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while holder := self.holder():
            if time.monotonic() > deadline:
                raise self._in_use(holder)
            time.sleep(_RETRY_S)

    def take(self) -> str | None:
        """Holds the lock until this process ends. Returns the reason if the file system has no locks."""
        descriptor, deadline = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), time.monotonic() + _PATIENCE_S
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise self._in_use(self.holder() or "another process") from None
                time.sleep(_RETRY_S)
            except OSError as error:
                return error.strerror
        slurm_job = f", Slurm job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}{slurm_job}\n".encode())
        return None

    def _in_use(self, holder: str) -> InputError:
        return InputError(
            f"{self._path.parent}: is locked by a job that is still running ({holder}). "
            "End it with `kilonet stop`, or choose another --out"
        )
