"""Text files, and writes that are whole or absent."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from kilonet.errors import InputError
from kilonet.text import numbered_lines, read_limited

MAX_CLASSES = 1_000_000
_MAX_NAMES_BYTES = 64 << 20


def publish(path: Path, *pieces: bytes | memoryview) -> None:
    with publishing(path) as file:
        file.writelines(pieces)


@contextmanager
def publishing(path: Path) -> Iterator[BinaryIO]:
    """Flushes to disk and then renames, so that a crash leaves either the old file or the new one."""
    unfinished = path.parent / f".{path.name}.partial"
    try:
        with unfinished.open("wb") as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)
        flush_to_disk(path.parent)
    except OSError as error:
        if error.errno is None:  # not the system's, so it came from whatever makes the content
            raise
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None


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


def index_names(classes: int) -> tuple[str, ...]:
    """The names of classes that have none."""
    return tuple(str(index) for index in range(classes))
