"""Completes a snapshot for training: traces the user's loss, works out the class weights, and opens the teacher."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kilonet.config.recipe import Recipe
from kilonet.errors import InputError, suggestion
from kilonet.formats.files import index_names
from kilonet.formats.imagenet import canonical_name
from kilonet.formats.opening import open_snapshot
from kilonet.formats.snapshot import Snapshot
from kilonet.models.lookup import model_names
from kilonet.network.criterion import Criterion
from kilonet.network.definition import Definition
from kilonet.network.network import Network
from kilonet.network.teacher import Teacher
from kilonet.nn.loss_tracing import trace_loss
from kilonet.user_code import capture


def with_criterion(snapshot: Snapshot) -> Snapshot:
    """The snapshot with all that its recipe trains by. A loss that is already traced is kept, and its file is not run.

    Raises InputError if the teacher is not the one whose checksum the snapshot has.
    """
    recipe, known = snapshot.recipe, snapshot.network.criterion
    teacher, checksum = None, None
    if recipe.distill.teacher:
        whole = _open_teacher(snapshot)
        rows = _teacher_rows(snapshot.class_names, whole.class_names, f"distill.teacher: {recipe.distill.teacher}")
        teacher, checksum = _teacher_for(snapshot, whole, rows), _checksum(whole)
        if known.teacher_checksum not in (None, checksum):
            raise InputError(
                f"distill.teacher: {recipe.distill.teacher} has the checksum {checksum}, and the run's teacher had "
                f"{known.teacher_checksum}. Give distill.teacher=PATH for that one, or branch to learn from this one"
            )
    formula = (known.formula or _traced_loss(snapshot)) if recipe.has_own_loss else None
    criterion = Criterion(formula, _class_weights(snapshot), teacher, checksum)
    return replace(snapshot, network=replace(snapshot.network, criterion=criterion))


def network_for_costs(network: Network, recipe: Recipe) -> Network:
    """The network with a criterion that costs what the recipe's does. Without data, its classes mean nothing."""
    snapshot, teacher = Snapshot(network, recipe, index_names(network.classes), {}), None
    if recipe.distill.teacher:
        whole = _open_teacher(snapshot)
        teacher = _teacher_for(snapshot, whole, [row % whole.network.classes for row in range(network.classes)])
    formula = _traced_loss(snapshot) if recipe.has_own_loss else None
    weights = (1.0,) * network.classes if recipe.class_weights else None
    return replace(network, criterion=Criterion(formula, weights, teacher))


def _traced_loss(snapshot: Snapshot) -> Definition:
    reference = snapshot.recipe.loss
    function = snapshot.code.get(reference) or capture(reference)
    loss = function.load()
    with function.blamed():
        return trace_loss(loss, reference, snapshot.network.classes)


def _class_weights(snapshot: Snapshot) -> tuple[float, ...] | None:
    given, classes = snapshot.recipe.class_weights, snapshot.network.classes
    if given is None:
        return None
    if snapshot.network.is_multi_label and snapshot.recipe.has_own_loss:
        raise InputError(
            "class_weights: with several labels they weigh each class's term, which only your loss can do. "
            "Multiply by a NumPy array of them there, and leave class_weights out"
        )
    if isinstance(given, str):
        weights = _balanced(snapshot)
    elif isinstance(given, dict):
        weights = [1.0] * classes
        for name, weight in given.items():
            weights[_class_index(name, snapshot)] = weight
    elif len(weights := list(given)) != classes:
        raise InputError(f"class_weights: has {len(weights)} numbers, and there are {classes} classes")
    if not any(weights):
        raise InputError("class_weights: are all 0, so nothing would be learned")
    return tuple(weights)


def _balanced(snapshot: Snapshot) -> list[float]:
    """scikit-learn's weights, or with several labels each class's ratio of negative to positive images."""
    counts = np.array(snapshot.data.class_counts, np.float64)
    if len(counts) != snapshot.network.classes:
        raise InputError("class_weights: balanced needs a data set to count the classes in; give a list of weights")
    if snapshot.network.is_multi_label:
        shares = snapshot.data.images - counts
    else:
        shares = np.full_like(counts, counts.sum() / np.count_nonzero(counts))
    has_weight = (counts > 0) & (shares > 0)
    return list(map(float, np.where(has_weight, shares / np.maximum(counts, 1), 1)))


