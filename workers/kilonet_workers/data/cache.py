"""The cache of indexes and converted archives. It is kept apart from the data, which may be read-only."""

import hashlib
import json
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

from rich.filesize import decimal

from kilonet.errors import InputError
from kilonet.formats.files import PRIVATE_MODE, open_atomically, remove_unfinished, write_atomically
from kilonet.graph.tensor import ceil_div
from kilonet.host.cache import CACHE_VARIABLE, build_lock, cache_folder
from kilonet.host.storage_faults import StorageError, raise_if_transient
from kilonet_workers.data.ambiguity import Ambiguity
from kilonet_workers.data.builder import with_digests
from kilonet_workers.data.index_file import read_index, write_index
from kilonet_workers.data.location import Stamp, stamp_of
from kilonet_workers.data.split import Provenance, Split
from kilonet_workers.distributed.lease import Lease

# Increase one when a change to the code would index, or convert, the same files differently.
_INDEX_GENERATION, _CONVERSION_GENERATION = 4, 2
# A folder's stamp shows that files were added or removed, but not that one was overwritten. So some files are watched.
_FILES_WATCHED = 16_384
_STAT_THREADS = 16
_AMBIGUITIES_KEY = "doubts"  # its name in a cached index
# After this long, an index is built without waiting for its lock, which a crashed node may still hold.
_INDEX_LOCK_TIMEOUT_S = 600
# A second change within one tick of the file system's clock would leave the same stamp.
_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


class WatchedFiles:
    """The files and folders that a cached result depends on, each with its stamp from before it was read."""

    def __init__(self) -> None:
        self.stamps: dict[str, Stamp] = {}

    def add(self, *paths: str) -> None:
        """Stamps the paths. If one has only just changed, waits until a further change would alter its stamp."""
        current = dict(zip(paths, stamps_of(paths), strict=True))
        for path, stamp in current.items():
            self.stamps.setdefault(path, stamp)
        changed_ns = max((stamp[-1] for stamp in current.values() if stamp), default=0)
        tick_ns = _FINE_TICK_NS if changed_ns % 1_000_000_000 else _COARSE_TICK_NS
        if 0 <= (age_ns := time.time_ns() - changed_ns) < tick_ns:
            time.sleep((tick_ns - age_ns) / 1e9)


def cached_index(key: object, build: Callable[[WatchedFiles], Split], *, rebuild: bool = False) -> Split:
    """Returns the cached index for `key`, or builds and caches it if any file that it depends on has changed.

    `build` adds everything that it reads to the WatchedFiles that it is given.
    """
    path = cache_folder() / "indexes" / f"{_hash(_INDEX_GENERATION, key)}.npz"
    if not rebuild and (split := _load_if_current(path)):
        return split
    with build_lock(Path(f"{path}.lock"), _INDEX_LOCK_TIMEOUT_S):
        if not rebuild and (split := _load_if_current(path)):
            return split
        split = build(watch := WatchedFiles())
        watched = map(split.location, range(0, len(split), ceil_div(len(split), _FILES_WATCHED)))
        loose_files = [location.path for location in watched if not location.member]
        watch.add(*loose_files, *(archive.path for archive in split.archives))
        split = _with_stamps(split if split.content_digest else with_digests(split), watch.stamps)
        try:
            remove_unfinished(path.parent, path.name)
            write_index(path, split, [watch.stamps, _provenance_to_json(split.provenance)])
        except StorageError:
            pass  # a process that does not share the lock is writing the same index
        except InputError as error:
            warning = f"the index will be made again at every start, as {error}. Set {CACHE_VARIABLE} to another folder"
            return replace(split, warnings=(*split.warnings, warning))
    return split


def cached_value(key: object, build: Callable[[WatchedFiles], Any], *, rebuild: bool = False) -> Any:
    """Like `cached_index`, for any JSON value. The result has always been through JSON, so tuples become lists.

    If the cache cannot be written, the value is built each time. `cached_index` has already warned about that.
    """
    path = cache_folder() / "indexes" / f"{_hash(_INDEX_GENERATION, key)}.json"
    with suppress(OSError, ValueError, TypeError):
        value, stamps = json.loads(path.read_bytes())
        if not rebuild and _are_current(stamps):
            return value
    content = json.dumps([build(watch := WatchedFiles()), watch.stamps])
    # No lock is needed: of several writers the last one wins.
    with suppress(InputError, OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_unfinished(path.parent, path.name)
        write_atomically(path, content.encode())
    return json.loads(content)[0]


def converted(original: str, write: Callable[[BinaryIO], object], variant: str = "") -> Path:
    """Returns the path of a file's converted copy, which `write` makes the first time.

    It replaces any copy of an older version of `original`. `variant` tells apart different conversions of one file.
    """
    path = _path_of_copy(original, variant)
    if not path.exists():
        # Not flock: a node that missed the lock would delete a copy that another node is already reading.
        with exclusive(path.parent):
            if not path.exists():
                shutil.rmtree(path.parent, ignore_errors=True)
                check_room_to_convert([original], variant)
                path.parent.mkdir(exist_ok=True)
                with open_atomically(path, private=True) as file:
                    write(file)
    elif path.stat().st_mode & 0o077:  # as earlier releases left it
        with suppress(OSError):
            path.chmod(PRIVATE_MODE)
    return path


def check_room_to_convert(originals: Sequence[str], variant: str = "") -> None:
    """Raises InputError unless the cache can hold a copy of each of `originals` that has none yet."""
    needed_bytes = sum(Path(path).stat().st_size for path in originals if not _path_of_copy(path, variant).exists())
    if not needed_bytes:
        return
    folder = _path_of_copy(originals[0], variant).parent.parent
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


def _path_of_copy(original: str, variant: str) -> Path:
    """converted/HASH_OF_PATH/HASH_OF_SIZE_AND_MTIME, so that each original has a folder for its current copy."""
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
        raise_if_transient(error)
    try:
        yield
    finally:
        lease.release()


def _load_if_current(path: Path) -> Split | None:
    """The cached index, or None if it is missing, damaged or out of date."""
    try:
        split, (stamps, stored) = read_index(path)
    except InputError:
        return None
    if not _are_current(stamps):
        return None
    return _with_stamps(replace(split, provenance=_provenance_from_json(stored)), stamps)


def _provenance_to_json(provenance: Provenance) -> dict[str, Any]:
    stored = asdict(provenance)
    stored[_AMBIGUITIES_KEY] = stored.pop("ambiguities")
    return stored


def _provenance_from_json(stored: dict[str, Any]) -> Provenance:
    ambiguities = [Ambiguity(*fields) for fields in stored.pop(_AMBIGUITIES_KEY)]
    return Provenance(**stored, ambiguities=ambiguities)


def _with_stamps(split: Split, stamps: dict[str, Stamp]) -> Split:
    """The split with the stamps and time that let each read check that its file has not changed since."""
    # The file system's clock may be ahead of this machine's.
    opened_ns = max([time.time_ns(), *(stamp[-1] for stamp in stamps.values() if stamp)])
    return replace(
        split, stamps={archive.path: stamps[archive.path] for archive in split.archives}, opened_ns=opened_ns
    )


def _are_current(stamps: dict[str, Stamp]) -> bool:
    return stamps_of(tuple(stamps)) == list(stamps.values())


def stamps_of(paths: tuple[str, ...]) -> list[Stamp]:
    """The current stamp of each path, which is empty if the path does not exist. Many are read on threads."""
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
        raise_if_transient(error)
        return []


def _hash(generation: int, key: object) -> str:
    return hashlib.sha256(ascii((generation, key)).encode()).hexdigest()[:24]
