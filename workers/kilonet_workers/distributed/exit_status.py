"""The exit statuses of commands other than 0, and the status and message that each kind of error gets."""

from kilonet.errors import InputError
from kilonet.host.storage_faults import is_transient

FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 75  # with a checkpoint saved; sysexits.h's "try again"
INTERRUPTED_UNSAVED = 130


def status_for(error: Exception) -> int:
    """BAD_INPUT or FAILED. The Slurm script and --restarts retry a failure, but never bad input."""
    names_a_file = isinstance(error, OSError) and error.filename
    return BAD_INPUT if (isinstance(error, InputError) or names_a_file) and not is_transient(error) else FAILED


def lines_for(error: Exception) -> tuple[str, ...]:
    """The error's message, and then any lines to show indented below it."""
    if isinstance(error, InputError):
        return error.lines
    if isinstance(error, OSError) and error.filename:
        return (f"{error.filename}: {error.strerror}",)
    return (str(error) or ("out of memory" if isinstance(error, MemoryError) else type(error).__name__),)
