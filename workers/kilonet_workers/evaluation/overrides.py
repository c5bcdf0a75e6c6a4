"""Applies the KEY=VALUE arguments of `eval`, `predict` and `embed` to a stored model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kilonet.config.recipe import Recipe
from kilonet.config.resolving import Resolution
from kilonet.config.sources import COMMAND_LINE, Author, Source, from_command_line, split_override
from kilonet.errors import InputError, RecipeUse, raise_problems, suggestion
from kilonet.formats.snapshot import Snapshot

_IMAGE_KEYS = (
    *("val_size", "val_resize", "val_stretch", "image_size", "image_width"),
    *("interpolation", "mean", "std", "decoding"),
)
_DEVICE_KEYS = ("precision", "micro_batch")
# The recipe keys that have an effect on each command.
KEYS_OF = {
    "eval": (*_IMAGE_KEYS, "val_flip", *_DEVICE_KEYS, "holdout", "max_bad_share"),
    "predict": (*_IMAGE_KEYS, "val_flip", *_DEVICE_KEYS),
    "embed": (*_IMAGE_KEYS, *_DEVICE_KEYS, "max_bad_share"),
}


def with_overrides(snapshot: Snapshot, overrides: Sequence[str], command: str) -> tuple[Snapshot, dict[str, Any]]:
    """Returns the snapshot with its recipe and preprocessing changed, and the validated value of each given key."""
    given = from_command_line(map(split_override, overrides))
    if unknown := [key for key in given.keys if key not in KEYS_OF[command]]:
        is_misspelt = unknown[0].partition(".")[0] not in Recipe.model_fields
        hint = suggestion(unknown[0], KEYS_OF[command]) if is_misspelt else f"it takes {', '.join(KEYS_OF[command])}"
        raise InputError(f"{unknown[0]}: is not a key that {command} takes; {hint}")
    if not given.keys:
        return snapshot, {}
    resolution = Resolution(COMMAND_LINE, [_inherited(snapshot, given.keys.get("micro_batch")), given])
    raise_problems(resolution.problems(), RecipeUse.STEP)
    recipe, images = resolution.recipe, resolution.recipe.preprocessing
    if "image_size" in given.keys and recipe.image_size != images.image_size:
        raise InputError(f"image_size: has no effect beside val_size={images.image_size}; give one of them")
    if images.shape != snapshot.network.preprocessing.shape:
        snapshot.network.fitting(snapshot.network.trace(1, training=False, size=images.shape[:2]))
    values = {key: getattr(recipe, key) for key in given.keys}
    network = replace(snapshot.network, preprocessing=images)
    return replace(snapshot, recipe=snapshot.recipe.model_copy(update=values), network=network), values


def _inherited(snapshot: Snapshot, micro_batch: object) -> Source:
    """The model's own preprocessing as recipe keys, so that `val_resize` follows a new size as it does in training."""
    images = snapshot.network.preprocessing
    keys: dict[str, Any] = {
        "model": "",
        "augment.name": snapshot.recipe.augment.name,
        "image_size": images.image_size,
        "image_width": images.width,
        "channels": images.channels,
        "val_flip": images.flip,
        "val_stretch": images.stretch,
        **{key: getattr(images, key) for key in ("interpolation", "mean", "std", "decoding")},
    }
    has_default_resize = snapshot.recipe.val_resize is None and snapshot.recipe.preprocessing.resize == images.resize
    if not (has_default_resize or images.resizing.crops_first):
        keys["val_resize"] = images.resize
    if type(micro_batch) is int and micro_batch > 0:  # without updates, it has no batch to divide
        keys["batch"] = micro_batch
    return Source("the model", Author.WEIGHTS, keys)
