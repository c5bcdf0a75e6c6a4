"""`--stage`: copies a data set's archives to each node's local disk or memory, once for all of the node's ranks."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

from rich.filesize import decimal

from kilonet.errors import InputError
from kilonet.formats.files import open_atomically, remove_unfinished
from kilonet.host.progress import progress
from kilonet.host.resources import available_bytes
from kilonet_workers.data.cache import exclusive
from kilonet_workers.data.discovery import DataSet
from kilonet_workers.data.location import Location, Stamp
from kilonet_workers.data.split import Split
from kilonet_workers.distributed.job import Job

MEMORY, TEMPORARY = "memory", "tmp"

_CHUNK_BYTES = 8 << 20
MAX_MEMORY_SHARE = 0.8  # of a node's available memory, which a staged copy may fill


def stage(job: Job, data: DataSet, destination: str, cleanup: ExitStack) -> tuple[DataSet, str]:
    """Concatenates all archives into one file on each node. All ranks must call this together.

    `destination` is "memory", "tmp" or a folder. Returns the data set that reads from the copy, and a line for the log.
    A copy in memory is freed when `cleanup` closes.
    """
    splits = data.train, data.validation
    job.on_all(lambda: check_stageable(data))
    stamps = {archive.path: split.stamps[archive.path] for split in splits for archive in split.archives}
    sizes = [size for size, *_ in stamps.values()]

    def copy() -> str:
        if destination == MEMORY:
            return _copy_to_memory(stamps, sum(sizes), cleanup)
        return _copy_to_disk(
            stamps, sum(sizes), Path(tempfile.gettempdir() if destination == TEMPORARY else destination)
        )

    copied = job.on_all(lambda: copy() if job.local_rank == 0 else None)
    path = next(path for host, path in job.comm.allgather((job.host, copied)) if host == job.host and path)
    if destination == MEMORY:
        path = job.on_all(lambda: _held_open(path, cleanup))
    starts = dict(zip(stamps, accumulate(sizes, initial=0), strict=False))

    def relocated(split: Split) -> Split:
        return replace(
            split, archives=tuple(archive._replace(path=path, start=starts[archive.path]) for archive in split.archives)
        )

    where = "memory" if destination == MEMORY else path
    loose = "" if data.validation.archives else "; the validation images are single files, and stay where they are"
    note = f"staged  {decimal(sum(sizes))} on each node, in {where}{loose}"
    return replace(data, train=relocated(data.train), validation=relocated(data.validation)), note


def check_stageable(data: DataSet) -> None:
    if not data.train.archives:
        raise InputError(f"--stage copies shards, and {data.train.source} has single files; use `kilonet data pack`")


def _copy_to_disk(stamps: Mapping[str, Stamp], size_bytes: int, folder: Path) -> str:
    """Returns the path of the copy, which stays there for the next job on this node."""
    user_folder = folder.absolute() / f"kilonet-{os.getuid()}"
    try:
        user_folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--stage {folder}: cannot be written: {error.strerror}") from None
    if user_folder.lstat().st_uid != os.getuid():
        raise InputError(f"--stage {folder}: {user_folder} belongs to another user")
    target = user_folder / f"{hashlib.sha256(ascii(stamps).encode()).hexdigest()[:16]}.staged"
    # Not flock: the folder may be one that nodes share, and one job would remove the copy that another is making.
    with exclusive(target):
        if not target.exists() or target.stat().st_size != size_bytes:
            remove_unfinished(user_folder, target.name)
            with open_atomically(target, private=True) as file:
                _check_room(size_bytes, shutil.disk_usage(folder).free, str(folder))
                _concatenate(stamps, size_bytes, file)
    return str(target)


def _copy_to_memory(stamps: Mapping[str, Stamp], size_bytes: int, cleanup: ExitStack) -> str:
    """Returns the path of a copy in anonymous memory, which the kernel frees however the job ends."""
    _check_room(size_bytes, MAX_MEMORY_SHARE * available_bytes(), MEMORY)
    descriptor = os.memfd_create("kilonet-staged")
    cleanup.callback(os.close, descriptor)
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        _concatenate(stamps, size_bytes, file)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _held_open(path: str, cleanup: ExitStack) -> str:
    """Opens `path` and returns a path through this process, so that no rank's loaders depend on another rank."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise InputError(
            f"--stage {MEMORY}: this rank cannot open the copy in another rank's memory ({error.strerror}), "
            "as happens with a container for each rank; use --stage /dev/shm"
        ) from None
    cleanup.callback(os.close, descriptor)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _check_room(size_bytes: int, free_bytes: float, destination: str) -> None:
    if size_bytes > free_bytes:
        raise InputError(
            f"--stage {destination}: has room for {decimal(int(free_bytes))}, and the data is {decimal(size_bytes)}; "
            "shrink it with `kilonet data pack --resize`"
        )


def _concatenate(stamps: Mapping[str, Stamp], size_bytes: int, target: BinaryIO) -> None:
    with progress("staging the data", size_bytes) as advance:
        for path, stamp in stamps.items():
            for start in range(0, stamp[0], _CHUNK_BYTES):
                piece = Location(path, start, min(_CHUNK_BYTES, stamp[0] - start), "a piece", stamp=stamp)
                advance(target.write(piece.read()))
