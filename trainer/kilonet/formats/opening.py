"""Turns the MODEL argument into a snapshot."""

import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

from kilonet.config.catalog import shipped_recipes
from kilonet.config.extensions import Distill
from kilonet.darknet.files.data_file import DataFile, is_data_file
from kilonet.darknet.files.loading import without_surplus_names
from kilonet.errors import InputError, RecipeUse, raise_problems
from kilonet.formats import hub
from kilonet.formats.files import index_names, read_class_names
from kilonet.formats.fine_tuning import transfer
from kilonet.formats.pretrained import Pretrained
from kilonet.formats.reading import holds_timm_model, read_pretrained
from kilonet.formats.runs import Which, list_checkpoints
from kilonet.formats.snapshot import Snapshot
from kilonet.graph.ops.loss import CrossEntropyFunction
from kilonet.models.blueprint import Blueprint
from kilonet.models.lookup import hint_for, load_blueprint, model_names

_DEFINITION_SUFFIXES = (".yaml", ".yml", ".py", ".cfg")


def open_snapshot(
    model: str,
    weights: Path | None = None,
    *,
    which: str = Which.LATEST,
    may_be_untrained: bool = False,
    classes: int | None = None,
) -> Snapshot:
    """Opens a model that holds its weights, or a definition (a model, recipe or cfg) together with `weights`.

    With `may_be_untrained`, a definition is initialised wherever it is given no weights. Weights for another number of
    `classes` get a new classifier.
    """
    path = Path(model)
    is_shipped = _means_shipped(model, weights)
    if not is_shipped and not path.exists() and hub.repository_in(model) is None:
        raise InputError(f"{model}: no such run directory, file or model{hint_for(model, model_names())}")
    if not is_shipped and (path.is_dir() or path.suffix.lower() not in _DEFINITION_SUFFIXES):
        snapshot = _whole_model(read_pretrained(path, Which.LATEST if weights else which), classes)
        if weights is not None:
            snapshot = _with_other_weights(snapshot, read_pretrained(weights, which), classes)
    elif weights is not None:
        blueprint = load_blueprint(model)
        raise_problems(blueprint.model.problems, RecipeUse.PREDICT)
        pretrained = read_pretrained(weights, which, blueprint, classes)
        snapshot = _with_weights(blueprint, pretrained, classes, may_be_untrained)
    elif may_be_untrained and which == Which.LATEST:
        snapshot = _untrained(load_blueprint(model), classes)
    else:
        raise InputError(f"{model}: defines a network but has no weights; give --weights FILE, or name a run")
    _refuse_single_output(snapshot, str(weights or model))
    return snapshot


def with_labels(snapshot: Snapshot, path: Path, *, matches_data: bool = False) -> Snapshot:
    """Names a snapshot's classes from a file with one name a line, or from a .data file.

    With `matches_data` the names will be matched to a data set's classes, so they must differ from one another.
    """
    classes, display_names = snapshot.network.classes, tuple[str, ...]()
    if is_data_file(path):
        data = DataFile.read(path)
        names, display_names = data.labels(), data.display_names()
    else:
        names = without_surplus_names(read_class_names(path), snapshot)
    if len(names) != classes:
        raise InputError(f"{path}: has {len(names)} names, but the model has {classes} classes")
    name, count = Counter(names).most_common(1)[0]
    if count > 1 and matches_data:
        raise InputError(f"{path}: names '{name}' {count} times, and classes are matched by name. Rename one")
    return replace(snapshot, class_names=names, display_names=display_names)


def _means_shipped(name: str, weights: Path | None) -> bool:
    """Whether MODEL is a shipped model or recipe. A folder of that name comes first, if it holds a model."""
    folder = Path(name)
    if name not in (*model_names(), *shipped_recipes()) or list_checkpoints(folder):
        return False
    if weights is None and holds_timm_model(folder):
        return False
    if folder.is_dir() and not (weights and weights.resolve().is_relative_to(folder.resolve())):
        has_model = holds_timm_model(folder)
        reason = f"for that, write ./{name}" if has_model else "that has no checkpoint, and no config.json of timm's"
        warnings.warn(f"{name} is taken as the one that kilonet ships, and not as the folder; {reason}", stacklevel=4)
    return True


