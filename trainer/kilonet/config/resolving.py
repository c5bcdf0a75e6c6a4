"""Merges a recipe's sources into one recipe, and finds the user's keys that cannot have the effect they ask for."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kilonet.config.choices import KINDS
from kilonet.config.documents import Document
from kilonet.config.extensions import with_absolute_paths
from kilonet.config.inheritance import InheritedKeys, length_in_epochs
from kilonet.config.recipe import SECTIONS, Recipe, nested
from kilonet.config.section import InactiveKey
from kilonet.config.sources import Author, Source, merged
from kilonet.errors import RecipeProblem, RecipeUse
from kilonet.host.formatting import counted

_MAX_STD = 10


class Resolution:
    """The result of resolving a recipe's sources: the `recipe`, and in `settings` the source of each key.

    Inherited keys are rescaled to the run. Some of them depend on the data, so a recipe is resolved again once
    `steps_per_epoch` is known.
    """

    def __init__(self, name: str, sources: Sequence[Source], steps_per_epoch: int | None = None) -> None:
        self.name, self.sources, self.steps_per_epoch = name, tuple(sources), steps_per_epoch
        self.settings = merged(sources)
        self.document = Document(name, {}, self._origins())
        self._of_other_names = list(self._keys_of_other_names())
        dropped = {inactive.key for inactive in self._of_other_names}
        values = {
            key: with_absolute_paths(key, setting.value, setting.source.folder)
            for key, setting in self.settings.items()
            if key not in dropped
        }

        inherited = InheritedKeys(sources, self.settings)
        sized = self._checked({"model": ""} | {key: values[key] for key in ("image_size", "val_size") if key in values})
        values |= {key: size for key, size in inherited.scaled_to_size(sized).items() if key in values}
        recipe = self._checked(values)
        values.update(inherited.scaled_to_length(recipe, steps_per_epoch))
        values.update(inherited.scaled_to_batch(recipe))
        values.update(inherited.scaled_to_peak(self._checked(values)))
        values.update(inherited.chosen_anew(recipe))
        self.recipe = self._checked(values)

    def is_users(self, key: str) -> bool:
        """Whether the user set the key, in a file or on the command line."""
        return key in self.settings and self.settings[key].source.is_users

    @property
    def shipped_name(self) -> str:
        """The name of the shipped recipe that this is or extends, or an empty string."""
        return next((source.name for source in reversed(self.sources) if source.author is Author.SHIPPED), "")

    def problems(self, also_inactive: Iterable[InactiveKey] = ()) -> Iterator[RecipeProblem]:
        """Yields a problem for each of the user's keys that has no effect, or is a bad `mean` or `std`.

        A key that a later source made inactive was only inherited, so it is no problem.
        """
        yield from self._bad_normalization()
        for key, causes, requirement, neutral_values in (
            *self._of_other_names,
            *self.recipe.inactive_keys(),
            *also_inactive,
        ):
            if self._is_checked(key):
                value, precedence, _ = self.settings[key]
                is_inherited = any(
                    self.settings[cause].precedence > precedence for cause in causes if cause in self.settings
                )
                if value and value not in neutral_values and not is_inherited:
                    yield self._problem(
                        key, f"has no effect here, as it needs {requirement}. Give that, or leave it out"
                    )

    def overruns(self) -> Iterator[RecipeProblem]:
        """Yields a problem for each of the user's keys that the run never reaches, such as a late milestone."""
        for key, problem, use in self._out_of_reach():
            if self._is_checked(key):
                yield self._problem(key, problem, use)

    def _out_of_reach(self) -> Iterator[tuple[str, str, RecipeUse]]:
        recipe, schedule, epochs = (
            self.recipe,
            self.recipe.schedule,
            length_in_epochs(self.recipe, self.steps_per_epoch),
        )
        if recipe.start_size and recipe.start_size > recipe.image_size:
            yield "start_size", f"is above image_size ({recipe.image_size}), and images only grow", RecipeUse.STEP
        if schedule.name != "constant" and (schedule.min_lr or 0) > recipe.peak_lr:
            yield "schedule.min_lr", f"is above the peak learning rate, {recipe.peak_lr:g}", RecipeUse.STEP
        updates = recipe.total_steps(self.steps_per_epoch) if self.steps_per_epoch else recipe.max_batches
        if updates and (last_drop := schedule.last_drop_in_updates()):
            key, last = last_drop
            if last > updates:
                problem = f"{last} is past the run's {updates} updates; lower it, or raise max_batches"
                yield f"schedule.{key}", problem, RecipeUse.RUN
        if epochs is None:
            return
        remedy = "lower it, or train for longer"
        milestones = schedule.milestones if schedule.name == "step" else ()
        # A milestone at the very end does no harm, if the learning rate has fallen before.
        if milestones and (max(milestones) > epochs or min(milestones) == epochs):
            problem = (
                f"the run ends after {epochs:g} epochs, so the learning rate would never fall at {max(milestones):g}"
            )
            yield "schedule.milestones", f"{problem}; {remedy}", RecipeUse.STEP
        if schedule.name == "exponential" and schedule.decay_epochs >= epochs:
            problem = f"the run ends after {epochs:g} epochs, so the learning rate would never fall"
            yield "schedule.decay_epochs", f"{problem}; {remedy}", RecipeUse.STEP
        if recipe.start_size and recipe.grow_epochs:
            last = math.ceil(epochs) - 1
            if recipe.grow_epochs[1] > last + 1 or recipe.size_in(last) < recipe.image_size:
                problem = f"the run's last epoch is {last}, and the growth ends at {recipe.grow_epochs[1]:g}"
                yield "grow_epochs", f"{problem}; {remedy}", RecipeUse.STEP

    def _bad_normalization(self) -> Iterator[RecipeProblem]:
        for key, limit in (("mean", 1), ("std", _MAX_STD)):
            if not self._is_checked(key):
                continue
            given, values, channels = self.settings[key].value, getattr(self.recipe, key), self.recipe.channels
            if max(map(abs, values)) > limit:
                fractions = ", ".join(f"{value / 255:.4g}" for value in values[:channels])
                problem = f"is for pixels from 0 to 1, not to 255; write [{fractions}]"
                yield self._problem(key, problem, RecipeUse.PREDICT)
            elif len(set(values)) > 1 and len(given) != channels:
                problem = f"has {len(given)} values for {counted(channels, 'channel')}"
                yield self._problem(key, f"{problem}; give one for each, or one for all", RecipeUse.PREDICT)

    def _keys_of_other_names(self) -> Iterator[InactiveKey]:
        """Yields the keys that belong to another optimiser, schedule or augmentation than the selected one."""
        for key in self.settings:
            section, _, inner_key = key.partition(".")
            if section not in KINDS:
                continue
            named = self.settings.get(f"{section}.name")
            name = named.value if named else next(iter(KINDS[section]))
            owners = [other for other, kind in KINDS[section].items() if inner_key in kind.model_fields]
            if owners and name not in owners and name in list(KINDS[section]):
                is_multiplier = any(inner_key in KINDS[section][owner].multiplier_keys for owner in owners)
                is_neutral_at_1 = is_multiplier or (inner_key, name) == ("power", "triangular")
                requirement = f"{section}.name={' or '.join(owners)}, not {name}"
                yield InactiveKey(key, (f"{section}.name",), requirement, (1,) if is_neutral_at_1 else ())

    def _is_checked(self, key: str) -> bool:
        """Whether the user wrote the key. An old config.yaml lists keys without effect, so it is exempt."""
        return key in self.settings and self.settings[key].source.author is Author.USER

    def _problem(self, key: str, problem: str, use: RecipeUse = RecipeUse.STEP) -> RecipeProblem:
        return RecipeProblem(str(self.document.error(key.split("."), problem)), use)

    def _checked(self, values: dict[str, Any]) -> Recipe:
        return self.document.check(Recipe, nested(values))

    def _origins(self) -> dict[tuple[str | int, ...], str]:
        """The file and line of each key, in the source whose value wins."""
        origins = {}
        for source in self.sources:
            for path, origin in source.origins.items():
                key_path = path[:2] if path[0] in SECTIONS else path[:1]
                setting = self.settings.get(".".join(map(str, key_path)))
                if setting is None or setting.source is source:
                    origins[path] = origin
                    origins.setdefault(path[:1], origin)
        return origins
