"""Rescales the keys that a recipe inherits when the user changes its image size, length or batch.

For example, a shipped recipe's milestones move in proportion when `epochs` is overridden. A key that the user set is
never changed.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from kilonet.config.recipe import MAX_IMAGE_SIZE, Recipe
from kilonet.config.sources import Author, Setting, Source, merged

_SIZE_KEYS = ("start_size", "val_size", "augment.min_crop", "augment.max_crop")
_MAX_WARMUP_FRACTION = 0.5  # of a run
_MAX_FLOOR_FRACTION = 0.01  # of the peak learning rate
_MIN_EMA_DECAY = 0.5


class InheritedKeys:
    """Computes new values for the keys that come from a shipped recipe or model, or from pretrained weights."""

    def __init__(self, sources: Sequence[Source], settings: dict[str, Setting]) -> None:
        self._sources, self._settings = sources, settings

    def scaled_to_size(self, requested: Recipe) -> dict[str, int]:
        """Scales each inherited size by the change in the image size that it was written for.

        Only `image_size` and `val_size` are read from `requested`.
        """
        changed = {}
        for key in _SIZE_KEYS:
            if self._is_set_by(key, Author.SHIPPED, Author.WEIGHTS):
                changed[key] = self._scaled(key, requested.image_size / self._value_intended_with(key, "image_size"))
        if self._is_set_by(key := "val_resize", Author.MODEL, Author.SHIPPED, Author.WEIGHTS):
            before = self._value_intended_with(key, "val_size") or self._value_intended_with(key, "image_size")
            changed[key] = self._scaled(key, changed.get("val_size", requested.preprocessing.image_size) / before)
        return changed

    def scaled_to_length(self, recipe: Recipe, steps_per_epoch: int | None) -> Iterator[tuple[str, Any]]:
        """Yields the schedule's epochs, the EMA's decay and the growth epochs, fitted to the run's length.

        Keys in epochs cannot be fitted to `max_batches` until `steps_per_epoch` is known.
        """
        epochs, schedule = length_in_epochs(recipe, steps_per_epoch), recipe.schedule
        updates = recipe.total_steps(steps_per_epoch) if steps_per_epoch else recipe.max_batches
        for key, warmup_updates in schedule.warmup_keys_in_updates().items():
            if updates and self._is_set_by(f"schedule.{key}", Author.SHIPPED):
                yield f"schedule.{key}", min(warmup_updates, int(_MAX_WARMUP_FRACTION * updates))
        if epochs is None:
            return
        if self._is_set_by("schedule.warmup_epochs", Author.SHIPPED):
            yield "schedule.warmup_epochs", min(schedule.warmup_epochs, _MAX_WARMUP_FRACTION * epochs)
        if schedule.name == "step":
            key = "schedule.milestones"
            if (before := self._epochs_intended_with(key, max(schedule.milestones, default=0), epochs)) != epochs:
                yield key, [milestone * epochs / before for milestone in schedule.milestones]
        if schedule.name == "exponential":
            key = "schedule.decay_epochs"
            if (before := self._epochs_intended_with(key, schedule.decay_epochs, epochs)) != epochs:
                yield key, schedule.decay_epochs * epochs / before
        if recipe.ema_decay and self._is_set_by(key := "ema_decay", Author.SHIPPED):
            before, batch = (self._value_intended_with(key, other) for other in ("epochs", "batch"))
            if (before, batch) != (epochs, recipe.batch):  # the average goes on spanning the same fraction of the run
                yield key, max(1 - (1 - recipe.ema_decay) * before / epochs * recipe.batch / batch, _MIN_EMA_DECAY)
        last_epoch = math.ceil(epochs) - 1
        if recipe.grow_epochs and self._is_set_by("grow_epochs", Author.SHIPPED):
            before = self._value_intended_with("grow_epochs", "epochs") - 1
            yield "grow_epochs", [epoch * last_epoch / before for epoch in recipe.grow_epochs]
        elif recipe.start_size and recipe.max_batches and not recipe.grow_epochs:
            yield "grow_epochs", [0, last_epoch]

    def scaled_to_batch(self, recipe: Recipe) -> Iterator[tuple[str, Any]]:
        """Yields the default `base_batch` for `lr_scaling`: the batch of the recipe that set the learning rate."""
        if recipe.optimizer.lr_scaling and not recipe.optimizer.base_batch:
            precedence = self._settings["optimizer.lr"].precedence if "optimizer.lr" in self._settings else -1
            if (base := self._value_as_of(precedence, "batch")) != recipe.batch:
                yield "optimizer.base_batch", base

    def scaled_to_peak(self, recipe: Recipe) -> Iterator[tuple[str, Any]]:
        """Lowers a shipped `min_lr` that would leave a much smaller learning rate no room to fall."""
        if self._is_set_by(key := "schedule.min_lr", Author.SHIPPED) and key in recipe.active_keys():
            yield key, min(self._settings[key].value, _MAX_FLOOR_FRACTION * recipe.peak_lr)

    def chosen_anew(self, recipe: Recipe) -> Iterator[tuple[str, Any]]:
        """Unsets a stored run's `gradient_bits` for a branch that changes the keys that it was chosen from."""
        if self._is_set_by(key := "gradient_bits", Author.RUN):
            before = [self._value_intended_with(key, other) for other in ("loss", "multi_label", "optimizer.name")]
            if before != [recipe.loss, recipe.multi_label, recipe.optimizer.name]:
                yield key, None

    def _epochs_intended_with(self, key: str, drop_epoch: float, epochs: float) -> float:
        """The run length that a key for drops of the learning rate was written for. `epochs` if it stays as it is."""
        if self._is_set_by(key, Author.SHIPPED):
            return float(self._value_intended_with(key, "epochs"))
        is_default_too_late = key not in self._settings and epochs <= drop_epoch
        return Recipe.model_fields["epochs"].default if is_default_too_late else epochs

    def _is_set_by(self, key: str, *authors: Author) -> bool:
        setting = self._settings.get(key)
        return setting is not None and setting.value is not None and setting.source.author in authors

    def _scaled(self, key: str, factor: float) -> int:
        value: int = self._settings[key].value
        return value if factor == 1 else min(max(round(value * factor), 1), MAX_IMAGE_SIZE)

    def _value_intended_with(self, key: str, other: str) -> Any:
        """The value that the key `other` had after the last source by the author of `key`."""
        author = self._settings[key].source.author
        last = max(precedence for precedence, source in enumerate(self._sources) if source.author is author)
        if author is not Author.MODEL and self._is_set_by(other, Author.MODEL):  # its author knew of no such default
            return Recipe.model_fields[other].default
        return self._value_as_of(last, other)

    def _value_as_of(self, precedence: int, key: str) -> Any:
        """The value of a key when only the sources up to that precedence are merged."""
        setting = merged(self._sources[: precedence + 1]).get(key)
        return setting.value if setting else Recipe.model_fields[key].default


def length_in_epochs(recipe: Recipe, steps_per_epoch: int | None) -> float | None:
    """The run's length in epochs, or None if it is given in updates and the data set's size is not known."""
    if not recipe.max_batches:
        return recipe.epochs
    return recipe.max_batches / steps_per_epoch if steps_per_epoch else None
