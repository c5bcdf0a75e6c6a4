"""Turns what `kilonet.train` is handed into a RECIPE argument and KEY=VALUE overrides.

A module or a function cannot be part of a recipe, so a label such as <focal> takes its place there.
"""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import yaml

from kilonet import nn
from kilonet.errors import InputError
from kilonet.models.python import PythonModel
from kilonet.user_code import UserFunction, handed
from kilonet.user_code.references import object_label

_FUNCTION_KEYS = ("loss", "augment.custom")


class HandedObjects:
    """The objects, by their labels."""

    def __init__(self) -> None:
        self.models: dict[str, PythonModel] = {}
        self.functions: dict[str, UserFunction] = {}

    def recipe(self, given: object) -> str:
        return os.fspath(given) if isinstance(given, str | os.PathLike) else self._model(given, "recipe")

    def overrides(self, keys: Mapping[str, Any]) -> list[str]:
        if not isinstance(keys, Mapping):
            raise InputError('overrides: should be a dict of recipe keys, such as {"optimizer.lr": 0.1}')
        return [f"{key}={_as_yaml(self._plain(str(key), value))}" for key, value in keys.items()]

    def _plain(self, key: str, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, str | os.PathLike):
            return str(os.fspath(value))
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, Mapping):
            return {self._plain(key, name): self._plain(f"{key}.{name}", inner) for name, inner in value.items()}
        if isinstance(value, list | tuple | range):
            return [self._plain(key, item) for item in value]
        if key == "model":
            return self._model(value, "overrides: model")
        if key in _FUNCTION_KEYS and callable(value):
            function = handed(value, key.rpartition(".")[2], taken=self.functions)
            return self.functions.setdefault(function.reference, function).reference
        remedies = {"callbacks": "; pass it in callbacks=[...]", "distill.teacher": "; save it, and give its path"}
        raise InputError(f"overrides: {key}: cannot be a {type(value).__name__}{remedies.get(key, '')}")

    def _model(self, given: Any, name: str) -> str:
        is_torch = any(kind.__module__.startswith("torch.") for kind in type(given).__mro__)
        if is_torch or not callable(given):
            kind = "module of PyTorch's" if is_torch else type(given).__name__
            raise InputError(f"{name}: should be a name, a path or a module of kilonet.nn, not a {kind}")
        is_module = isinstance(given, nn.Module)
        label = object_label(getattr(given, "__name__", type(given).__name__).strip("<>"))
        self.models[label] = PythonModel((lambda classes: given) if is_module else given, label)
        return label


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quotes all but single words, as kilonet reads more forms as numbers than PyYAML does, such as 1e5."""
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if text.isidentifier() else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def _as_yaml(value: Any) -> str:
    text = yaml.dump(
        value, Dumper=_Dumper, default_flow_style=True, width=math.inf, allow_unicode=True, sort_keys=False
    )
    return text.removesuffix("\n").removesuffix("\n...")
