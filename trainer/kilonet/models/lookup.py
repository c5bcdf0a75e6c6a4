"""Turns the RECIPE argument and its KEY=VALUE overrides into a checked recipe and its model."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kilonet.config.catalog import shipped_models, shipped_recipes
from kilonet.config.documents import Document, read_document
from kilonet.config.resolving import Resolution
from kilonet.config.sources import Author, Source, from_command_line, from_file, split_override
from kilonet.darknet.cfg.net import read_cfg_as_recipe
from kilonet.darknet.cfg.parser import Cfg, is_cfg, is_layer_override, read_cfg
from kilonet.errors import InputError, suggestion
from kilonet.layers.layer_list import LayerList
from kilonet.models.blueprint import Blueprint
from kilonet.models.layer_lists import parse_layers
from kilonet.models.python import PythonModel, argument_hint, read_python_file
from kilonet.models.shipped import MODELS, checked_arguments, parameter_count, preprocessing_keys
from kilonet.network.source import ModelSource
from kilonet.network.storing import StoredGraph, parse_definition
from kilonet.user_code.references import is_object_label

_NONE: Mapping[str, ModelSource] = {}
_FILE_SUFFIXES = (".yaml", ".yml", ".py", ".cfg", ".safetensors", ".weights", ".pth", ".pt", ".onnx")


def model_names() -> list[str]:
    return [*MODELS, *sorted(shipped_models())]


def parameter_counts() -> dict[str, int]:
    """Each shipped model's number of parameters, with ImageNet's classes."""
    counts = {name: parameter_count(name) for name in MODELS}
    return counts | {name: load_blueprint(name).network().parameter_count for name in sorted(shipped_models())}


def load_blueprint(name: str, overrides: Sequence[str] = (), handed: Mapping[str, ModelSource] = _NONE) -> Blueprint:
    """Reads a shipped recipe, a recipe file, a cfg, or a model alone, which gets the default recipe.

    `overrides` are KEY=VALUE strings. The caller must call the blueprint's `check` with the use that it has in mind.
    `handed` has the models that are Python objects, by the labels that stand for them.
    """
    pairs = list(map(split_override, overrides))
    layer_overrides = {key: text for key, text in pairs if is_layer_override(key)}
    pairs = [(key, text) for key, text in pairs if key not in layer_overrides]
    if is_cfg(name):
        return _from_cfg(name, pairs, layer_overrides, handed)
    return _with_model(Resolution(name, [*_recipe_sources(name), from_command_line(pairs)]), layer_overrides, handed)


def blueprint_of(resolution: Resolution, *known: Blueprint) -> Blueprint:
    """The blueprint of a resolved recipe.

    It reuses the model of a `known` blueprint whose model comes from the same source, so that no Python file runs
    twice.
    """
    for other in known:
        if other.resolution.settings["model"].source is resolution.settings["model"].source:
            recipe = resolution.recipe.model_copy(update={"model": other.recipe.model})
            return _with_arguments(replace(other, recipe=recipe, resolution=resolution))
    return _with_model(resolution, {}, {})


def with_source(blueprint: Blueprint, *added: Source, steps_per_epoch: int | None = None) -> Blueprint:
    """Resolves the blueprint again with more sources, each inserted at its author's precedence."""
    sources = list(blueprint.resolution.sources)
    for source in added:
        sources.insert(sum(other.author <= source.author for other in sources), source)
    return blueprint_of(Resolution(blueprint.resolution.name, sources, steps_per_epoch), blueprint)


def _from_cfg(
    name: str, overrides: list[tuple[str, str]], layer_overrides: Mapping[str, str], handed: Mapping[str, ModelSource]
) -> Blueprint:
    has_other_model = "model" in dict(overrides)  # the cfg then gives only its [net] section
    cfg, net = read_cfg_as_recipe(name, overrides, {} if has_other_model else layer_overrides)

    def resolved() -> Blueprint:
        resolution = Resolution(name, net.sources())
        if has_other_model:
            return replace(_with_model(resolution, layer_overrides, handed), recipe_problems=tuple(cfg.net.problems))
        return _with_arguments(Blueprint(resolution.recipe, resolution, cfg, name))

    if net.needs_class_count:
        net.set_class_count(resolved().own_classes)
    return resolved()


