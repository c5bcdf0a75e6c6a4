"""Turns whatever goes wrong in the user's Python code into one message with the user's file and line."""

import bdb
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

from pydantic import ValidationError

from kilonet.errors import InputError

_LIBRARIES = {"kilonet", "kilonet_workers", "numpy", "scipy", "pydantic", "torch", *sys.stdlib_module_names}


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}"


class UserCodeError(InputError):
    """A mistake in the user's code, whose message already says where it is."""


def calling_line() -> Line | None:
    """The line of the user's code that called into `nn`. None if kilonet itself did, as for a shipped model."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        module = _module_of(frame)
        if module.partition(".")[0] not in _LIBRARIES:
            return Line(frame.f_code.co_filename, number)
        if module.startswith("kilonet.") and not module.startswith(("kilonet.nn", __name__)):
            return None
    return None


@contextmanager
def explained(locate: Callable[[Line | None], str]) -> Iterator[None]:
    """Raises any error as a UserCodeError. `locate` gets the user's last line in it, and starts the message."""
    try:
        yield
    except (UserCodeError, bdb.BdbQuit, KeyboardInterrupt):
        raise
    except BaseException as error:  # a call of exit() too
        raise UserCodeError(f"{locate(_failing_line(error))}: {_describe(error)}") from None


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _failing_line(error: BaseException) -> Line | None:
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return Line(error.filename, error.lineno)
    lines = [
        Line(frame.f_code.co_filename, number)
        for frame, number in traceback.walk_tb(error.__traceback__)
        if _module_of(frame).partition(".")[0] not in _LIBRARIES
    ]
    own = [line for line in lines if "-packages/" not in line.file]
    return (own or lines)[-1] if lines else None


def _describe(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        key = first["loc"][0] if first["loc"] else first.get("ctx", {}).get("key")
        problem = first["msg"].removeprefix("Value error, ")
        return ": ".join(str(part) for part in (error.title.removesuffix("Function"), key, problem) if part)
    return f"{type(error).__name__}: {error.msg if isinstance(error, SyntaxError) else error}"
