"""Models that a Python function builds: a shipped one, or `model` or `layers` in a user's file."""

import hashlib
import inspect
import random
import runpy
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeGuard

import numpy as np

from kilonet import nn
from kilonet.config.documents import Document
from kilonet.errors import InputError, suggestion
from kilonet.layers.layer_list import LayerList
from kilonet.models.layer_lists import parse_layers
from kilonet.network.definition import Definition
from kilonet.network.source import ModelSource
from kilonet.nn.tracing import trace
from kilonet.user_code.mistakes import Line, explained

# A function with this parameter gets the images' number of channels, as timm's models do.
_CHANNELS = "in_chans"
# One with this parameter gets the recipe's key, and gives each DropPath its probability itself.
_STOCHASTIC_DEPTH = "stochastic_depth"


@dataclass(frozen=True)
class PythonModel(ModelSource):
    """A function from the number of classes, and the recipe's `model_args`, to an nn.Module that gives logits."""

    build: Callable[..., object]
    label: str  # a shipped model's name, or words with the hash of the user's file
    path: Path | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0

    @property
    def argument_names(self) -> Collection[str] | None:
        parameters = self._parameters_after_classes()
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return None
        by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        return [each.name for each in parameters if each.kind in by_name and each.name != _STOCHASTIC_DEPTH]

    @property
    def sets_drop_paths(self) -> bool:
        return any(parameter.name == _STOCHASTIC_DEPTH for parameter in self._parameters_after_classes())

    def configured(self, arguments: Mapping[str, Any], seed: int, stochastic_depth: float) -> Self:
        from_recipe = {_STOCHASTIC_DEPTH: stochastic_depth} if self.sets_drop_paths else {}
        return replace(self, arguments=from_recipe | dict(arguments), seed=seed)

    def identity(self) -> dict[str, object]:
        return {"the model": self.label}

    def define(self, name: str, image_shape: tuple[int, ...], classes: int) -> Definition:
        names = [parameter.name for parameter in self._parameters_after_classes()]
        # A copy, as the function might change a list that it is given.
        arguments = ({_CHANNELS: image_shape[2]} if _CHANNELS in names else {}) | deepcopy(dict(self.arguments))
        code = getattr(self.build, "__code__", None)
        start = Line(str(self.path), code.co_firstlineno) if self.path and code else self.path or name
        beside = _importing_beside(self.path) if self.path else nullcontext()
        with beside, _seeded(self.seed), explained(lambda line: str(line or start)):
            self._check_arguments(arguments)
            module = self.build(classes, **arguments)
            if not isinstance(module, nn.Module):
                kind = f"{type(module).__module__}.{type(module).__name__}".removeprefix("builtins.")
                raise InputError(f"model() should return a module of kilonet.nn, but returns a {kind}")
            return trace(module, str(start), image_shape, classes)

    def _parameters_after_classes(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.build).parameters.values())[1:]

    def _check_arguments(self, arguments: Mapping[str, Any]) -> None:
        if (known := self.argument_names) is not None:
            for name in sorted(arguments.keys() - {*known, _STOCHASTIC_DEPTH}):
                raise InputError(f"model_args.{name}: it has no such argument; {argument_hint(name, known)}")
        for parameter in self._parameters_after_classes():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if parameter.default is parameter.empty and not is_variadic and parameter.name not in arguments:
                raise InputError(f"model() needs '{parameter.name}'; give model_args.{parameter.name}=VALUE")


def argument_hint(name: str, known: Collection[str]) -> str:
    """All the arguments follow a guess, as the nearest spelling may mean something else: `depth` for `width`."""
    listed = f"takes {', '.join(known) or 'none'}"
    guess = suggestion(name, known, otherwise=listed)
    return f"it {listed}" if guess == listed else f"{guess} (it {listed})"


def read_python_file(path: Path) -> ModelSource:
    """Runs a model's file, which defines `model(classes)` or `layers()`. It may import the modules beside it."""
    with _importing_beside(path), _seeded(0), explained(lambda line: str(line or path)):
        names = runpy.run_path(str(path))
        model, layers = names.get("model"), names.get("layers")
        # Beside layers(), a function called model may be a mere helper.
        if _takes_classes(model) and not (callable(layers) and "classes" not in inspect.signature(model).parameters):
            digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
            return PythonModel(model, f"a file with the hash {digest}", path)
        if not callable(layers):
            raise InputError(
                "should define a function model(classes) that returns a module, or layers() that returns a list"
            )
        entries = list(layers())
    return LayerList(parse_layers(Document(str(path), entries), entries))


def _takes_classes(model: object) -> TypeGuard[Callable[..., object]]:
    return callable(model) and not isinstance(model, nn.Module) and bool(inspect.signature(model).parameters)


@contextmanager
def _importing_beside(path: Path) -> Iterator[None]:
    """Lets the code import the modules in the file's folder, and then forgets them: another model may have its own."""
    folder, known = path.resolve().parent, set(sys.modules)
    sys.path.append(str(folder))
    try:
        yield
    finally:
        # All are found first, as a namespace package's path is looked up through its parent.
        for name in [name for name in set(sys.modules) - known if _is_imported_from(folder, name)]:
            del sys.modules[name]
        sys.path.remove(str(folder))


def _is_imported_from(folder: Path, name: str) -> bool:
    """Goes by the module's name as well as its place, as a virtual environment may lie in the folder too."""
    top, spec = folder / name.partition(".")[0], getattr(sys.modules[name], "__spec__", None)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(Path(place) == top.with_suffix(".py") or Path(place).is_relative_to(top) for place in places if place)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators for a while, so that initial values from np.random follow the recipe's seed."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32])
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
