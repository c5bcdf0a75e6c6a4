"""The text of a function that has no file of its own, by which a resume notices that it has changed."""

import inspect
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial

_PLAIN = bool, int, float, str, type(None)


def describe(function: object) -> str:
    """Its source, the plain values that it reads, and the same for the functions of its module that it calls."""
    return "".join(_parts(function, set()))


def file_of(function: object) -> str | None:
    """The file that defines a function, or the code that calling an object runs."""
    while isinstance(function, partial):
        function = function.func
    called = function if inspect.isfunction(function) else getattr(function, "forward", type(function).__call__)
    return getattr(getattr(called, "__code__", None), "co_filename", None)


def _parts(function: object, seen: set[int]) -> Iterator[str]:
    seen.add(id(function))
    used: Mapping[str, object]
    if isinstance(function, partial):
        used = {"function": function.func, "arguments": function.args, **function.keywords}
    elif inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        used = {**variables.globals, **variables.nonlocals}
    else:
        used = getattr(function, "__dict__", {})
    with suppress(OSError, TypeError):  # as for code that was typed at a prompt
        if not isinstance(function, partial):
            yield textwrap.dedent(inspect.getsource(function if inspect.isfunction(function) else type(function)))
    for name, value in used.items():
        if _is_plain(value):
            yield f"{name} = {value!r}\n"
        elif inspect.isfunction(value) and id(value) not in seen and _belongs_to(value, function):
            yield from _parts(value, seen)


def _belongs_to(called: object, caller: object) -> bool:
    return isinstance(caller, partial) or called.__module__ == caller.__module__


def _is_plain(value: object) -> bool:
    # Not a list, which may be a record that the function adds to.
    return isinstance(value, _PLAIN) or (isinstance(value, tuple) and all(map(_is_plain, value)))
