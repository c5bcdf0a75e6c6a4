"""Tells a file system's transient faults, which are retried and never count as bad input, from other errors."""

import errno
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

# What NFS, Lustre, GPFS and FUSE give while a server is away, or has forgotten this client.
_TRANSIENT_ERRNOS = frozenset(
    getattr(errno, name)
    for name in ("EIO", "ESTALE", "ETIMEDOUT", "ENOTCONN", "ESHUTDOWN", "EHOSTDOWN", "EHOSTUNREACH", "EREMOTEIO")
)
_PAUSES_S = (0.1, 0.5, 2.0, 5.0)

Result = TypeVar("Result")


class StorageError(OSError):
    """A read or a write failed through no fault of the input, so the job is worth restarting."""


def is_transient(error: BaseException | None) -> bool:
    """Whether an error is a transient storage fault, or was raised while handling one.

    So a reader may wrap an OSError in an InputError that names its file, and the fault is still recognised.
    """
    while error is not None:
        if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS:
            return True
        error = error.__context__
    return False


def raise_if_transient(error: OSError) -> None:
    """Raises a transient fault again. Call it wherever an OSError is taken to mean that a file is absent."""
    if is_transient(error):
        raise error


def retrying(work: Callable[[], Result], pauses_s: Sequence[float] = _PAUSES_S) -> Result:
    """Calls `work`, and again after each pause for as long as it fails with a transient fault."""
    for pause_s in pauses_s:
        try:
            return work()
        except Exception as error:
            if not is_transient(error):
                raise
        time.sleep(pause_s)
    return work()


def is_full_disk(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def naming_full_disk(path: Path | str) -> Iterator[None]:
    """Adds the path to a full-disk error from the block, as a failed write does not name its file."""
    try:
        yield
    except OSError as error:
        if is_full_disk(error):
            error.filename = error.filename or str(path)
        raise


def names_in(folder: Path) -> list[str]:
    """The names in a folder, or none if it does not exist. Unlike `glob`, it raises if the folder is unreadable."""
    try:
        return os.listdir(folder)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
