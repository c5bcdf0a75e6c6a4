"""Lines for people. Users' text stays text: no markup is read, and control characters are spelled out."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from kilonet.formats.files import is_stream
from kilonet.host.formatting import printable, table
from kilonet.host.storage_faults import naming_full_disk
from kilonet_workers.cli.streams import write_or_drop

# mpiexec gives ranks a pipe, so `-n` tells them the width of the terminal behind it.
COLUMNS_VARIABLE = "KILONET_TERMINAL_COLUMNS"
STANDARD_OUTPUT = "standard output"


def say(line: str = "") -> None:
    with naming_full_disk(STANDARD_OUTPUT):
        print(printable(line), flush=True)


def say_wrote(path: Path, about: str = "") -> None:
    """On standard error if the file is a pipe or standard output, whose reader expects only its content."""
    (complain if is_stream(path) else say)(f"wrote {path}{about}")


def complain(message: str, *indented: str) -> None:
    sys.stderr.write(f"kilonet: {printable(message)}\n" + "".join(f"  {printable(line)}\n" for line in indented))
    sys.stderr.flush()


def show_cursor() -> None:
    """For an exit that gives the progress bar no time to do so."""
    if terminal_columns():
        write_or_drop(1, b"\x1b[?25h")


def say_table(rows: Sequence[Sequence[str]], left_columns: int) -> None:
    for line in table(rows, left_columns):
        say(line)


def terminal_columns(stream: TextIO | None = None) -> int | None:
    """None unless a person is watching the stream, by default standard output."""
    if os.environ.get("TERM") == "dumb":
        return None
    # Open MPI gives its ranks a pseudo-terminal even when its own output goes to a file.
    if (stream or sys.stdout).isatty() and "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return shutil.get_terminal_size().columns
    return int(os.environ[COLUMNS_VARIABLE]) if COLUMNS_VARIABLE in os.environ else None
