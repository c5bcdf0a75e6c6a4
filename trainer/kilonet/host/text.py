"""Reads small files within a size limit, and splits text into numbered lines."""

import io
import os
from collections.abc import Iterator
from pathlib import Path

from kilonet.errors import InputError


def read_limited(path: Path, max_bytes: int, kind: str) -> bytes:
    """Reads a file or pipe of at most `max_bytes`. `kind` describes it in the error message, as "a cfg" does."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            content = b"" if size > max_bytes else file.read(size or max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if max(size, len(content)) > max_bytes:
        raise InputError(f"{path}: larger than {max_bytes} bytes, the limit for {kind}")
    return content


def numbered_lines(content: bytes, name: str, *, keep_tabs: bool = False) -> Iterator[tuple[int, str]]:
    """Yields each line of UTF-8 text that is not blank, stripped, with its number from 1."""
    try:
        for number, line in enumerate(io.TextIOWrapper(io.BytesIO(content), "utf-8-sig"), start=1):
            if "\0" in line:
                raise UnicodeError
            if stripped := line.strip():
                yield number, line.strip(" \n") if keep_tabs else stripped
    except UnicodeError:
        raise InputError(f"{name}: not UTF-8 text; save it as UTF-8") from None
