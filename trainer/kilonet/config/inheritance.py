"""Keeps the keys that a recipe inherits in step with the image size, length and batch that it is given."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from kilonet.config.recipe import MAX_IMAGE_SIZE, Recipe
from kilonet.config.sources import Author, Setting, Source, merged

_SIZES = ("start_size", "val_size", "augment.min_crop", "augment.max_crop")
_MOST_WARMUP = 0.5  # of a run


class Following:
    def __init__(self, sources: Sequence[Source], settings: dict[str, Setting]) -> None:
        self._sources, self._settings = sources, settings

    def sizes(self, given: Recipe) -> dict[str, int]:
        """Each keeps its ratio to the size that it was meant for. Of `given`, only image_size and val_size count."""
        changed = {}
        for key in _SIZES:
            if self._is_by(key, Author.SHIPPED, Author.WEIGHTS):
                changed[key] = self._scaled(key, given.image_size / self._meant_for(key, "image_size"))
        if self._is_by(key := "val_resize", Author.SHIPPED, Author.WEIGHTS):
            before = self._meant_for(key, "val_size") or self._meant_for(key, "image_size")
            changed[key] = self._scaled(key, changed.get("val_size", given.preprocessing.image_size) / before)
        return changed

    def length(self, recipe: Recipe, steps_per_epoch: int | None) -> Iterator[tuple[str, Any]]:
        """Without `steps_per_epoch`, what counts in epochs cannot follow `max_batches` yet."""
        epochs, schedule = epochs_of(recipe, steps_per_epoch), recipe.schedule
        updates = recipe.total_steps(steps_per_epoch) if steps_per_epoch else recipe.max_batches
        for key, warmup_updates in schedule.warmup_keys_in_updates().items():
            if updates and self._is_by(f"schedule.{key}", Author.SHIPPED):
                yield f"schedule.{key}", min(warmup_updates, int(_MOST_WARMUP * updates))
        if epochs is None:
            return
        if self._is_by("schedule.warmup_epochs", Author.SHIPPED):
            yield "schedule.warmup_epochs", min(schedule.warmup_epochs, _MOST_WARMUP * epochs)
        if schedule.name == "step":
            key, before = "schedule.milestones", epochs
            if self._is_by(key, Author.SHIPPED):
                before = self._meant_for(key, "epochs")
            elif key not in self._settings and epochs <= max(schedule.milestones):
                before = Recipe.model_fields["epochs"].default
            if before != epochs:
                yield key, [milestone * epochs / before for milestone in schedule.milestones]
        last_epoch = math.ceil(epochs) - 1
        if recipe.grow_epochs and self._is_by("grow_epochs", Author.SHIPPED):
            before = self._meant_for("grow_epochs", "epochs") - 1
            yield "grow_epochs", [epoch * last_epoch / before for epoch in recipe.grow_epochs]
        elif recipe.start_size and recipe.max_batches and not recipe.grow_epochs:
            yield "grow_epochs", [0, last_epoch]

    def batch(self, recipe: Recipe) -> Iterator[tuple[str, Any]]:
        """With a rule and no base batch, a rate is meant for the batch of the recipe that gives it."""
        if recipe.optimizer.lr_scaling and not recipe.optimizer.base_batch:
            rank = self._settings["optimizer.lr"].rank if "optimizer.lr" in self._settings else -1
            if (base := self._as_of(rank, "batch")) != recipe.batch:
                yield "optimizer.base_batch", base

    def _is_by(self, key: str, *authors: Author) -> bool:
        setting = self._settings.get(key)
        return setting is not None and setting.value is not None and setting.source.author in authors

    def _scaled(self, key: str, factor: float) -> int:
        value: int = self._settings[key].value
        return value if factor == 1 else min(max(round(value * factor), 1), MAX_IMAGE_SIZE)

    def _meant_for(self, key: str, other: str) -> Any:
        """The `other` key's value, as the author of `key` left it."""
        author = self._settings[key].source.author
        return self._as_of(max(rank for rank, source in enumerate(self._sources) if source.author is author), other)

    def _as_of(self, rank: int, key: str) -> Any:
        setting = merged(self._sources[: rank + 1]).get(key)
        return setting.value if setting else Recipe.model_fields[key].default


def epochs_of(recipe: Recipe, steps_per_epoch: int | None) -> float | None:
    """The run's length, if that is known."""
    if not recipe.max_batches:
        return recipe.epochs
    return recipe.max_batches / steps_per_epoch if steps_per_epoch else None
