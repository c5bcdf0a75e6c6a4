"""The state that a run starts from: its own checkpoint, another model's weights, or new ones."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from kilonet.errors import InputError
from kilonet.formats.opening import read_weights
from kilonet.formats.snapshot import Snapshot, read_tensor_file
from kilonet.models.lookup import Blueprint
from kilonet_workers.data.discovery import DataSet

# They cannot alter the result. The model is compared by its layers, wherever its file now lies.
_FREE_TO_CHANGE = {"model", "log_every", "checkpoint_every"}


def starting_point(blueprint: Blueprint, data: DataSet, checkpoint: Path | None, init: Path | None) -> Snapshot:
    """A checkpoint wins over `init`, so that the command that began a run also resumes it."""
    recipe, network = blueprint.recipe, blueprint.network(len(data.class_names))
    if recipe.batch > len(data.train):
        raise InputError(
            f"batch: {recipe.batch} is larger than the {len(data.train)} training images in {data.train.root}"
        )
    network.trace(recipe.micro_batch, training=True)  # refuses shapes that do not fit, before any costly work
    new = Snapshot(
        network,
        recipe,
        data.class_names,
        {},
        steps_per_epoch=recipe.steps_per_epoch(len(data.train)),
        data_digest=data.train.digest(),
    )
    if checkpoint is not None:
        stored = read_tensor_file(checkpoint).snapshot()
        if differences := "; ".join(_differences(stored, new)):
            raise InputError(
                f"{checkpoint}: belongs to a different run ({differences}). Undo that, or choose another --out"
            )
        return replace(new, weights=stored.weights, velocity=stored.velocity, step=stored.step)
    if init is None:
        return replace(new, weights=network.initial_weights(recipe.seed))
    file = read_weights(init)
    network.check_weights(file.weights, str(file.path))
    return replace(new, weights=file.weights)


def _differences(stored: Snapshot, new: Snapshot) -> Iterator[str]:
    before, now = (snapshot.recipe.model_dump(exclude=_FREE_TO_CHANGE) for snapshot in (stored, new))
    yield from _changed_keys(before, now)
    if stored.network.layers != new.network.layers:
        yield f"the layers of {new.network.source} are not those it has from {stored.network.source}"
    if (stored.class_names, stored.data_digest) != (new.class_names, new.data_digest):
        yield "the training images or classes are not the same"


def _changed_keys(stored: dict[str, Any], new: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in new.items():
        if isinstance(value, dict):
            yield from _changed_keys(stored[key], value, f"{prefix}{key}.")
        elif stored[key] != value:
            yield f"{prefix}{key} was {stored[key]} and is now {value}"
