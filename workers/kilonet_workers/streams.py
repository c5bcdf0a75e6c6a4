"""Standard output and error that may be closed, or lose their reader, without ending a run."""

import io
import os
import select
import sys
from contextlib import suppress
from typing import Any


def fill_closed_streams() -> None:
    """Or the next file to be opened would get a closed one's number, and all that a library prints."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
        name = ("stdin", "stdout", "stderr")[descriptor]
        stream = open(descriptor, "w" if descriptor else "r", encoding="utf-8", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    os.close(descriptor)


def outlive_readers() -> None:
    """From now on, what cannot be written to them is dropped."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if (stream := getattr(sys, name)) is getattr(sys, f"__{name}__"):
            file = _Dropping(descriptor, "w", closefd=False)
            setattr(sys, name, io.TextIOWrapper(file, stream.encoding, "backslashreplace", line_buffering=True))


def write_or_drop(descriptor: int, content: bytes) -> None:
    with suppress(OSError):
        while content:
            try:
                content = content[os.write(descriptor, content) :]
            except BlockingIOError:
                select.select([], [descriptor], [])


class _Dropping(io.FileIO):
    def write(self, content: Any) -> int:
        write_or_drop(self.fileno(), bytes(content))
        return len(content)
