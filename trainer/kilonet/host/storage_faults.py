"""A file system's faults. Those that pass are failures to try again, and never bad input."""

import errno
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

# What NFS, Lustre, GPFS and FUSE give while a server is away, or has forgotten this client.
_PASSING = frozenset(
    getattr(errno, name)
    for name in ("EIO", "ESTALE", "ETIMEDOUT", "ENOTCONN", "ESHUTDOWN", "EHOSTDOWN", "EHOSTUNREACH", "EREMOTEIO")
)
_PAUSES_S = (0.1, 0.5, 2.0, 5.0)

Result = TypeVar("Result")


class StorageError(OSError):
    """A read or a write failed through no fault of the input, so the job is worth another try."""


def is_passing(error: BaseException | None) -> bool:
    """Whether it is such a fault, or was raised in answer to one. So a reader need only name its file."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _PASSING:
            return True
        error = error.__context__
    return False


def raise_if_passing(error: OSError) -> None:
    """For code that takes other errors to mean that a file is not there, and would build on that."""
    if is_passing(error):
        raise error


def retrying(work: Callable[[], Result], pauses_s: Sequence[float] = _PAUSES_S) -> Result:
    """Does `work` again after each pause, for as long as it meets a passing fault."""
    for pause_s in pauses_s:
        try:
            return work()
        except Exception as error:
            if not is_passing(error):
                raise
        time.sleep(pause_s)
    return work()


def is_full_disk(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def naming_full_disk(path: Path | str) -> Iterator[None]:
    """A write that finds no room does not say where."""
    try:
        yield
    except OSError as error:
        if is_full_disk(error):
            error.filename = error.filename or str(path)
        raise


def names_in(folder: Path) -> list[str]:
    """Empty if there is no such folder. `glob` would also take one that cannot be read for an empty one."""
    try:
        return os.listdir(folder)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
