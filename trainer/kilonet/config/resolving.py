"""Lays a recipe's sources over one another, and finds the keys of the user's that cannot do what they ask."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kilonet.config.documents import Document
from kilonet.config.inheritance import Following, epochs_of
from kilonet.config.recipe import KINDS, SECTIONS, Recipe, nested
from kilonet.config.section import Inactive
from kilonet.config.sources import Author, Source, merged
from kilonet.errors import Objection, Use

_MOST_STD = 10


class Resolution:
    """A recipe, and who set each of its keys. Some depend on the data's `steps_per_epoch`."""

    def __init__(self, name: str, sources: Sequence[Source], steps_per_epoch: int | None = None) -> None:
        self.name, self.sources, self.steps_per_epoch = name, tuple(sources), steps_per_epoch
        self.settings = merged(sources)
        self.document = Document(name, {}, self._origins())
        self._foreign = list(self._keys_of_other_names())
        dropped = {own.key for own in self._foreign}
        values = {key: setting.value for key, setting in self.settings.items() if key not in dropped}

        following = Following(sources, self.settings)
        sized = self._checked({"model": ""} | {key: values[key] for key in ("image_size", "val_size") if key in values})
        values |= {key: size for key, size in following.sizes(sized).items() if key in values}
        recipe = self._checked(values)
        values.update((*following.length(recipe, steps_per_epoch), *following.batch(recipe)))
        self.recipe = self._checked(values)

    def is_users(self, key: str) -> bool:
        return key in self.settings and self.settings[key].source.is_users

    @property
    def shipped_name(self) -> str:
        """Of the shipped recipe that this is or extends. Empty if there is none."""
        return next((own.name for own in reversed(self.sources) if own.author is Author.SHIPPED), "")

    def objections(self, also_inactive: Iterable[Inactive] = ()) -> Iterator[Objection]:
        """A key that a later source made inactive was only inherited, and draws none."""
        yield from self._bad_normalization()
        for key, causes, remedy, harmless in (*self._foreign, *self.recipe.inactive_keys(), *also_inactive):
            if self._is_checked(key):
                value, rank, _ = self.settings[key]
                is_inherited = any(self.settings[cause].rank > rank for cause in causes if cause in self.settings)
                if value and value not in harmless and not is_inherited:
                    yield self._objection(key, f"has no effect here, as it needs {remedy}. Give that, or leave it out")

    def overruns(self) -> Iterator[Objection]:
        """Of the user's keys, those that ask for something beyond the run's reach."""
        return (self._objection(*found) for found in self._beyond_reach() if self._is_checked(found[0]))

    def _beyond_reach(self) -> Iterator[tuple[str, str, Use]]:
        recipe, schedule, epochs = self.recipe, self.recipe.schedule, epochs_of(self.recipe, self.steps_per_epoch)
        if recipe.start_size and recipe.start_size > recipe.image_size:
            yield "start_size", f"is above image_size ({recipe.image_size}), and images only grow", Use.STEP
        if schedule.name != "constant" and (schedule.min_lr or 0) > recipe.peak_lr:
            yield "schedule.min_lr", f"is above the rate that it is the floor of, {recipe.peak_lr:g}", Use.STEP
        updates = recipe.total_steps(self.steps_per_epoch) if self.steps_per_epoch else recipe.max_batches
        if updates and (last_drop := schedule.last_drop_in_updates()):
            key, last = last_drop
            if last > updates:
                problem = f"{last} is past the run's {updates} updates; lower it, or raise max_batches"
                yield f"schedule.{key}", problem, Use.RUN
        if epochs is None:
            return
        remedy = "lower it, or train for longer"
        milestones = schedule.milestones if schedule.name == "step" else ()
        # One at the very end does no harm, if the rate has fallen before.
        if milestones and (max(milestones) > epochs or min(milestones) == epochs):
            problem = f"the run ends after {epochs:g} epochs, so the rate would never fall at {max(milestones):g}"
            yield "schedule.milestones", f"{problem}; {remedy}", Use.STEP
        if recipe.start_size and recipe.grow_epochs:
            last = math.ceil(epochs) - 1
            if recipe.grow_epochs[1] > last + 1 or recipe.size_in(last) < recipe.image_size:
                problem = f"the run's last epoch is {last}, and the growth ends at {recipe.grow_epochs[1]:g}"
                yield "grow_epochs", f"{problem}; {remedy}", Use.STEP

    def _bad_normalization(self) -> Iterator[Objection]:
        for key, most in (("mean", 1), ("std", _MOST_STD)):
            if not self._is_checked(key):
                continue
            given, values, channels = self.settings[key].value, getattr(self.recipe, key), self.recipe.channels
            if max(map(abs, values)) > most:
                shares = ", ".join(f"{value / 255:.4g}" for value in values[:channels])
                problem = f"is for pixels from 0 to 1, not to 255; write [{shares}]"
                yield self._objection(key, problem, Use.PREDICT)
            elif len(set(values)) > 1 and len(given) != channels:
                problem = f"has {len(given)} values for {channels} channel{'s' if channels > 1 else ''}"
                yield self._objection(key, f"{problem}; give one for each, or one for all", Use.PREDICT)

    def _keys_of_other_names(self) -> Iterator[Inactive]:
        for key in self.settings:
            section, _, own = key.partition(".")
            if section not in KINDS:
                continue
            named = self.settings.get(f"{section}.name")
            name = named.value if named else next(iter(KINDS[section]))
            owners = [other for other, kind in KINDS[section].items() if own in kind.model_fields]
            if owners and name not in owners and name in list(KINDS[section]):
                is_multiplier = any(own in KINDS[section][owner].multiplier_keys for owner in owners)
                is_neutral_at_1 = is_multiplier or (own, name) == ("power", "triangular")
                remedy = f"{section}.name={' or '.join(owners)}, not {name}"
                yield Inactive(key, (f"{section}.name",), remedy, (1,) if is_neutral_at_1 else ())

    def _is_checked(self, key: str) -> bool:
        return key in self.settings and self.settings[key].source.author is Author.USER

    def _objection(self, key: str, problem: str, use: Use = Use.STEP) -> Objection:
        return Objection(str(self.document.error(key.split("."), problem)), use)

    def _checked(self, values: dict[str, Any]) -> Recipe:
        return self.document.check(Recipe, nested(values))

    def _origins(self) -> dict[tuple[str | int, ...], str]:
        """Each key's are those of the source whose value counts."""
        origins = {}
        for source in self.sources:
            for path, origin in source.origins.items():
                setting = self.settings.get(".".join(map(str, path[: 2 if path[0] in SECTIONS else 1])))
                if setting is None or setting.source is source:
                    origins[path] = origin
                    origins.setdefault(path[:1], origin)
        return origins
