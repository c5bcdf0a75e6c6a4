"""A lock file that works across hosts on any file system, and that is taken over when its holder has died.

`flock` cannot do this: it is node-local on GPFS and on many Lustre and NFS mounts, and outlasts a crashed node on
others. A lease is a file that is created with O_EXCL. It names the process that holds it, which updates its
modification time every second as a heartbeat. This module has the only test of whether a holder is alive.
"""

import json
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from kilonet.host.storage_faults import retrying
from kilonet_workers.distributed.supervision.processes import status_of_process

_HEARTBEAT_S = 1.0
# A holder on another host is dead after this long without a heartbeat.
SILENCE_S = 40.0
# Clocks differ between hosts, so a heartbeat that looks too old is first watched for this long.
_WATCH_S = 3.0
_POLL_S = 0.1
_MAX_FILE_BYTES = 4096
_HOLDER_NAME = re.compile(r"process (\d{1,9}) on ([^,]*)(?:, Slurm job (\S+))?")


class Holder(NamedTuple):
    """The process that a lease's file names, as the file was at one reading."""

    name: str  # the file's first line: "process PID on HOST", and any Slurm job
    details: dict[str, Any]  # its second line, as JSON; empty in a run directory of version 4 or earlier
    inode: int
    heartbeat_ns: int  # its modification time

    @property
    def token(self) -> str | None:
        return self.details.get("token")

    def is_known_alive(self) -> bool | None:
        """Whether the process is alive, if this host can tell directly. None if only the heartbeat can tell."""
        if not (match := _HOLDER_NAME.fullmatch(self.name)):
            return None
        pid, host, slurm_job = match.groups()
        if (
            slurm_job
            and slurm_job == os.environ.get("SLURM_JOB_ID")
            and self.details.get("requeues", 0) < _requeue_count()
        ):
            return False  # it belongs to this Slurm job, from before a requeue
        if host != socket.gethostname() or self.details.get("kernel", _kernel_id()) != _kernel_id():
            return None
        try:
            os.kill(int(pid), 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
        if not (process := status_of_process(int(pid))):
            return None
        if process.is_zombie or self.details.get("started", process.started) != process.started:
            return False  # it has exited, or another process has been given its id
        # With another inode this may be a copy of the lease's file, which the process does not hold.
        return True if self.details.get("inode") == self.inode else None


class Lease:
    """The lease whose file is at `path`. Anyone may ask who holds it; `take` and `release` change that."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.token: str | None = None  # identifies this holder; `take` and `renew` each make a new one
        self._heartbeat: _Heartbeat | None = None

    def read(self) -> Holder | None:
        """The process that the file names, dead or alive, or None if there is no file."""
        try:
            # Opening makes NFS ask its server, where a stat might be a minute old.
            with self.path.open("rb") as file:
                status, content = os.fstat(file.fileno()), file.read(_MAX_FILE_BYTES)
        except (FileNotFoundError, NotADirectoryError):
            return None
        name, _, rest = content.decode(errors="replace").partition("\n")
        details = {}
        with suppress(ValueError, TypeError):
            details = dict(json.loads(rest))
        return Holder(name.strip() or "another process", details, status.st_ino, status.st_mtime_ns)

    def holder(self) -> Holder | None:
        """The live holder, if there is one. This writes nothing, but may watch the heartbeat for a few seconds."""
        found = retrying(self.read)
        return found if found and self._is_alive(found) else None

    def wait(self, timeout_s: float, on_wait: Callable[[Holder], object] = lambda holder: None) -> Holder | None:
        """Waits until the lease is free and returns None, or returns a holder that proves alive after `timeout_s`.

        If only the heartbeat can tell, the wait may last `SILENCE_S`, so `on_wait` is called before it.
        """
        started_at, holder = time.monotonic(), self.holder()
        if holder and holder.is_known_alive() is None:
            on_wait(holder)
        while holder:
            time.sleep(_POLL_S)
            previous, holder = holder, self.holder()
            shows_life = holder and (holder != previous or holder.is_known_alive())
            if shows_life and time.monotonic() - started_at > timeout_s:
                return holder
        return None

    def take(self, timeout_s: float) -> Holder | None:
        """Takes the lease until `release` and returns None, or returns the live holder as `wait` does."""
        while not self._create():
            if (found := retrying(self.read)) and self._is_alive(found):
                if holder := self.wait(timeout_s):
                    return holder
            elif found:
                # Several processes may find the holder dead. A second lease lets only one at a time remove its file.
                takeover = Lease(self.path.with_name(f"{self.path.name}.takeover"))
                if holder := takeover.take(timeout_s):
                    return holder
                try:
                    if self.read() == found:
                        self.path.unlink(missing_ok=True)
                finally:
                    takeover.release()
        return None

    def renew(self) -> bool:
        """Replaces the token in the file without ever freeing the lease. Returns False if this does not hold it."""
        if not self.token:
            return False
        with suppress(FileNotFoundError), self.path.open("r+b", buffering=0) as file:
            if (offset := file.read(_MAX_FILE_BYTES).find(self.token.encode())) >= 0:
                token = _new_token()
                os.pwrite(file.fileno(), token.encode(), offset)
                self.token = token
                os.fsync(file.fileno())
                return True
        return False

    def release(self) -> None:
        """Stops the heartbeat and removes the file, unless another process has taken the lease over."""
        if self._heartbeat:
            self._heartbeat.stop()
            self._heartbeat = None
            with suppress(OSError):  # a file that stays behind is taken over like any dead holder's
                if (found := retrying(self.read)) and found.token == self.token:
                    retrying(self.path.unlink)

    def _is_alive(self, found: Holder) -> bool:
        if (known := found.is_known_alive()) is not None:
            return known
        if abs(time.time() - found.heartbeat_ns / 1e9) < SILENCE_S:
            return True
        deadline = time.monotonic() + _WATCH_S
        while (now := retrying(self.read)) == found and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return now not in (None, found)

    def _create(self) -> bool:
        """Creates the file and starts the heartbeat. Returns False if the file exists."""
        try:
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW, 0o666)
        except FileExistsError:
            if self.path.is_symlink() and not self.path.exists():
                raise  # nobody holds a dangling link, and it would never go away
            return False
        self.token = _new_token()
        try:
            os.write(descriptor, _file_content(self.token, os.fstat(descriptor).st_ino))
            os.fsync(descriptor)
        except OSError:
            os.close(descriptor)
            self.path.unlink()
            raise
        self._heartbeat = _Heartbeat(descriptor)
        return True


class _Heartbeat:
    """A thread that updates a file's modification time every second. It closes the descriptor when it stops."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._stopped = descriptor, threading.Event()
        self._thread = threading.Thread(target=self._beat, name="kilonet-heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        with suppress(OSError):
            os.close(self._descriptor)

    def _beat(self) -> None:
        while not self._stopped.wait(_HEARTBEAT_S):
            with suppress(OSError):  # the holder's own writes report a failing disk
                os.utime(self._descriptor)


def _new_token() -> str:
    return secrets.token_hex(8)


def _file_content(token: str, inode: int) -> bytes:
    slurm_job = f", Slurm job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
    process = status_of_process(os.getpid())
    details = {
        "token": token,
        "kernel": _kernel_id(),
        "started": process.started if process else None,
        "inode": inode,
        "requeues": _requeue_count(),
    }
    name = f"process {os.getpid()} on {socket.gethostname()}{slurm_job}"
    return os.fsencode(f"{name}\n{json.dumps(details)}\n")


def _kernel_id() -> str:
    """Identifies this boot and PID namespace, within which a process id is unique.

    The host name is not enough: two machines may share one, and each container numbers its own processes.
    """
    boot = Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()}"


def _requeue_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0)
