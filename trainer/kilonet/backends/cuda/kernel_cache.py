"""Compiled code and tuned choices on disk, for many processes on many nodes.

A file is named by the hash of all that it depends on, and appears whole, by a rename. So the cache needs no lock
between nodes, which shared file systems do badly. Within a node, a lock on the local disk saves doing the work twice.
"""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kilonet.host.cache import cache_folder, local_code_folder
from kilonet.host.storage_faults import naming_full_disk


def cached(name: str, key: object, build: Callable[[Path], object]) -> Path:
    """`build` writes the file that it is given, and may use its folder. `key` must have a repr that lasts."""
    name = f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}-{name}"
    shared = cache_folder() / "kernels" / name
    if os.access(shared, os.R_OK):
        return shared
    local = local_code_folder() / name
    lock_path = local.with_name(f"{name}.lock")
    with lock_path.open("w") as lock, naming_full_disk(local):
        with suppress(OSError):  # without locks, the work is only done twice
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            found = next((path for path in (shared, local) if os.access(path, os.R_OK)), None)
            return found or _build_into(shared, local, build)
        finally:
            lock_path.unlink(missing_ok=True)


def _build_into(shared: Path, local: Path, build: Callable[[Path], object]) -> Path:
    with tempfile.TemporaryDirectory(dir=local.parent) as private:
        built = Path(private, local.name)
        build(built)
        try:
            return _publish(built, shared)
        except OSError:  # read-only, or past its quota
            return _publish(built, local)


def _publish(built: Path, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as private, Path(private, path.name).open("wb") as file:
        file.write(built.read_bytes())
        file.flush()
        os.fsync(file.fileno())
        Path(file.name).replace(path)
    return path
