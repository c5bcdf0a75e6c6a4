"""Prints lines for people. Users' text stays text: no markup is read, and control characters are spelled out."""

import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TextIO

from kilonet.formats.files import is_stream
from kilonet.host.formatting import printable, table
from kilonet.host.storage_faults import naming_full_disk
from kilonet_workers.cli.streams import write_or_drop

# mpiexec gives ranks a pipe, so `-n` tells them the width of the terminal behind it.
COLUMNS_VARIABLE = "KILONET_TERMINAL_COLUMNS"
STANDARD_OUTPUT = "standard output"


def say(line: str = "") -> None:
    """Prints a line on standard output."""
    with naming_full_disk(STANDARD_OUTPUT):
        print(printable(line), flush=True)


def say_wrote(path: Path, about: str = "") -> None:
    """Names a file that was written, on standard error if the file itself is standard output or a pipe."""
    (complain if is_stream(path) else say)(f"wrote {path}{about}")


def complain(message: str, *indented: str) -> None:
    """Prints a message on standard error, after "kilonet: ", with any further lines indented below it."""
    sys.stderr.write(f"kilonet: {printable(message)}\n" + "".join(f"  {printable(line)}\n" for line in indented))
    sys.stderr.flush()


def show_cursor() -> None:
    """Shows the cursor that a progress bar has hidden, for an exit that gives the bar no time to do so."""
    if terminal_columns():
        write_or_drop(1, b"\x1b[?25h")


def exit_at_once(status: int, message: str | None = None) -> NoReturn:
    """Ends the process from any thread, without waiting for the main one or running any clean-up."""
    with suppress(OSError):  # the output may have gone with the launcher
        show_cursor()
        if message:
            complain(message)
    os._exit(status)


def say_table(rows: Sequence[Sequence[str]], left_columns: int) -> None:
    for line in table(rows, left_columns):
        say(line)


def terminal_columns(stream: TextIO | None = None) -> int | None:
    """The width of the terminal behind the stream, by default standard output, or None if there is none."""
    if os.environ.get("TERM") == "dumb":
        return None
    # Open MPI gives its ranks a pseudo-terminal even when its own output goes to a file.
    if (stream or sys.stdout).isatty() and "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return shutil.get_terminal_size().columns
    return int(os.environ[COLUMNS_VARIABLE]) if COLUMNS_VARIABLE in os.environ else None
