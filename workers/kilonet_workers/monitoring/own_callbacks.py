"""Loads the user's callbacks, and refuses one that would fail or go unused."""

import inspect
from collections.abc import Sequence
from typing import get_args

from kilonet.errors import InputError, suggestion
from kilonet.formats.snapshot import Snapshot
from kilonet.user_code.mistakes import explained
from kilonet_workers.monitoring.callbacks import Callback, Hook


def load_callbacks(start: Snapshot, handed: Sequence[object] = ()) -> list[Callback]:
    """Runs the files of the recipe's `callbacks`, and checks those and the handed ones."""
    callbacks = []
    for reference in start.recipe.callbacks:
        if (function := start.code.get(reference)) is None:
            raise InputError(f"callbacks: the run has no copy of {reference}; give callbacks={reference} to read it")
        with function.blamed():
            callbacks.append(_checked(function.load()))
    with explained(lambda line: str(line or "callbacks")):
        return [*callbacks, *map(_checked, handed)]


def _checked(given: object) -> Callback:
    callback = given() if isinstance(given, type) and issubclass(given, Callback) else given
    if not isinstance(callback, Callback):
        name = getattr(given, "__name__", type(given).__name__)
        raise InputError(f"'{name}' should be a subclass of kilonet.Callback, or an instance of one")
    kind, hooks = type(callback).__name__, get_args(Hook)
    for name in dir(type(callback)):
        if name in hooks:
            expected = list(inspect.signature(getattr(Callback, name)).parameters)
            try:
                inspect.signature(getattr(callback, name)).bind(*expected[1:])
            except TypeError:
                raise InputError(f"{kind}.{name} should take ({', '.join(expected)})") from None
        elif name.startswith("on_"):
            hint = "write on_validation, which follows each epoch" if "epoch" in name else suggestion(name, hooks)
            raise InputError(f"{kind}.{name} would never be called; {hint}")
    return callback
