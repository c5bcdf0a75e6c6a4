"""The disk cache of compiled kernels and tuning results, shared by many processes on many nodes.

A file is named by the hash of everything that it depends on, and is published by an atomic rename. So the cache needs
no lock between nodes, where shared file systems lock badly. Within a node, a lock on the local disk keeps the ranks
from all building the same file.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from kilonet.host.cache import build_lock, cache_folder, local_code_folder
from kilonet.host.storage_faults import naming_full_disk


def cached(name: str, key: object, build: Callable[[Path], object]) -> Path:
    """Returns the path of the cached file for `name` and `key`, calling `build` first if there is none.

    `build` writes the path that it is given, and may put temporary files in the same folder. The repr of `key` is
    hashed, so it must be the same in every process.
    """
    name = f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}-{name}"
    shared = cache_folder() / "kernels" / name
    if os.access(shared, os.R_OK):
        return shared
    local = local_code_folder() / name
    lock_path = local.with_name(f"{name}.lock")
    with build_lock(lock_path), naming_full_disk(local):
        try:
            found = next((path for path in (shared, local) if os.access(path, os.R_OK)), None)
            return found or _build_into(shared, local, build)
        finally:
            lock_path.unlink(missing_ok=True)  # a waiting FileLock notices, and locks a new file


def _build_into(shared: Path, local: Path, build: Callable[[Path], object]) -> Path:
    with tempfile.TemporaryDirectory(dir=local.parent) as private:
        built = Path(private, local.name)
        build(built)
        try:
            return _publish(built, shared)
        except OSError:  # read-only, or past its quota
            return _publish(built, local)


def _publish(built: Path, path: Path) -> Path:
    """Copies the built file to `path` atomically: readers see all of it or no file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as private, Path(private, path.name).open("wb") as file:
        file.write(built.read_bytes())
        file.flush()
        os.fsync(file.fileno())
        Path(file.name).replace(path)
    return path
