"""Turns the RECIPE argument and its KEY=VALUE overrides into a checked recipe and its layers."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kilonet.config.catalog import shipped_models, shipped_recipes
from kilonet.config.documents import Document, parse_document, read_document
from kilonet.config.extending import extended, make_way
from kilonet.config.recipe import Recipe
from kilonet.errors import InputError, suggestion
from kilonet.layers import Layer
from kilonet.models.blueprint import Blueprint
from kilonet.models.darknet.cfg import is_cfg, read_cfg
from kilonet.models.darknet.net import NET_KEYS, recipe_of
from kilonet.models.definitions import parse_layers, run_python_file
from kilonet.models.resnet import RESNETS, resnet


def model_names() -> list[str]:
    return [*RESNETS, *shipped_models()]


def load_blueprint(name: str, overrides: Sequence[str] = ()) -> Blueprint:
    """`name` is a shipped recipe, a recipe file or a cfg, or else a model alone, which gets the default recipe."""
    settings = list(map(_split, overrides))
    if is_cfg(name):
        return _from_cfg(name, settings)
    document, folder = _recipe_document(name)
    for key, text in settings:
        _apply(document, key, text)
        if key == "model":
            folder = Path()
    return _with_model(document, name, folder)


def _from_cfg(name: str, settings: list[tuple[str, str]]) -> Blueprint:
    """Darknet's own keys change the [net] section, before it is read as a recipe."""
    cfg = read_cfg(Path(name), {key: text for key, text in settings if key in NET_KEYS and text != "null"})
    document = recipe_of(cfg.net, name)
    document.content["model"] = str(Path(name).resolve())
    for key, text in settings:
        if key not in NET_KEYS or (key == "max_batches" and text != "0"):
            _apply(document, key, text)
    if "model" in dict(settings):
        return _with_model(document, name, Path())
    blueprint = Blueprint(document.check(Recipe, document.content), cfg.layers, name, cfg)
    if (others_share := cfg.net.number("label_smooth_eps", 0)) and "label_smoothing" not in document.content:
        # Darknet spreads it over the other classes, and PyTorch over all.
        classes = max(blueprint.own_classes or 2, 2)
        document.content["label_smoothing"] = others_share * classes / (classes - 1)
        document.origins["label_smoothing",] = cfg.net.place_of("label_smooth_eps")
        return replace(blueprint, recipe=document.check(Recipe, document.content))
    return blueprint


def _with_model(document: Document, name: str, folder: Path) -> Blueprint:
    recipe = document.check(Recipe, document.content)
    if isinstance(recipe.model, list):
        return Blueprint(recipe, parse_layers(document, recipe.model, ("model",)), name)
    model = recipe.model
    if model in RESNETS:
        return Blueprint(recipe, tuple(resnet(model)), model)
    path = shipped_models().get(model)
    if path is None:
        path = _own_model(document, model, folder)
        # The resolved recipe must find the file from wherever it is saved.
        recipe = recipe.model_copy(update={"model": str(path.resolve())})
    if is_cfg(path):
        cfg = read_cfg(path)
        return Blueprint(recipe, cfg.layers, model, cfg)
    return Blueprint(recipe, _read_layers(path), model)


def _recipe_document(name: str) -> tuple[Document, Path]:
    """The document, and the folder that a model file's path starts from."""
    path = shipped_recipes().get(name, Path(name))
    as_model = Document(name, {"model": name}), Path()
    if name in model_names() and name not in shipped_recipes():
        return as_model
    if not path.exists():
        hint = "" if _looks_like_path(name) else f"; {suggestion(name, {*shipped_recipes(), *model_names()})}"
        raise InputError(f"{name}: no such recipe, model or file{hint}")
    if path.suffix.lower() == ".py":
        return as_model
    document = read_document(path)
    if isinstance(document.content, list):
        return as_model
    if not isinstance(document.content, dict):
        raise InputError(f"{path}: should be a YAML recipe, with keys such as 'model: resnet18', or a list of layers")
    return extended(document, path)


def _split(override: str) -> tuple[str, str]:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not key:
        raise InputError(f"{override}: an override should be KEY=VALUE, such as optimizer.lr=0.1")
    return key, text


def _apply(document: Document, key: str, text: str) -> None:
    value = parse_document(text, f"command line: {key}").content
    make_way(document.content, key, value)
    *parents, last = path = tuple(key.split("."))
    section = document.content
    for depth, parent in enumerate(parents, start=1):
        section = section.setdefault(parent, {})
        document.origins.setdefault(path[:depth], "command line")
        if not isinstance(section, dict):
            raise InputError(f"command line: {key}: '{parent}' has no keys of its own")
    section[last] = value
    document.origins = {known: origin for known, origin in document.origins.items() if known[: len(path)] != path}
    document.origins[path] = "command line"


def _own_model(document: Document, model: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(model)  # noqa: PTH111  (pathlib's raises on an unknown user)
    if os.path.isfile(path):  # noqa: PTH113  (pathlib's raises on a name that is too long)
        return path
    if _looks_like_path(model):
        raise document.error(("model",), f"{path}: no such file")
    raise document.error(("model",), f"'{model}' is not known; {suggestion(model, model_names())}")


def _read_layers(path: Path) -> tuple[Layer, ...]:
    if path.suffix.lower() == ".py":
        return run_python_file(path)
    layers = read_document(path)
    return parse_layers(layers, layers.content)


def _looks_like_path(name: str) -> bool:
    return "/" in name or bool(Path(name).suffix)