def _with_model(
    resolution: Resolution, layer_overrides: Mapping[str, str], handed: Mapping[str, ModelSource]
) -> Blueprint:
    """Reads the model that the recipe's `model` key names, or holds as a list of layers or a stored graph."""
    resolution = _with_model_defaults(resolution)
    recipe, document, given = resolution.recipe, resolution.document, resolution.recipe.model
    source = given if isinstance(given, str) else resolution.name
    model: ModelSource
    if isinstance(given, list):
        model = LayerList(parse_layers(document, given, ("model",)))
    elif isinstance(given, dict):
        if "nodes" not in given:
            raise document.error(
                ("model",), "should be a model's name, a file or a list of layers; see also model_args"
            )
        model = StoredGraph(parse_definition(document, given, ("model",)))
    elif is_object_label(given):
        if given not in handed:
            raise document.error(
                ("model",), f"{given} stands for a module of a Python script; run that, or name a file"
            )
        model = handed[given]
    elif given in MODELS:
        model = PythonModel(MODELS[given], given)
    else:
        path = shipped_models().get(given)
        if path is None:
            path = _model_file(document, given, resolution.settings["model"].source.folder)
            # The resolved recipe must find the file from wherever it is saved.
            recipe = recipe.model_copy(update={"model": str(path.resolve())})
        model = _read_model(path, layer_overrides)
    if layer_overrides and not isinstance(model, Cfg):
        key = next(iter(layer_overrides))
        raise InputError(f"command line: {key}: changes a section of a cfg, and {source} has none")
    return _with_arguments(Blueprint(recipe, resolution, model, source))


def _with_model_defaults(resolution: Resolution) -> Resolution:
    """Lays the recipe's sources over its model's own preprocessing, which replaces that of an earlier model."""
    model = resolution.recipe.model
    sources = [source for source in resolution.sources if source.author is not Author.MODEL]
    if isinstance(model, str) and model in MODELS and (keys := preprocessing_keys(model)):
        sources.insert(0, Source(model, Author.MODEL, keys))
    if tuple(sources) == resolution.sources:
        return resolution
    return Resolution(resolution.name, sources, resolution.steps_per_epoch)


def _with_arguments(blueprint: Blueprint) -> Blueprint:
    """Refuses a key of `model_args` that the model does not take, or drops it if it was written for another model."""
    resolution, given, known = blueprint.resolution, blueprint.recipe.model_args, blueprint.model.argument_names
    if known is None or blueprint.is_final:
        return blueprint
    if blueprint.recipe.needs_weights and resolution.settings["model"].source.author is Author.SHIPPED:
        return blueprint  # the weights' model will replace this one, and the arguments are meant for that
    for name in (name for name in given if name not in known):
        key = f"model_args.{name}"
        if resolution.is_users(key) and resolution.settings[key].precedence >= resolution.settings["model"].precedence:
            problem = f"{blueprint.source} has no such argument; {argument_hint(name, known)}"
            raise resolution.document.error(("model_args", name), problem)
    kept = {name: value for name, value in given.items() if name in known}
    if kept and blueprint.source in MODELS:
        kept = checked_arguments(blueprint.source, kept, resolution.document)
    return replace(blueprint, recipe=blueprint.recipe.model_copy(update={"model_args": kept}))


def _recipe_sources(name: str) -> list[Source]:
    path = shipped_recipes().get(name, Path(name))
    as_model = [Source(name, Author.USER, {"model": name})]
    if is_object_label(name) or (name in model_names() and name not in shipped_recipes()):
        return as_model
    if not path.exists():
        raise InputError(f"{name}: no such recipe, model or file{hint_for(name, {*shipped_recipes(), *model_names()})}")
    if path.is_dir():
        stored = path / "config.yaml"
        remedy = f"give {stored}" if stored.is_file() else "name a file"
        raise InputError(f"{name}: is a folder, where a recipe is needed; {remedy}")
    if path.suffix.lower() == ".py":
        return as_model
    document = read_document(path)
    if isinstance(document.content, list):
        return as_model
    if not isinstance(document.content, dict):
        raise InputError(f"{path}: should be a YAML recipe, with keys such as 'model: resnet18', or a list of layers")
    return from_file(document, path)


def _model_file(document: Document, model: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(model)  # noqa: PTH111  (pathlib's raises on an unknown user)
    if os.path.isfile(path):  # noqa: PTH113  (pathlib's raises on a name that is too long)
        return path
    if _looks_like_path(model):
        raise document.error(("model",), f"{path}: no such file{hint_for(model, ())}")
    raise document.error(("model",), f"'{model}' is not known{hint_for(model, model_names())}")


def hint_for(name: str, known: Collection[str]) -> str:
    """The end of a message about a name that is none of the `known` ones, and no file."""
    architecture, _, tag = name.removeprefix("timm/").partition(".")
    if architecture in MODELS and f".{tag}" not in _FILE_SUFFIXES:
        return f"; the model is {architecture}" + (f", and timm's weights are hf:timm/{architecture}.{tag}" * bool(tag))
    if _looks_like_path(name):
        return ""
    return f"; {suggestion(name, known, otherwise='`kilonet models` and `kilonet recipes` list the names')}"


def _read_model(path: Path, layer_overrides: Mapping[str, str]) -> ModelSource:
    if is_cfg(path):
        return read_cfg(path, layer_overrides)
    if path.suffix.lower() == ".py":
        return read_python_file(path)
    layers = read_document(path)
    return LayerList(parse_layers(layers, layers.content))


def _looks_like_path(name: str) -> bool:
    return "/" in name or bool(Path(name).suffix)
