"""Atomic writes of kilonet's own files, and lists of class names."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from kilonet.errors import InputError
from kilonet.host.storage_faults import StorageError
from kilonet.host.text import numbered_lines, read_limited

MAX_CLASSES = 1_000_000
_MAX_NAMES_BYTES = 64 << 20
PRIVATE_MODE = 0o600
_UNFINISHED = "partial"
_NAME_KEPT = 40  # characters of a name in its temporary one, which must stay within the file system's limit

Pieces = Sequence[bytes | memoryview]


def write_atomically(path: Path, *pieces: bytes | memoryview, private: bool = False) -> None:
    """Writes bytes to a file atomically, as `open_atomically` does."""
    with open_atomically(path, private=private) as file:
        file.writelines(pieces)


@contextmanager
def open_atomically(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Opens a file that appears at `path` only when the block ends. Only its owner can read a `private` one.

    It is flushed to disk and then renamed, so a crash leaves either the old file or the new one, and of several writers
    the last to finish wins. A killed writer leaves a hidden file for `remove_unfinished`. This is for kilonet's own
    files. `Outputs` writes those that a user names.
    """
    temporary = temporary_name(path, _UNFINISHED)
    with naming_write_errors(path):
        with open(temporary, "xb", opener=partial(os.open, mode=PRIVATE_MODE if private else 0o666)) as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                try:
                    temporary.replace(path)
                except FileNotFoundError:
                    raise StorageError(f"{path}: was removed by another process while being written") from None
            finally:
                temporary.unlink(missing_ok=True)
        flush_to_disk(path.parent)


def remove_unfinished(folder: Path, *prefixes: str) -> None:
    """Removes what `open_atomically` has not finished of the files whose names begin with any of the prefixes.

    Call it on taking those files over. That frees the room that killed writers took, and a writer that was only
    suspended gets a StorageError when it wakes, in place of replacing the new owner's file.
    """
    hidden_prefixes = tuple(f".{prefix[:_NAME_KEPT]}" for prefix in prefixes)
    with naming_write_errors(folder):
        for unfinished in folder.glob(f".*.{_UNFINISHED}"):
            if unfinished.name.startswith(hidden_prefixes):
                unfinished.unlink(missing_ok=True)


def temporary_name(target: Path, purpose: str) -> Path:
    """A hidden name beside the target that no other writer has."""
    return target.with_name(f".{target.name[:_NAME_KEPT]}.{secrets.token_hex(6)}.{purpose}")


@contextmanager
def naming_write_errors(path: Path) -> Iterator[None]:
    """Turns a system error in the block into an InputError that says that `path` cannot be written."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # not from a system call, so it came from the code that makes the content
            raise
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None


def is_stream(path: Path) -> bool:
    """Whether the path is a pipe, a device or a link to standard output, whose reader would miss a renamed file."""
    if not path.exists() or path.is_dir():
        return False
    with suppress(OSError):
        if path.is_symlink() and any(os.path.samestat(path.stat(), os.fstat(standard)) for standard in (1, 2)):
            return True
    return not path.is_file()


def flush_to_disk(path: Path) -> None:
    """Calls fsync on a file, or on a folder to make its renames durable."""
    # Some network file systems cannot flush a folder, and a folder that can be written need not be readable.
    with suppress(OSError) if path.is_dir() else nullcontext():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_class_names(path: Path) -> tuple[str, ...]:
    """Reads a file with one name a line, in class order. Blank lines are ignored."""
    content = read_limited(path, _MAX_NAMES_BYTES, "a list of class names")
    return tuple(line for _, line in numbered_lines(content, str(path)))


def encoded_class_names(names: Sequence[str], path: Path) -> bytes:
    """The content of a list of class names for `path`. Refuses a name that would not be read back unchanged."""
    for name in names:
        if name.strip().lstrip("\ufeff").encode(errors="replace").decode().splitlines() != [name]:
            raise InputError(
                f"{path}: cannot list the class {name!r}, as a name there is one line of UTF-8 with no space at either "
                "end. Rename the class"
            )
    return "".join(f"{name}\n" for name in names).encode()


def index_names(classes: int) -> tuple[str, ...]:
    """The names "0", "1", ... that stand in for classes without names."""
    return tuple(str(index) for index in range(classes))
