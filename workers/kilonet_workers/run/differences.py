"""How two recipes, networks, data sets or environments differ, in words for a message."""

import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from itertools import zip_longest
from typing import Any, NamedTuple

import kilonet_workers
from kilonet.backends.base import Backend
from kilonet.config.recipe import Recipe
from kilonet.formats.snapshot import DataFingerprint, Snapshot
from kilonet.host.release import release
from kilonet.layers import Layer
from kilonet.models.definitions import dump_layers

_MOST_SHOWN = 5
_BOOKKEEPING_KEYS = (
    "log_every",
    "validate_every",
    "checkpoint_every",
    "checkpoint_minutes",
    "keep_checkpoints",
    "max_bad_share",
)


class Difference(NamedTuple):
    what: str
    first: object
    second: object


class LabelledData(NamedTuple):
    class_names: tuple[str, ...]
    fingerprint: DataFingerprint


def over_time(differences: Iterable[Difference]) -> str:
    return joined([f"{what} was {first} and is now {second}" for what, first, second in differences])


def between_ranks(differences: Iterable[Difference]) -> str:
    return joined([f"{what} is {second} here and {first} on rank 0" for what, first, second in differences])


def joined(phrases: list[str]) -> str:
    rest = len(phrases) - _MOST_SHOWN
    return "; ".join(phrases[:_MOST_SHOWN]) + f"; and {rest} more" * (rest > 0)


def environment_of(backend: Backend[Any]) -> dict[str, str]:
    """All that the bits depend on beside the recipe and the data."""
    libraries = {name: version(name) for name in ("numpy", "pillow", "scipy")} | {
        "C library": " ".join(platform.libc_ver())
    }
    return backend.environment() | {"kilonet": release(kilonet_workers)} | libraries


def in_keys(first: Mapping[str, object], second: Mapping[str, object]) -> Iterator[Difference]:
    """Of those that both have."""
    for key in first:
        if key in second and first[key] != second[key]:
            yield Difference(key, first[key], second[key])


def all_keys(recipe: Recipe) -> dict[str, object]:
    """Those that act, by their full paths. Not the model, which is compared by its layers wherever its file lies."""
    return {key: value for key, value in recipe.active_keys().items() if key != "model"}


def deciding_keys(recipe: Recipe) -> dict[str, object]:
    """Those that can alter the result."""
    images = recipe.preprocessing
    keys = all_keys(recipe) | {"val_size": images.image_size, "val_resize": images.resize, "image_width": images.width}
    return {key: value for key, value in keys.items() if key not in _BOOKKEEPING_KEYS}


def in_runs(stored: Snapshot, new: Snapshot) -> Iterator[Difference]:
    """Those that can alter the result."""
    for change in in_keys(deciding_keys(stored.recipe), deciding_keys(new.recipe)):
        was = stored.environment.get("precision")
        if change.what != "precision" or was != new.environment.get("precision", was):
            yield change
    yield from in_layers(stored.network.layers, new.network.layers)
    yield from in_training_data(*(LabelledData(one.class_names, one.data) for one in (stored, new)))


def in_layers(first: Sequence[Layer], second: Sequence[Layer]) -> Iterator[Difference]:
    if len(first) != len(second):
        yield Difference("the number of layers", len(first), len(second))
        return
    for index, (one, other) in enumerate(zip(dump_layers(first), dump_layers(second), strict=True)):
        if one["type"] != other["type"]:
            yield Difference(f"layer {index}", one["type"], other["type"])
        else:
            yield from in_keys(
                *({f"layer {index}'s {key}": value for key, value in keys.items()} for keys in (one, other))
            )


def in_training_data(first: LabelledData, second: LabelledData) -> Iterator[Difference]:
    """The most telling kind of difference that there is."""
    one, other = first.fingerprint, second.fingerprint
    if first.class_names != second.class_names:
        names = zip_longest(
            *([f"'{name}'" for name in data.class_names] for data in (first, second)), fillvalue="absent"
        )
        yield from (Difference(f"class {index}", *pair) for index, pair in enumerate(names) if pair[0] != pair[1])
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
