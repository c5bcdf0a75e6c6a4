"""Indexes and converted archives, kept away from the data, which may be read-only."""

import hashlib
import json
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

from rich.filesize import decimal

from kilonet.errors import InputError
from kilonet.formats.files import PRIVATE_MODE, publish, publishing
from kilonet.graph.tensor import ceil_div
from kilonet.host.cache import CACHE_VARIABLE, cache_folder
from kilonet.host.storage_faults import StorageError, raise_if_passing
from kilonet_workers.data.builder import measured
from kilonet_workers.data.doubts import Doubt
from kilonet_workers.data.index_file import read_index, write_index
from kilonet_workers.data.location import Stamp, stamp_of
from kilonet_workers.data.split import Reading, Split
from kilonet_workers.distributed.lease import Lease

# Raise one when the same files would now be indexed, or converted, otherwise.
_INDEX_GENERATION, _CONVERSION_GENERATION = 3, 2
# Folders show that files came or went, but only a file shows that it was written over.
_FILES_WATCHED = 16_384
_STAT_THREADS = 16
# After this long, an index is built without waiting for its lock, which a crashed node may still hold.
_INDEX_LOCK_TIMEOUT_S = 600
# A second change within one tick of the file system's clock would leave the same stamp.
_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


class Watch:
    """The files and folders that an index was made from, each as it was before it was read."""

    def __init__(self) -> None:
        self.stamps: dict[str, Stamp] = {}

    def add(self, *paths: str) -> None:
        fresh = dict(zip(paths, stamps_of(paths), strict=True))
        for path, stamp in fresh.items():
            self.stamps.setdefault(path, stamp)
        changed_ns = max((stamp[-1] for stamp in fresh.values() if stamp), default=0)
        tick_ns = _FINE_TICK_NS if changed_ns % 1_000_000_000 else _COARSE_TICK_NS
        if 0 <= (age_ns := time.time_ns() - changed_ns) < tick_ns:
            time.sleep((tick_ns - age_ns) / 1e9)


def cached_index(key: object, build: Callable[[Watch], Split], *, afresh: bool = False) -> Split:
    """Processes that share the cache build it once between them."""
    path = cache_folder() / "indexes" / f"{_hash(_INDEX_GENERATION, key)}.npz"
    if not afresh and (split := _if_valid(path)):
        return split
    with _index_lock(path):
        if not afresh and (split := _if_valid(path)):
            return split
        split = build(watch := Watch())
        spread = map(split.location, range(0, len(split), ceil_div(len(split), _FILES_WATCHED)))
        watch.add(*(location.path for location in spread if not location.member), *(a.path for a in split.archives))
        split = _as_stamped(split if split.content_digest else measured(split), watch.stamps)
        try:
            write_index(path, split, [watch.stamps, asdict(split.reading)])
        except StorageError:
            pass  # a process that does not share the lock is writing the same index
        except InputError as error:
            warning = f"the index will be made again at every start, as {error}. Set {CACHE_VARIABLE} to another folder"
            return replace(split, warnings=(*split.warnings, warning))
    return split


