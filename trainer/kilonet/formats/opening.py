"""Turns the MODEL argument into a snapshot."""

import warnings
from pathlib import Path

from kilonet.config.catalog import shipped_recipes
from kilonet.errors import InputError
from kilonet.formats.files import index_names
from kilonet.formats.runs import Which, by_preference, first_intact, list_checkpoints
from kilonet.formats.snapshot import Snapshot, TensorFile, read_tensor_file
from kilonet.models.lookup import Blueprint, load_blueprint, model_names

IMAGENET_CLASSES = 1000
_DEFINITION_SUFFIXES = (".yaml", ".yml", ".py")


def read_weights(path: Path, which: str = Which.LATEST) -> TensorFile:
    """From a safetensors file, or one of a run directory's checkpoints."""
    if path.is_dir():
        return first_intact(
            by_preference(path, which), lambda damage: _warn(f"passing over a damaged checkpoint, {damage}")
        )
    if which != Which.LATEST:
        raise InputError(f"{path}: is one file, and which={which} chooses among a run directory's checkpoints")
    file = read_tensor_file(path)
    if file.fails_checksum:
        _warn(f"{path}: does not match its checksum, so it has been edited or damaged")
    return file


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def open_snapshot(
    model: str, weights: Path | None = None, untrained_classes: int | None = None, which: str = Which.LATEST
) -> Snapshot:
    """`model` is a run, a checkpoint, an export, or a definition (a model or recipe) to go with `weights`.

    A definition without weights is refused, unless `untrained_classes` asks for its initial ones.
    """
    path = Path(model)
    is_shipped = model in (*model_names(), *shipped_recipes()) and not list_checkpoints(path)
    if not is_shipped and not path.exists():
        raise InputError(f"{model}: no such run directory, file or model")
    if not is_shipped and (path.is_dir() or path.suffix.lower() not in _DEFINITION_SUFFIXES):
        stored = read_weights(path, Which.LATEST if weights else which).snapshot()
        if weights is None:
            return stored
        file = read_weights(weights, which)
        stored.network.check_weights(file.weights, str(file.path))
        return Snapshot(stored.network, stored.recipe, stored.class_names, file.weights)
    blueprint = load_blueprint(model)
    if weights is not None:
        return _with_weights(blueprint, read_weights(weights, which))
    if untrained_classes is None:
        raise InputError(f"{model}: defines a network but has no weights; give --weights FILE, or name a run")
    network = blueprint.network(untrained_classes)
    initial = network.initial_weights(blueprint.recipe.seed)
    return Snapshot(network, blueprint.recipe, index_names(untrained_classes), initial)


def _with_weights(blueprint: Blueprint, file: TensorFile) -> Snapshot:
    if file.has_model:
        # Weights go with the class names and the preprocessing that they were trained on.
        stored = file.snapshot()
        blueprint, class_names = Blueprint(stored.recipe, blueprint.layers, blueprint.source), stored.class_names
    else:
        class_names = index_names(_count_classes(blueprint, file))
    network = blueprint.network(len(class_names))
    network.check_weights(file.weights, str(file.path))
    return Snapshot(network, blueprint.recipe, class_names, file.weights)


def _count_classes(blueprint: Blueprint, file: TensorFile) -> int:
    """The rows of the last weight matrix."""
    for index, layer in reversed(list(enumerate(blueprint.layers))):
        found = file.weights.get(f"{layer.name_at(index)}.weight")
        if found is not None and found.ndim > 1:
            return len(found)
    return IMAGENET_CLASSES
