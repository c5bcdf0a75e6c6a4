"""Checks that all ranks have the same inputs. If they did not, they would hang, or train on a mixture."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from kilonet.errors import InputError
from kilonet_workers.distributed.job import Job

Opened = TypeVar("Opened")


def check_agreement(job: Job, subject: str, difference: str | None) -> None:
    """Raises on all ranks if any has a `difference` from rank 0 in the `subject`, such as "recipes"."""

    def check() -> None:
        if difference:
            raise InputError(f"the ranks see different {subject}: {difference}")

    job.on_all(check)


def open_on_all(
    job: Job, open_files: Callable[[], Opened], paths_of: Callable[[Opened], Iterable[Path]]
) -> tuple[Opened, Opened]:
    """Opens something on rank 0, and again only on ranks that see other files at its paths, such as local copies.

    Returns what rank 0 opened and what this rank should use, for the caller to compare.
    """
    first = job.on_first(open_files)
    paths = list(paths_of(first))
    first_identities = job.comm.broadcast(list(map(_identity, paths)))

    def open_own() -> Opened:
        sees_same_files = job.is_first or list(map(_identity, paths)) == first_identities
        return first if sees_same_files else open_files()

    return first, job.on_all(open_own)


def _identity(path: Path) -> tuple[object, ...]:
    """A value that all nodes agree on for one file of a shared file system, but not for copies of it."""
    # Device numbers are left out, because they differ between nodes.
    return (path.absolute(), path.stat().st_ino, path.stat().st_ctime_ns) if path.exists() else ()
