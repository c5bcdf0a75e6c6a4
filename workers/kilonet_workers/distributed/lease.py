"""One holder at a time for a path, on any file system, and the one test of whether that holder is alive.

`flock` cannot do this: it is node-local on GPFS and on many Lustre and NFS mounts, and outlasts a crashed node on
others. A lease is a file that was created exclusively. It names its holder, who touches it every second.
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
# Clocks differ between hosts, so one that seems silent is first watched for this long.
_WATCH_S = 3.0
_POLL_S = 0.1
_LONGEST_FILE = 4096
_NAME = re.compile(r"process (\d{1,9}) on ([^,]*)(?:, Slurm job (\S+))?")


class Holder(NamedTuple):
    name: str
    details: dict[str, Any]  # empty in a run directory of version 4 or earlier
    inode: int
    heartbeat_ns: int

    @property
    def token(self) -> str | None:
        return self.details.get("token")

    def is_known_alive(self) -> bool | None:
        """None if only its heartbeat can tell."""
        if not (named := _NAME.fullmatch(self.name)):
            return None
        pid, host, slurm_job = named.groups()
        if slurm_job and slurm_job == os.environ.get("SLURM_JOB_ID") and self.details.get("requeues", 0) < _requeues():
            return False
        if host != socket.gethostname() or self.details.get("kernel", _kernel()) != _kernel():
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
            return False
        return True if self.details.get("inode") == self.inode else None  # otherwise this may be a copy of its file


class Lease:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.token: str | None = None  # new at each taking and renewal
        self._heartbeat: _Heartbeat | None = None

    def written(self) -> Holder | None:
        """Whoever the file names, dead or alive."""
        try:
            # Opening makes NFS ask its server, where a stat might be a minute old.
            with self.path.open("rb") as file:
                status, content = os.fstat(file.fileno()), file.read(_LONGEST_FILE)
        except (FileNotFoundError, NotADirectoryError):
            return None
        name, _, rest = content.decode(errors="replace").partition("\n")
        details = {}
        with suppress(ValueError, TypeError):
            details = dict(json.loads(rest))
        return Holder(name.strip() or "another process", details, status.st_ino, status.st_mtime_ns)

    def holder(self) -> Holder | None:
        """The live one, if any. Writes nothing."""
        found = retrying(self.written)
        return found if found and self._is_alive(found) else None

    def wait(self, patience_s: float, waiting: Callable[[Holder], object] = lambda holder: None) -> Holder | None:
        """Until nobody holds it. Returns a holder that still shows signs of life after that long."""
        began, last = time.monotonic(), self.holder()
        if last and last.is_known_alive() is None:
            waiting(last)
        while last:
            time.sleep(_POLL_S)
            before, last = last, self.holder()
            if last and (last != before or last.is_known_alive()) and time.monotonic() - began > patience_s:
                return last
        return None

    def take(self, patience_s: float) -> Holder | None:
        """Holds it until `release`. Otherwise returns the holder, as `wait` does."""
        while not self._create():
            if (found := retrying(self.written)) and self._is_alive(found):
                if holder := self.wait(patience_s):
                    return holder
            elif found:
                # Of all who have found it dead, one at a time may remove it.
                removing = Lease(self.path.with_name(f"{self.path.name}.takeover"))
                if holder := removing.take(patience_s):
                    return holder
                try:
                    if self.written() == found:
                        self.path.unlink(missing_ok=True)
                finally:
                    removing.release()
        return None

    def renew(self) -> bool:
        """Changes the token in place, so that the lease is never free. False if it is not held."""
        if not self.token:
            return False
        with suppress(FileNotFoundError), self.path.open("r+b", buffering=0) as file:
            if (offset := file.read(_LONGEST_FILE).find(self.token.encode())) >= 0:
                os.pwrite(file.fileno(), (token := _new_token()).encode(), offset)
                self.token = token
                os.fsync(file.fileno())
                return True
        return False

    def release(self) -> None:
        if self._heartbeat:
            self._heartbeat.stop()
            self._heartbeat = None
            with suppress(OSError):  # it is then that of a dead process
                if (found := retrying(self.written)) and found.token == self.token:
                    retrying(self.path.unlink)

    def _is_alive(self, found: Holder) -> bool:
        if (known := found.is_known_alive()) is not None:
            return known
        if abs(time.time() - found.heartbeat_ns / 1e9) < SILENCE_S:
            return True
        deadline = time.monotonic() + _WATCH_S
        while (now := retrying(self.written)) == found and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return now not in (None, found)

    def _create(self) -> bool:
        try:
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW, 0o666)
        except FileExistsError:
            if self.path.is_symlink() and not self.path.exists():
                raise
            return False
        self.token = _new_token()
        try:
            os.write(descriptor, _introduction(self.token, os.fstat(descriptor).st_ino))
            os.fsync(descriptor)
        except OSError:
            os.close(descriptor)
            self.path.unlink()
            raise
        self._heartbeat = _Heartbeat(descriptor)
        return True


class _Heartbeat:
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


def _introduction(token: str, inode: int) -> bytes:
    slurm_job = f", Slurm job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
    process = status_of_process(os.getpid())
    details = {"token": token, "kernel": _kernel(), "started": process and process.started, "inode": inode}
    name = f"process {os.getpid()} on {socket.gethostname()}{slurm_job}"
    return os.fsencode(f"{name}\n{json.dumps(details | {'requeues': _requeues()})}\n")


def _kernel() -> str:
    """Within which a process id means one thing. Two machines may have one name, and containers number their own."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()}"


def _requeues() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0)
