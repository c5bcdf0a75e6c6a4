"""The folders where kilonet keeps what it can rebuild, such as compiled code and data indexes, and their lock."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from kilonet.errors import InputError

CACHE_VARIABLE = "KILONET_CACHE"


def cache_folder() -> Path:
    """$KILONET_CACHE, or else `kilonet` in $XDG_CACHE_HOME or in ~/.cache. It may not exist yet."""
    if folder := os.environ.get(CACHE_VARIABLE):
        return Path(folder).absolute()
    if home := os.environ.get("XDG_CACHE_HOME"):  # platformdirs would ignore a relative one
        return Path(home, "kilonet").absolute()
    return platformdirs.user_cache_path("kilonet")


def local_code_folder() -> Path:
    """Creates a private folder for compiled code on the local disk.

    Code is loaded from it, so it is refused if anybody else can write to it.
    """
    folder = Path(tempfile.gettempdir(), f"kilonet-kernels-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise InputError(f"{folder}: is not a folder of yours alone; remove it, or set TMPDIR to another place")
    return folder


@contextmanager
def build_lock(path: Path, timeout_s: float = -1) -> Iterator[None]:
    """Waits for another process that is building the same cached file, as far as flock on `path` can tell.

    Where flock is node-local, fails or times out, the block runs anyway, and the only cost is a repeated build.
    """
    from filelock import FileLock  # slow to import, and a cached start takes no lock

    with ExitStack() as held:
        with suppress(OSError):
            # The OS releases a killed holder's flock. The fallback is a marker file, which would be left behind.
            held.enter_context(FileLock(path, timeout=timeout_s, fallback_to_soft=False))
        yield
