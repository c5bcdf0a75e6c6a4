"""Turns the MODEL argument into a snapshot."""

import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

from kilonet.config.catalog import shipped_recipes
from kilonet.config.sources import Author, Source
from kilonet.darknet.data_file import DataFile, is_data_file
from kilonet.darknet.files import weights as darknet
from kilonet.errors import InputError, Use, raise_objections
from kilonet.formats import hub
from kilonet.formats.files import index_names, read_class_names
from kilonet.formats.fine_tuning import transfer
from kilonet.formats.pretrained import Pretrained, read_pretrained
from kilonet.formats.runs import Which, list_checkpoints
from kilonet.formats.snapshot import Snapshot
from kilonet.formats.timm import ARCHITECTURES
from kilonet.layers import Softmax
from kilonet.models.blueprint import Blueprint, with_outputs
from kilonet.models.lookup import load_blueprint, model_names, with_source

_DEFINITION_SUFFIXES = (".yaml", ".yml", ".py", ".cfg")
_VALIDATION_KEYS = ("val_size", "val_resize", "val_flip")


def open_snapshot(
    model: str,
    weights: Path | None = None,
    *,
    which: str = Which.LATEST,
    may_be_untrained: bool = False,
    classes: int | None = None,
) -> Snapshot:
    """`model` holds its weights, or is a definition (a model, recipe or cfg) to go with `weights`.

    If it `may_be_untrained`, a definition takes its initial values wherever it is given none. Weights for another
    number of `classes` get a new classifier.
    """
    path = Path(model)
    is_shipped = model in (*model_names(), *shipped_recipes()) and not list_checkpoints(path)
    if not is_shipped and not path.exists() and hub.repository_in(model) is None:
        raise InputError(f"{model}: no such run directory, file or model")
    if not is_shipped and (path.is_dir() or path.suffix.lower() not in _DEFINITION_SUFFIXES):
        snapshot = _whole_model(read_pretrained(path, Which.LATEST if weights else which), classes)
        if weights is not None:
            snapshot = _with_other_weights(snapshot, read_pretrained(weights, which), classes)
    elif weights is not None:
        blueprint = load_blueprint(model)
        raise_objections(blueprint.cfg.objections if blueprint.cfg else (), Use.PREDICT)
        given = read_pretrained(weights, which, blueprint, classes)
        if given.seen is None:
            snapshot = _with_weights(blueprint, given, classes)
        else:
            snapshot = _darknet(blueprint, given, may_be_untrained, classes)
    elif may_be_untrained and which == Which.LATEST:
        snapshot = _untrained(load_blueprint(model), classes)
    else:
        raise InputError(f"{model}: defines a network but has no weights; give --weights FILE, or name a run")
    _refuse_single_output(snapshot, str(weights or model))
    return snapshot


def with_labels(snapshot: Snapshot, path: Path, *, matches_data: bool = False) -> Snapshot:
    """Names its classes by a file with one a line, or by a .data file."""
    classes, shown = snapshot.network.classes, tuple[str, ...]()
    if is_data_file(path):
        data = DataFile.read(path)
        names, shown = data.labels(), data.display_names()
    else:
        names = read_class_names(path)
        if snapshot.recipe.augment.name == "darknet":  # whose lists for ImageNet go on for 20,000 more
            names = names[:classes]
    if len(names) != classes:
        raise InputError(f"{path}: has {len(names)} names, but the model has {classes} classes")
    name, count = Counter(names).most_common(1)[0]
    if count > 1 and matches_data:
        raise InputError(f"{path}: names '{name}' {count} times, and classes are matched by name. Rename one")
    return replace(snapshot, class_names=names, display_names=shown)


def _refuse_single_output(snapshot: Snapshot, origin: str) -> None:
    network = snapshot.network
    if any(isinstance(layer, Softmax) and layer.groups == network.classes for layer in network.layers):
        raise InputError(
            f"{origin}: has a single output for its softmax, which would give every image 100%. kilonet needs one for "
            "each class: fine-tune it with --init, or put a row of zeros before a binary classifier's weight and bias"
        )


def _untrained(blueprint: Blueprint, classes: int | None) -> Snapshot:
    blueprint.check(Use.STEP)
    snapshot = _without_weights(blueprint, classes)
    return replace(snapshot, weights=snapshot.network.initial_weights(blueprint.recipe.seed))


