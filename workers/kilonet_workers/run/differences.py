"""Finds how two recipes, networks, data sets or environments differ, and words that for a message.

Resuming and branching compare a stored run with the new job, and start-up compares each rank with rank 0.
"""

import platform
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from itertools import zip_longest
from typing import Any, NamedTuple

import kilonet_workers
from kilonet.backends.base import Backend
from kilonet.config.recipe import Recipe
from kilonet.formats.snapshot import DataFingerprint, Snapshot
from kilonet.host.release import release
from kilonet.network.definition import Definition

_MAX_SHOWN = 5
_OWN = "your own"
_MODEL_KEYS = ("model", "model_args")
# Recipe keys that have no effect on the trained weights.
_BOOKKEEPING_KEYS = (
    "log_every",
    "validate_every",
    "checkpoint_every",
    "checkpoint_minutes",
    "keep_checkpoints",
    "max_bad_share",
    "val_sets",
    "callbacks",
    "track",
)


class Difference(NamedTuple):
    """One thing that differs. `first` is the stored run's value or rank 0's, and `second` is this job's or rank's."""

    what: str
    first: object
    second: object


class LabelledData(NamedTuple):
    """What is compared of a data set."""

    class_names: tuple[str, ...]
    fingerprint: DataFingerprint


def over_time(differences: Iterable[Difference]) -> str:
    """Words them as changes, such as "epochs was 3 and is now 5". The text is empty if there are none."""
    return joined([f"{what} was {first} and is now {second}" for what, first, second in differences])


def between_ranks(differences: Iterable[Difference]) -> str:
    """Words them as disagreements, such as "epochs is 5 here and 3 on rank 0". The text is empty if there are none."""
    return joined([f"{what} is {second} here and {first} on rank 0" for what, first, second in differences])


def joined(phrases: list[str]) -> str:
    """Joins the first few phrases with semicolons, and counts the rest."""
    shown = phrases[:_MAX_SHOWN]
    if len(phrases) > _MAX_SHOWN:
        shown.append(f"and {len(phrases) - _MAX_SHOWN} more")
    return "; ".join(shown)


def environment_of(backend: Backend[Any]) -> dict[str, str]:
    """The device and library versions that must match, besides the recipe and data, for bitwise identical results."""
    libraries = {name: version(name) for name in ("numpy", "pillow", "scipy")}
    libraries["C library"] = " ".join(platform.libc_ver())
    return backend.environment() | {"kilonet": release(kilonet_workers)} | libraries


def in_keys(first: Mapping[str, object], second: Mapping[str, object]) -> Iterator[Difference]:
    """The keys that both mappings have, but with different values."""
    for key in first:
        if key in second and first[key] != second[key]:
            yield Difference(key, first[key], second[key])


def all_keys(recipe: Recipe) -> dict[str, object]:
    """The values of the recipe's active keys, by dotted path, such as "optimizer.lr".

    `model` is left out, because models are compared by their graphs and not by the path of their file. `model_args`
    is one value, as two recipes need not have the same keys in it.
    """
    keys = {key: value for key, value in recipe.active_keys().items() if key.partition(".")[0] not in _MODEL_KEYS}
    # So are the user's functions and a teacher by their content.
    named = {key: _OWN for key, references in recipe.own_code.items() if references}
    named |= {key: _OWN for key in keys if key.startswith("val_sets.")}
    if recipe.distill.teacher:
        named |= {"distill.teacher": "a model", "distill.which": "any"}
    return keys | named | {"model_args": recipe.model_args}


def result_keys(recipe: Recipe) -> dict[str, object]:
    """The part of `all_keys` that can change a run's results, with derived image sizes filled in."""
    images = recipe.preprocessing
    keys = all_keys(recipe) | {"val_size": images.image_size, "val_resize": images.resize, "image_width": images.width}
    return {key: value for key, value in keys.items() if key.partition(".")[0] not in _BOOKKEEPING_KEYS}


def in_runs(stored: Snapshot, new: Snapshot) -> Iterator[Difference]:
    """The differences in recipe, graph and training data that can change a run's results."""
    # The `precision` key counts only if the precision in use changes: "auto" and "fp32" are the same on a CPU.
    stored_precision = stored.environment.get("precision")
    has_same_precision = new.environment.get("precision", stored_precision) == stored_precision
    for change in in_keys(result_keys(stored.recipe), result_keys(new.recipe)):
        if not (change.what == "precision" and has_same_precision):
            yield change
    yield from in_definitions(stored.network.definition, new.network.definition)
    yield from _in_own_code(stored, new)
    yield from in_training_data(LabelledData(stored.class_names, stored.data), LabelledData(new.class_names, new.data))


def _in_own_code(stored: Snapshot, new: Snapshot) -> Iterator[Difference]:
    one, other = stored.network.criterion, new.network.criterion
    if one.formula and other.formula and any(in_definitions(one.formula, other.formula)):
        yield Difference(f"the loss, {new.recipe.loss},", "one formula", "another")
    if one.teacher_checksum and other.teacher_checksum not in (None, one.teacher_checksum):
        yield Difference("the teacher's checksum", one.teacher_checksum, other.teacher_checksum)
    before, now = (run.code.get(run.recipe.augment.custom or "") for run in (stored, new))
    if before and now and before.digest != now.digest:
        yield Difference(f"the hash of the code of {now.reference}", before.digest, now.digest)


def in_definitions(first: Definition, second: Definition) -> Iterator[Difference]:
    """The differences between two graphs. After the first node that is another, all later ones would differ too."""
    if first.classes != second.classes:  # that is a difference in the data
        second = second.with_classes(first.classes)
    if len(first.nodes) != len(second.nodes):
        yield Difference("the number of nodes in the model's graph", len(first.nodes), len(second.nodes))
    for index, (one, other) in enumerate(zip(first.nodes, second.nodes, strict=False)):
        before, after = (f"a {node.function.kind} in {node.module}" for node in (one, other))
        if before != after:
            yield Difference(f"node {index} of the model's graph", before, after)
            return
        settings = ({"inputs": node.inputs, **node.function.model_dump(mode="json")} for node in (one, other))
        for change in in_keys(*settings):
            is_long = change.what == "expression"
            shown = change._replace(first="one formula", second="another") if is_long else change
            yield shown._replace(what=f"{one.module}'s {change.what}")


def in_training_data(first: LabelledData, second: LabelledData) -> Iterator[Difference]:
    """The most specific differences that can be named: in the classes, else in their sizes, else in a hash."""
    one, other = first.fingerprint, second.fingerprint
    if first.class_names != second.class_names:
        first_names = [f"'{name}'" for name in first.class_names]
        second_names = [f"'{name}'" for name in second.class_names]
        for index, (name, other_name) in enumerate(zip_longest(first_names, second_names, fillvalue="absent")):
            if name != other_name:
                yield Difference(f"class {index}", name, other_name)
    elif one.class_counts and one.class_counts != other.class_counts:
        for name, count, other_count in zip(first.class_names, one.class_counts, other.class_counts, strict=True):
            if count != other_count:
                yield Difference(f"the number of training images of '{name}'", count, other_count)
    elif one.names_digest != other.names_digest:
        yield Difference("the hash of the training images' names and labels", one.names_digest, other.names_digest)
    elif one.content_digest and one.content_digest != other.content_digest:
        yield Difference("the hash of the training images' content", one.content_digest, other.content_digest)


def in_validation_data(first: DataFingerprint, second: DataFingerprint) -> Iterator[Difference]:
    if first.validation_digest and first.validation_digest != second.validation_digest:
        yield Difference("the hash of the validation images", first.validation_digest, second.validation_digest)
