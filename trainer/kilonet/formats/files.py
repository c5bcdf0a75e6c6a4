"""Text files, and writes that are whole or absent."""

import os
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

Pieces = Sequence[bytes | memoryview]


def publish(path: Path, *pieces: bytes | memoryview, private: bool = False) -> None:
    with publishing(path, private=private) as file:
        file.writelines(pieces)


@contextmanager
def publishing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """For kilonet's own files, which have one writer at a time. Only its owner can read a `private` one.

    Flushes to disk and then renames, so that a crash leaves either the old file or the new one.
    """
    unfinished = path.parent / f".{path.name}.partial"
    with writing(path):
        unfinished.unlink(missing_ok=True)  # what a killed writer left may have another mode
        with open(unfinished, "xb", opener=partial(os.open, mode=PRIVATE_MODE if private else 0o666)) as file:

            def is_own() -> bool:
                """A writer that was suspended for long may wake to find that another has taken its place."""
                return unfinished.exists() and os.path.samestat(unfinished.stat(), os.fstat(file.fileno()))

            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                if not is_own():
                    raise StorageError(f"{path}: was removed or begun again by another process while being written")
                unfinished.replace(path)
            finally:
                if is_own():
                    unfinished.unlink()
        flush_to_disk(path.parent)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:  # not the system's, so it came from whatever makes the content
            raise
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None


def is_stream(path: Path) -> bool:
    """A pipe or a device, or the file that standard output was sent to. A rename would take those from their reader."""
    if not path.exists() or path.is_dir():
        return False
    with suppress(OSError):
        if path.is_symlink() and any(os.path.samestat(path.stat(), os.fstat(standard)) for standard in (1, 2)):
            return True
    return not path.is_file()


def flush_to_disk(path: Path) -> None:
    """A file's content, or a folder's names."""
    # Some network file systems cannot flush a folder, and a folder that can be written need not be readable.
    with suppress(OSError) if path.is_dir() else nullcontext():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_class_names(path: Path) -> tuple[str, ...]:
    """One name a line, in class order. Blank lines count for nothing."""
    content = read_limited(path, _MAX_NAMES_BYTES, "a list of class names")
    return tuple(line for _, line in numbered_lines(content, str(path)))


def encoded_class_names(names: Sequence[str], path: Path) -> bytes:
    """For a list at `path`. Refuses a name that would not be read back as it is."""
    for name in names:
        if name.strip().lstrip("\ufeff").encode(errors="replace").decode().splitlines() != [name]:
            raise InputError(
                f"{path}: cannot list the class {name!r}, as a name there is one line of UTF-8 with no space at either "
                "end. Rename the class"
            )
    return "".join(f"{name}\n" for name in names).encode()


def index_names(classes: int) -> tuple[str, ...]:
    """The names of classes that have none."""
    return tuple(str(index) for index in range(classes))