def _without_weights(blueprint: Blueprint, classes: int | None) -> Snapshot:
    network, objections = blueprint.network(classes), tuple(blueprint.objections)
    raise_objections(objections, Use.PREDICT)
    return Snapshot(network, blueprint.recipe, index_names(network.classes), {}, objections=objections)


def _whole_model(given: Pretrained, classes: int | None) -> Snapshot:
    if stored := given.stored:
        return stored if classes in (None, stored.network.classes) else _with_other_weights(stored, given, classes)
    if not given.architecture:
        raise InputError(
            f"{given.origin}: holds tensors but no kilonet model, and they are not those of "
            f"{', '.join(ARCHITECTURES)} (the first is '{next(iter(given.tensors), '')[:80]}'); "
            "name the model and give this file as --weights"
        )
    return _with_weights(load_blueprint(given.architecture), given, classes)


def _with_other_weights(stored: Snapshot, given: Pretrained, classes: int | None) -> Snapshot:
    network = stored.network
    if classes in (None, network.classes):
        tensors = given.tensors_for(network)
        network.check_weights(tensors, given.origin)
        return Snapshot(network, stored.recipe, stored.class_names, tensors, stored.display_names)
    assert classes
    network = replace(network, layers=with_outputs(network.layers, "classes"), classes=classes)
    return transfer(given, Snapshot(network, stored.recipe, index_names(classes), {})).snapshot


def _with_weights(blueprint: Blueprint, given: Pretrained, classes: int | None) -> Snapshot:
    """Weights bring their class names and recipe keys. The user's own keys win, as do a recipe's for validation."""
    settings = blueprint.resolution.settings
    validation = {key: settings[key].value for key in _VALIDATION_KEYS if key in settings and "val_size" in settings}
    added = ((given.origin, given.recipe_keys), (blueprint.resolution.name, validation))
    sources = (Source(name, Author.WEIGHTS, keys, {(key,): name for key in keys}) for name, keys in added)
    blueprint = with_source(blueprint, *sources)
    own_classes = len(given.class_names) or _count_classes(blueprint, given)
    new = _without_weights(blueprint, classes or own_classes)
    if new.network.classes != own_classes:
        return transfer(given, new).snapshot
    tensors = given.tensors_for(new.network)
    new.network.check_weights(tensors, given.origin)
    names = given.class_names or new.class_names
    return replace(new, class_names=names, weights=tensors, display_names=given.display_names)


def _darknet(blueprint: Blueprint, given: Pretrained, may_be_partial: bool, classes: int | None) -> Snapshot:
    assert blueprint.cfg and given.seen is not None
    own_classes, path = _count_classes(blueprint, given), Path(given.origin)
    new = _without_weights(blueprint, classes or own_classes)
    network, recipe = new.network, new.recipe
    missing = [name for name in network.parameters if name not in given.tensors]
    # Such a network can be trained on, but what it predicts means nothing.
    if given.is_partial and not may_be_partial:
        needed_bytes = darknet.whole_bytes(path, network, blueprint.cfg.file_keys)
        raise darknet.length_error(path, network, needed_bytes, "It has only the first layers, as for train --init")
    if missing and not may_be_partial:
        cause = f"{network.source} sets dontload or dontloadscales"
        raise InputError(f"{path}: '{missing[0]}' would keep its initial value, as {cause}; remove that key")
    if network.classes != own_classes:
        return transfer(given, new).snapshot
    if missing:
        message = f"{path}: leaves {len(missing)} tensors at their initial values, of which the first is '{missing[0]}'"
        warnings.warn(message, stacklevel=1)
    weights = given.tensors | {name: network.initial_tensor(name, recipe.seed) for name in missing}
    return replace(new, weights=weights, step=given.seen // recipe.batch, seen=given.seen)


def _count_classes(blueprint: Blueprint, given: Pretrained) -> int:
    """The rows of the last weight matrix. A cfg keeps its own count if that is the cfg's matrix."""
    network = blueprint.network()
    tensors = given.tensors_for(network)
    for name in network.head[:1]:
        if name in tensors and tensors[name].ndim > 1 and tensors[name].shape != network.parameters[name].file_shape:
            return len(tensors[name])
    return network.classes