def _refuse_single_output(snapshot: Snapshot, origin: str) -> None:
    network = snapshot.network
    if any(loss.groups == network.classes for _, loss in network.definition.indexed(CrossEntropyFunction)):
        raise InputError(
            f"{origin}: has a single output for its softmax, which would give every image 100%. kilonet needs one for "
            "each class: fine-tune it with --init, or put a row of zeros before a binary classifier's weight and bias"
        )


def _untrained(blueprint: Blueprint, classes: int | None) -> Snapshot:
    blueprint.check(RecipeUse.STEP)
    snapshot = _without_weights(blueprint, classes)
    raise_problems(snapshot.problems, RecipeUse.STEP)
    return replace(snapshot, weights=snapshot.network.initial_weights(blueprint.recipe.seed))


def _without_weights(blueprint: Blueprint, classes: int | None) -> Snapshot:
    network = blueprint.network(classes)
    problems = tuple(blueprint.problems(network))
    raise_problems(problems, RecipeUse.PREDICT)
    return Snapshot(network, blueprint.recipe, index_names(network.classes), {}, problems=problems)


def _whole_model(pretrained: Pretrained, classes: int | None) -> Snapshot:
    """The model of weights that were given without a definition: the stored one, or a known architecture."""
    if stored := pretrained.stored:
        return stored if classes in (None, stored.network.classes) else _with_other_weights(stored, pretrained, classes)
    if not pretrained.architecture:
        first = next(iter(pretrained.tensors), "")[:80]
        problem = f"they are not those of any in `kilonet models` (the first is '{first}')"
        if pretrained.architectures:
            problem = f"they fit both {' and '.join(pretrained.architectures)}, which normalise images differently"
        raise InputError(
            f"{pretrained.origin}: holds tensors but no kilonet model, and {problem}; "
            "name the model and give this file as --weights"
        )
    return _with_weights(load_blueprint(pretrained.architecture), pretrained, classes)


def _with_other_weights(stored: Snapshot, pretrained: Pretrained, classes: int | None) -> Snapshot:
    network = stored.network
    if classes in (None, network.classes):
        tensors = pretrained.tensors_for(network)
        network.check_weights(tensors, pretrained.origin)
        return Snapshot(
            network, stored.recipe, stored.class_names, tensors, stored.display_names, problems=stored.problems
        )
    assert classes
    network = replace(network, definition=network.definition.with_classes(classes))
    recipe = stored.recipe.model_copy(update={"class_weights": None, "distill": Distill()})  # for the old classes
    return transfer(pretrained, Snapshot(network, recipe, index_names(classes), {}, problems=stored.problems)).snapshot


def _with_weights(
    blueprint: Blueprint, pretrained: Pretrained, classes: int | None, may_be_untrained: bool = False
) -> Snapshot:
    """Builds the blueprint's network and loads the weights, with a new classifier if `classes` is not their count."""
    blueprint = pretrained.configure(blueprint)
    pretrained_classes = len(pretrained.class_names) or _count_classes(blueprint, pretrained, classes)
    new = _without_weights(blueprint, classes or pretrained_classes)
    if not may_be_untrained:
        pretrained.check_complete(new.network)
    if new.network.classes != pretrained_classes:
        return transfer(pretrained, new).snapshot
    return pretrained.load_into(new)


def _count_classes(blueprint: Blueprint, pretrained: Pretrained, requested: int | None) -> int:
    """The number of classes of the weights: the rows of their classifier.

    If that has the shape that the blueprint expects, the count that it was built for is returned.
    """
    network = blueprint.network(blueprint.own_classes or requested)
    tensors = pretrained.tensors_for(network)
    if network.head and network.head[0] in tensors:
        weight, expected = tensors[network.head[0]], network.parameters[network.head[0]]
        if weight.ndim > 1 and weight.shape != expected.file_shape:
            return len(weight)
    return network.classes
