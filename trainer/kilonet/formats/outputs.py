"""The one way in which a file that the user names is written."""

import fcntl
import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kilonet.errors import InputError
from kilonet.formats.files import Pieces, flush_to_disk, is_stream, writing
from kilonet.formats.runs import is_file_of_run

# Whether a file that is there is an earlier output of the kind that is being written.
IsEarlier = Callable[[Path], bool]

_OPENING_BYTES = 4096


def opening_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_OPENING_BYTES)


class Outputs:
    def __init__(self, inputs: Iterable[Path | None] = (), *, force: bool = False, switch: str = "--force") -> None:
        """`switch` is how the user asks for `force`."""
        self._inputs, self.force, self._switch = list(filter(None, inputs)), force, switch

    def is_input(self, path: Path) -> bool:
        return path.exists() and any(own.exists() and own.samefile(path) for own in self._inputs)

    def check(self, path: Path, is_earlier: IsEarlier) -> None:
        """Refuses what `write` would. For use before long work."""
        with writing(path):
            if is_stream(path):
                return
            target = _target(path)
            if target.is_dir():
                raise InputError(f"{path}: is a folder; name a file")
            if not os.access(target.parent, os.W_OK):
                raise InputError(f"{path}: cannot be written; its folder must exist and be yours to write in")
            if not self.force and (loss := self._loss(target, is_earlier)):
                raise InputError(f"{path}: {loss}; choose another name, or give {self._switch} to replace it")

    def write(self, files: Mapping[Path, Pieces | None], is_earlier: IsEarlier) -> None:
        """All of the files, or none. One whose content is None is removed."""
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
                with writing(path), path.open("ab") as stream:
                    stream.writelines(pieces or ())
            if staged:
                with _taking_turns(_target(next(iter(staged))).parent):
                    for path in staged:  # again, as another program may have been quicker
                        self.check(path, is_earlier)
                    _move_into_place(staged)

    def _loss(self, target: Path, is_earlier: IsEarlier) -> str | None:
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


def _beside(target: Path, purpose: str) -> Path:
    """A name that no other writer has."""
    return target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.{purpose}")


@contextmanager
def _staged(path: Path, pieces: Pieces) -> Iterator[Path]:
    target = _target(path)
    unfinished = _beside(target, "partial")
    try:
        with writing(path), unfinished.open("xb") as file:
            if target.exists():
                earlier = target.stat()
                with suppress(PermissionError):
                    os.fchown(file.fileno(), earlier.st_uid if os.geteuid() == 0 else -1, earlier.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(earlier.st_mode))
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        yield unfinished
    finally:
        unfinished.unlink(missing_ok=True)


@contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    with ExitStack() as held:
        with suppress(OSError):  # without locks, each single file is still one writer's
            held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _move_into_place(staged: Mapping[Path, Path | None]) -> None:
    """Of several files, all the old ones go first, so that not even a kill leaves old beside new."""
    targets = {path: _target(path) for path in staged}
    replaced: Sequence[Path] = [path for path in staged if len(staged) > 1 and targets[path].exists()]
    aside = {path: _beside(targets[path], "old") for path in replaced}
    with ExitStack() as undoing:
        for path, old in aside.items():
            with writing(path):
                targets[path].rename(old)
            undoing.callback(old.rename, targets[path])
        for path, unfinished in staged.items():
            if unfinished:
                with writing(path):
                    unfinished.rename(targets[path])
                if len(staged) > 1:
                    undoing.callback(targets[path].unlink)
        undoing.pop_all()
    for old in aside.values():
        old.unlink()
    for folder in {target.parent for target in targets.values()}:
        flush_to_disk(folder)