def cached_value(key: object, build: Callable[[Watch], Any], *, afresh: bool = False) -> Any:
    """What JSON makes of it. Without a cache it is built each time, of which the index has warned."""
    path = cache_folder() / "indexes" / f"{_hash(_INDEX_GENERATION, key)}.json"
    with suppress(OSError, ValueError, TypeError):
        value, stamps = json.loads(path.read_bytes())
        if not afresh and _are_current(stamps):
            return value
    content = json.dumps([build(watch := Watch()), watch.stamps])
    # No lock is needed: of several writers the last one wins, and a reader takes a partial file for a missing one.
    with suppress(InputError, OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        publish(path, content.encode())
    return json.loads(content)[0]


def converted(original: str, write: Callable[[BinaryIO], object], variant: str = "") -> Path:
    """The cached copy of a file, which `write` makes once. It takes the place of any made from an older original."""
    path = _place_of_copy(original, variant)
    if not path.exists():
        # Not flock: a node that missed the lock would delete a copy that another node is already reading.
        with exclusive(path.parent):
            if not path.exists():
                shutil.rmtree(path.parent, ignore_errors=True)
                check_room_to_convert([original], variant)
                path.parent.mkdir(exist_ok=True)
                with publishing(path, private=True) as file:
                    write(file)
    elif path.stat().st_mode & 0o077:  # as earlier releases left it
        with suppress(OSError):
            path.chmod(PRIVATE_MODE)
    return path


def check_room_to_convert(originals: Sequence[str], variant: str = "") -> None:
    needed_bytes = sum(Path(path).stat().st_size for path in originals if not _place_of_copy(path, variant).exists())
    if not needed_bytes:
        return
    folder = _place_of_copy(originals[0], variant).parent.parent
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    others = " and the files beside it" if len(originals) > 1 else ""
    need = f"converting {originals[0]}{others} needs {decimal(needed_bytes)} there"
    if not os.access(folder, os.W_OK):
        raise InputError(f"{cache_folder()}: cannot be written, and {need}. Set {CACHE_VARIABLE} to another folder")
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < needed_bytes:  # some file systems report no size
        raise InputError(
            f"{cache_folder()}: has {decimal(disk.free)} free, and {need}. Set {CACHE_VARIABLE} to another folder"
        )


def _place_of_copy(original: str, variant: str) -> Path:
    try:
        status = Path(original).stat()
    except OSError as error:
        raise InputError(f"{original}: {error.strerror}") from None
    folder, name = (
        _hash(_CONVERSION_GENERATION, key) for key in (original + variant, (status.st_size, status.st_mtime_ns))
    )
    return cache_folder() / "converted" / folder / name


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Holds a lease on `path`, first waiting for any process on any node that is writing it.

    If the folder cannot be written, the block runs without the lease, so that its own write reports the problem.
    """
    lease = Lease(Path(f"{path}.lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lease.take(math.inf)
    except OSError as error:
        raise_if_passing(error)
    try:
        yield
    finally:
        lease.release()


@contextmanager
def _index_lock(path: Path) -> Iterator[None]:
    """Waits for another process that is building the index at `path`, as far as flock can tell.

    Where flock is node-local, fails or times out, the block runs anyway, and the only cost is a repeated scan.
    """
    from filelock import FileLock  # slow to import, and a cached start takes no lock

    with ExitStack() as held:
        with suppress(OSError):
            # The fallback is a marker file, which a job that was killed on another node would leave behind.
            held.enter_context(FileLock(f"{path}.lock", timeout=_INDEX_LOCK_TIMEOUT_S, fallback_to_soft=False))
        yield


def _if_valid(path: Path) -> Split | None:
    try:
        split, (stamps, noted) = read_index(path)
    except InputError:
        return None
    reading = Reading(**noted | {"doubts": [Doubt(*doubt) for doubt in noted["doubts"]]})
    return _as_stamped(split.read_as(reading), stamps) if _are_current(stamps) else None


def _as_stamped(split: Split, stamps: dict[str, Stamp]) -> Split:
    """So that each read can tell whether its file is still the one that was indexed."""
    # The file system's clock may be ahead of this machine's.
    opened_ns = max([time.time_ns(), *(stamp[-1] for stamp in stamps.values() if stamp)])
    return replace(split, stamps={own.path: stamps[own.path] for own in split.archives}, opened_ns=opened_ns)


def _are_current(stamps: dict[str, Stamp]) -> bool:
    return stamps_of(tuple(stamps)) == list(stamps.values())


def stamps_of(paths: tuple[str, ...]) -> list[Stamp]:
    if len(paths) < _STAT_THREADS:
        return list(map(_stamp, paths))
    step = ceil_div(len(paths), _STAT_THREADS)
    with ThreadPoolExecutor(_STAT_THREADS) as threads:
        pieces = threads.map(lambda start: list(map(_stamp, paths[start : start + step])), range(0, len(paths), step))
        return [stamp for piece in pieces for stamp in piece]


def _stamp(path: str) -> Stamp:
    try:
        return stamp_of(os.stat(path))  # noqa: PTH116  (pathlib would take most of a cached start)
    except OSError as error:
        raise_if_passing(error)
        return []


def _hash(generation: int, key: object) -> str:
    return hashlib.sha256(ascii((generation, key)).encode()).hexdigest()[:24]
