"""Turns the MODEL argument into a snapshot."""

from dataclasses import replace
from pathlib import Path

from kilonet.config.catalog import shipped_recipes
from kilonet.config.documents import Document
from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.formats import hub
from kilonet.formats.darknet import weights as darknet
from kilonet.formats.darknet.data import DataFile, is_data_file
from kilonet.formats.files import index_names, read_class_names
from kilonet.formats.pretrained import Pretrained, read_pretrained, warn
from kilonet.formats.runs import Which, list_checkpoints
from kilonet.formats.snapshot import Snapshot
from kilonet.formats.timm import ARCHITECTURES
from kilonet.models.blueprint import IMAGENET_CLASSES, Blueprint
from kilonet.models.lookup import load_blueprint, model_names

_DEFINITION_SUFFIXES = (".yaml", ".yml", ".py", ".cfg")


def open_snapshot(
    model: str,
    weights: Path | None = None,
    *,
    which: str = Which.LATEST,
    may_be_untrained: bool = False,
    classes: int | None = None,
) -> Snapshot:
    """`model` holds its weights, or is a definition (a model, recipe or cfg) to go with `weights`.

    If it `may_be_untrained`, a definition takes its initial values wherever it is given none, with that many `classes`.
    """
    path = Path(model)
    is_shipped = model in (*model_names(), *shipped_recipes()) and not list_checkpoints(path)
    if not is_shipped and not path.exists() and hub.repository_in(model) is None:
        raise InputError(f"{model}: no such run directory, file or model")
    if not is_shipped and (path.is_dir() or path.suffix.lower() not in _DEFINITION_SUFFIXES):
        stored = _whole_model(read_pretrained(path, Which.LATEST if weights else which))
        if weights is None:
            return stored
        given = read_pretrained(weights, which)
        stored.network.check_weights(given.tensors, given.origin)
        return Snapshot(stored.network, stored.recipe, stored.class_names, given.tensors, stored.display_names)
    blueprint = load_blueprint(model)
    for warning in blueprint.warnings:
        warn(warning)
    if weights is not None:
        given = read_pretrained(weights, which, blueprint, classes)
        return _with_weights(blueprint, given) if given.seen is None else _darknet(blueprint, given, may_be_untrained)
    if not may_be_untrained:
        raise InputError(f"{model}: defines a network but has no weights; give --weights FILE, or name a run")
    network = blueprint.network(classes)
    initial = network.initial_weights(blueprint.recipe.seed)
    return Snapshot(network, blueprint.recipe, index_names(network.classes), initial)


def with_labels(snapshot: Snapshot, path: Path) -> Snapshot:
    """Names its classes by a file with one a line, or by a .data file."""
    classes, shown = snapshot.network.classes, tuple[str, ...]()
    if is_data_file(path):
        data = DataFile.read(path)
        names, shown = data.labels(), data.display_names()
    else:
        names = read_class_names(path)
        if snapshot.recipe.interpolation == "darknet":  # whose lists for ImageNet go on for 20,000 more
            names = names[:classes]
    if len(names) != classes:
        raise InputError(f"{path}: has {len(names)} names, but the model has {classes} classes")
    return replace(snapshot, class_names=names, display_names=shown)


def _whole_model(given: Pretrained) -> Snapshot:
    if given.stored:
        return given.stored
    if not given.architecture:
        raise InputError(
            f"{given.origin}: holds tensors but no kilonet model, and they are not those of "
            f"{', '.join(ARCHITECTURES)}; name the model and give this file as --weights"
        )
    return _with_weights(load_blueprint(given.architecture), given)


def _with_weights(blueprint: Blueprint, given: Pretrained) -> Snapshot:
    """Weights go with the class names and the preprocessing that they were trained on."""
    keys = blueprint.recipe.model_dump(exclude_unset=True) | given.recipe_keys
    recipe = given.stored.recipe if given.stored else Document(given.origin, None).check(Recipe, keys)
    class_names = given.class_names or index_names(_count_classes(blueprint, given))
    network = replace(blueprint, recipe=recipe).network(len(class_names))
    network.check_weights(given.tensors, given.origin)
    return Snapshot(network, recipe, class_names, given.tensors, given.display_names)


def _darknet(blueprint: Blueprint, given: Pretrained, may_be_partial: bool) -> Snapshot:
    assert blueprint.cfg and given.seen is not None
    recipe, path = blueprint.recipe, Path(given.origin)
    network = blueprint.network(None if given.is_partial else _count_classes(blueprint, given))
    if given.is_partial and not may_be_partial:
        needed_bytes = darknet.whole_bytes(path, network, blueprint.cfg.file_keys)
        raise darknet.length_error(path, network, needed_bytes, "It has only the first layers, as for train --init")
    missing = [name for name in network.parameters if name not in given.tensors]
    if missing:
        warn(f"{path}: leaves {len(missing)} tensors at their initial values, of which the first is '{missing[0]}'")
    weights = given.tensors | {name: network.initial_tensor(name, recipe.seed) for name in missing}
    step = given.seen // recipe.batch
    return Snapshot(network, recipe, index_names(network.classes), weights, step=step, seen=given.seen)


def _count_classes(blueprint: Blueprint, given: Pretrained) -> int:
    """The rows of the last weight matrix. A cfg keeps its own count if that is the cfg's matrix."""
    for index, layer in reversed(list(enumerate(blueprint.layers))):
        name = f"{layer.name_at(index)}.weight"
        if (found := given.tensors.get(name)) is not None and found.ndim > 1:
            own = blueprint.network().parameters.get(name) if blueprint.cfg else None
            if not (own and own.file_shape == found.shape):
                return len(found)
            break
    return blueprint.own_classes or IMAGENET_CLASSES
