"""Small text files, and writes that are whole or absent."""

import os
from contextlib import nullcontext, suppress
from pathlib import Path

from kilonet.errors import InputError

MAX_CLASSES = 1_000_000
_MAX_NAMES_BYTES = 64 << 20


def publish(path: Path, *pieces: bytes | memoryview) -> None:
    """Flushes to disk and then renames, so that a crash leaves either the old file or the new one."""
    unfinished = path.parent / f".{path.name}.partial"
    try:
        with unfinished.open("wb") as file:
            try:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
                unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)
        flush_to_disk(path.parent)
    except OSError as error:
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
    try:
        if path.stat().st_size > _MAX_NAMES_BYTES:
            raise InputError(f"{path}: larger than {_MAX_NAMES_BYTES} bytes, the limit for a list of class names")
        lines = path.read_text("utf-8-sig").split("\n")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    return tuple(line.strip() for line in lines if line.strip())


def index_names(classes: int) -> tuple[str, ...]:
    """The names of classes that have none."""
    return tuple(str(index) for index in range(classes))
