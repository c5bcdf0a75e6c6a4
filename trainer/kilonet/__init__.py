"""kilonet's trainer: all that one process computes. `kilonet.load` opens a model, and `kilonet.train` starts a run."""

import importlib
from typing import TYPE_CHECKING, Any

from kilonet.errors import InputError

if TYPE_CHECKING:
    from kilonet import nn
    from kilonet.model import Model, load
    from kilonet_workers.cli.api import Callback, Run, StopTraining, train

__all__ = ["Callback", "InputError", "Model", "Run", "StopTraining", "load", "nn", "train"]


def __getattr__(name: str) -> Any:
    # Loader processes import this package for its image code alone, so the engine loads on first use.
    if name in ("Model", "load"):
        from kilonet import model

        return getattr(model, name)
    if name in ("Callback", "Run", "StopTraining", "train"):
        from kilonet_workers.cli import api

        return getattr(api, name)
    if name == "nn":
        return importlib.import_module("kilonet.nn")
    raise AttributeError(f"module 'kilonet' has no attribute {name!r}")