def _class_index(name: str, snapshot: Snapshot) -> int:
    for names in (snapshot.class_names, snapshot.display_names):
        if len(found := _indices_of([name], names)[0]) == 1:
            return found[0]
    has_numbers_for_names = any(each.isdecimal() for each in snapshot.class_names)
    if name.isdecimal() and not has_numbers_for_names and int(name) < snapshot.network.classes:
        return int(name)
    hint = suggestion(name, snapshot.class_names, otherwise=f"the first is '{snapshot.class_names[0]}'")
    raise InputError(f"class_weights: there is no class '{name}'; {hint}")


def _indices_of(wanted: Sequence[str], names: Sequence[str]) -> list[list[int]]:
    """For each wanted name, the classes that have exactly that name, or else those that have it in another spelling."""
    exact, alike = dict[str, list[int]](), dict[str, list[int]]()
    for index, name in enumerate(names):
        exact.setdefault(name, []).append(index)
        alike.setdefault(canonical_name(name), []).append(index)
    return [exact.get(name) or alike.get(canonical_name(name), []) for name in wanted]


def _open_teacher(student: Snapshot) -> Snapshot:
    distill = student.recipe.distill
    assert distill.teacher
    try:
        return open_snapshot(distill.teacher, which=distill.which)
    except InputError as error:
        model = Path(distill.teacher)
        hint = f"; {model.name} alone has no weights, so give hf:timm/NAME" if model.name in model_names() else ""
        error.args = (f"distill.teacher: {error}{'' if model.exists() else hint}",)
        raise


def _teacher_for(student: Snapshot, whole: Snapshot, rows: list[int]) -> Teacher:
    """The teacher with only those of its classes, in that order."""
    network, distill, images = whole.network, student.recipe.distill, student.network.preprocessing
    name = f"distill.teacher: {distill.teacher}"
    if network.preprocessing.channels != images.channels:
        raise InputError(f"{name} takes {network.preprocessing.channels} channels, and the student {images.channels}")
    if network.is_multi_label != student.network.is_multi_label:
        kinds = ("one label", "several labels") if student.network.is_multi_label else ("several labels", "one label")
        raise InputError(f"{name} gives an image {kinds[0]}, and the student {kinds[1]}; fine-tune it on this data")
    weights = whole.weights
    if rows != list(range(network.classes)):
        by_class = (key for key in network.head if weights[key].shape[:1] == (network.classes,))
        weights = weights | {key: weights[key][rows] for key in by_class}
        if not network.has_row_for_each_class:
            raise InputError(f"{name} has other classes, and no classifier that could be cut to the student's")
        network = replace(network, definition=network.definition.with_classes(len(rows)))
        network.check_weights(weights, name)
    return Teacher(replace(network, criterion=Criterion()), weights, images, distill.weight, distill.temperature)


def _teacher_rows(classes: tuple[str, ...], taught: tuple[str, ...], name: str) -> list[int]:
    """The teacher's index of each class. If either side has no names, the same number of classes is enough."""
    if len(classes) == len(taught) and index_names(len(taught)) in (classes, taught):
        by_name = _indices_of(classes, taught)
        return [found[0] for found in by_name] if all(by_name) else list(range(len(taught)))
    rows = _indices_of(classes, taught)
    for own, found in zip(classes, rows, strict=True):
        if len(found) != 1:
            problem = "several classes named" if found else "no class"
            raise InputError(f"{name} has {problem} '{own}'; first fine-tune it on this data, with --init")
    return [found[0] for found in rows]


def _checksum(teacher: Snapshot) -> str:
    """A hash of its weights, classes and normalisation, whatever file they came from."""
    images = teacher.network.preprocessing
    digest = hashlib.sha256(json.dumps([teacher.class_names, images.mean, images.std]).encode())
    for name, values in sorted(teacher.weights.items()):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(values, np.float32).data)
    return digest.hexdigest()[:16]
