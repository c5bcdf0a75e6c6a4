"""Writes every file that a user names: atomically, and without replacing anything that they may want to keep."""

import fcntl
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kilonet.errors import InputError
from kilonet.formats.files import flush_to_disk, is_stream, naming_write_errors, temporary_name
from kilonet.formats.runs import is_file_of_run

# Tells whether an existing file is an earlier output of the kind being written, which may then be replaced.
IsEarlier = Callable[[Path], bool]
# A file's bytes in pieces. If it is a generator, only one piece is in memory at a time.
Content = Iterable[bytes | memoryview]

_FIRST_BYTES = 4096


def first_bytes(path: Path) -> bytes:
    """The first few kilobytes of a file, which are enough to recognise its kind."""
    with path.open("rb") as file:
        return file.read(_FIRST_BYTES)


class Outputs:
    """Writes the output files of one command.

    Without `force` it refuses to replace one of the command's `inputs`, a run's file, a read-only file, or any file
    that is not an earlier output of the same kind. `switch` is what messages tell the user to give for `force`.
    """

    def __init__(self, inputs: Iterable[Path | None] = (), *, force: bool = False, switch: str = "--force") -> None:
        self._inputs, self.force, self._switch = list(filter(None, inputs)), force, switch

    def is_input(self, path: Path) -> bool:
        return path.exists() and any(source.exists() and source.samefile(path) for source in self._inputs)

    def check(self, path: Path, is_earlier: IsEarlier) -> None:
        """Raises InputError if `write` would refuse the path. Call it before long work, to fail early."""
        with naming_write_errors(path):
            if is_stream(path):
                return
            target = _target(path)
            if target.is_dir():
                raise InputError(f"{path}: is a folder; name a file")
            if not os.access(target.parent, os.W_OK):
                raise InputError(f"{path}: cannot be written; its folder must exist and be yours to write in")
            if not self.force and (reason := self._why_protected(target, is_earlier)):
                raise InputError(f"{path}: {reason}; choose another name, or give {self._switch} to replace it")

    def write(self, files: Mapping[Path, Content | None], is_earlier: IsEarlier) -> None:
        """Writes all of the files or none of them. A file whose content is None is removed."""
        for path in files:
            self.check(path, is_earlier)
        with ExitStack() as cleanup:
            streams = {path: pieces for path, pieces in files.items() if is_stream(path)}
            staged = {
                path: None if pieces is None else cleanup.enter_context(_staged(path, pieces))
                for path, pieces in files.items()
                if path not in streams
            }
            for path, pieces in streams.items():
                with naming_write_errors(path), path.open("ab") as stream:
                    stream.writelines(pieces or ())
            if staged:
                with _folder_lock(_target(next(iter(staged))).parent):
                    for path in staged:  # again, as another program may have been quicker
                        self.check(path, is_earlier)
                    _move_into_place(staged)

    def _why_protected(self, target: Path, is_earlier: IsEarlier) -> str | None:
        """Why a file must not be replaced without `force`, or None if it may be."""
        if self.is_input(target):
            return "is one of the inputs"
        if is_file_of_run(target):
            return "belongs to a run"
        if not target.exists() or not target.stat().st_size:
            return None
        if not is_earlier(target):
            return "is there already, and is not an earlier output of this kind"
        return None if os.access(target, os.W_OK) else "is read-only"


def _target(path: Path) -> Path:
    return Path(os.path.realpath(path))


@contextmanager
def _staged(path: Path, pieces: Content) -> Iterator[Path]:
    """Writes the content to a temporary file with the target's owner and mode, and yields its path."""
    target = _target(path)
    temporary = temporary_name(target, "partial")
    try:
        with naming_write_errors(path), temporary.open("xb") as file:
            if target.exists():
                earlier = target.stat()
                with suppress(PermissionError):
                    os.fchown(file.fileno(), earlier.st_uid if os.geteuid() == 0 else -1, earlier.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(earlier.st_mode))
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def _folder_lock(folder: Path) -> Iterator[None]:
    with ExitStack() as held:
        with suppress(OSError):  # without locks, each single file is still replaced atomically
            held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _move_into_place(staged: Mapping[Path, Path | None]) -> None:
    """Renames the temporary files to their targets, and rolls back on an error.

    With several files, all the old ones are moved away first, so that not even a kill leaves old files beside new ones.
    """
    targets = {path: _target(path) for path in staged}
    replaced: Sequence[Path] = [path for path in staged if len(staged) > 1 and targets[path].exists()]
    aside = {path: temporary_name(targets[path], "old") for path in replaced}
    with ExitStack() as rollback:
        for path, old in aside.items():
            with naming_write_errors(path):
                targets[path].rename(old)
            rollback.callback(old.rename, targets[path])
        for path, temporary in staged.items():
            if temporary:
                with naming_write_errors(path):
                    temporary.rename(targets[path])
                if len(staged) > 1:
                    rollback.callback(targets[path].unlink)
        rollback.pop_all()
    for old in aside.values():
        old.unlink()
    for folder in {target.parent for target in targets.values()}:
        flush_to_disk(folder)
