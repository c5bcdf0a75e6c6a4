"""Goes on with a run. Its stored recipe wins, and only what the user set is compared with it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from kilonet.config.resolving import Resolution
from kilonet.config.sources import Author, Source
from kilonet.errors import InputError, Use, raise_objections
from kilonet.formats.fine_tuning import transfer
from kilonet.formats.hub import repository_in
from kilonet.formats.pretrained import read_pretrained
from kilonet.formats.records import records_of, validations_at
from kilonet.formats.runs import checkpoint_name, checkpoints_in, first_intact
from kilonet.formats.snapshot import DamagedFileError, Snapshot, read_checkpoint
from kilonet.host.storage_faults import is_passing
from kilonet.models.blueprint import Blueprint
from kilonet.models.lookup import blueprint_of
from kilonet.models.modifiers import MODIFYING_KEYS
from kilonet_workers.data.holdout import Trained
from kilonet_workers.run import differences
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.run.start import Start


def laid_over(stored: Snapshot, origin: str, sources: Sequence[Source], asked: Blueprint | None = None) -> Blueprint:
    """The stored recipe under those sources. Its own layers serve unless they change, so no model file is needed."""
    own = Source(origin, Author.RUN, stored.recipe.active_keys())
    resolution, known = Resolution(stored.network.source, [own, *sources]), [asked] if asked else []
    if all(getattr(resolution.recipe, key) == getattr(stored.recipe, key) for key in MODIFYING_KEYS):
        known.append(Blueprint(stored.recipe, Resolution(origin, [own]), stored.network.layers, stored.network.source))
    return blueprint_of(resolution, *known)


def spelled_out(path: Path | None) -> str | None:
    """So that it means the same from any folder."""
    return None if path is None else str(path if repository_in(path) else path.absolute())


class Resumption:
    """Of a run with a checkpoint, or failing that with the state that it began from."""

    def __init__(self, run: RunDirectory, asked: Blueprint | None, typed: Sequence[Source]) -> None:
        """`asked` is what a `train` command names. `resume` has only the keys that were `typed`."""
        run.check_is_run()
        self._run, self._asked, self._marker = run, asked, run.marker()
        self._found, self._damage = tuple(run.checkpoints().values()), list[DamagedFileError]()
        if not (saved := self._found or tuple(checkpoints_in(run.replay_folder).values())[:1]):
            raise InputError(f"{run.path}: has no checkpoint to go on from; start it again with `kilonet train`")
        self._path, self._stored = first_intact(reversed(saved), self._damage.append)
        self.trained = Trained.of(self._stored)
        self.blueprint = laid_over(self._stored, str(self._path), self._set_by_user(asked) if asked else typed, asked)

    def start(self, new: Snapshot, init: Path | None, parent: Path | None) -> Start:
        """`new` is the run as the blueprint and the data now have it."""
        stored, marker = self._stored, self._marker
        if changes := differences.over_time(differences.in_runs(stored, new)):
            raise InputError(
                f"{self._path}: belongs to a different run ({changes}). Undo that, go on as it was with `kilonet "
                "resume RUN`, or branch from it with `kilonet resume RUN --out NEW KEY=VALUE` or --from"
            )
        if marker.began:  # earlier releases took keys without effect, and their runs go on as they were
            raise_objections(self.blueprint.objections, Use.RUN)
        if given := init or parent:
            self._check_same_beginning("--init" if init else "--from", given)
        records = validations_at(self._run.path, [stored.step])
        has_scores = any(records_of(self._run.path, "val", stored.step))
        first_set = marker.validation_set or stored.data.validation_digest
        start = Start(
            replace(new, weights=stored.weights, state=stored.state, step=stored.step),
            marker._replace(validation_set=first_set if has_scores and first_set else new.data.validation_digest),
            self._found,
            tuple(error.path for error in self._damage),
            notes=(*self._notes(new), f"resuming after step {stored.step}"),
            warnings=tuple(self._warnings(new)),
        )
        assert new.steps_per_epoch
        is_scored = stored.step in records and records[stored.step].get("validation_set") == start.validation_set
        is_due = new.recipe.validates_after(stored.step, new.steps_per_epoch) and stored.step != marker.first_step
        return replace(start, needs_validation=is_due and not is_scored)

    def _set_by_user(self, asked: Blueprint) -> list[Source]:
        """To name another shipped recipe than the one that began the run is to set all its keys."""
        resolution, began = asked.resolution, self._marker.began
        if began and began.recipe != resolution.shipped_name:
            return [source for source in resolution.sources if source.author is not Author.FORMAT]
        sources = [source for source in resolution.sources if source.is_users]
        if not began and isinstance(asked.recipe.model, str):  # the recipe's name was not kept, so its model must do
            sources.insert(0, Source(resolution.name, Author.SHIPPED, {"model": asked.recipe.model}))
        return sources

    def _check_same_beginning(self, option: str, given: Path) -> None:
        """The command that began a run resumes it, even once those weights are gone or their run has moved on."""
        began, is_branch = self._marker.began, self._marker.first_step > 0
        if began:
            recorded = began.init if option == "--init" else began.parent
            may_be_the_same, has_same_name = recorded is not None, recorded == spelled_out(given)
        else:
            may_be_the_same = option == "--from" or not is_branch
            has_same_name = self._run.log_path.is_file() and str(given) in self._run.log_path.read_text(
                "utf-8", "replace"
            )
        if may_be_the_same:
            if option == "--from" and has_same_name and given.is_dir():
                return
            is_the_same = self._began_from(given)
            if is_the_same or (is_the_same is None and has_same_name):
                return
        other = f", but from {began.init or began.parent or 'random ones'}" if began and not has_same_name else ""
        raise InputError(
            f"{option} {given}: {self._run.path} did not begin from these weights{other}. "
            f"Give another --out to start from them, or leave {option} out to go on"
        )

    def _began_from(self, path: Path) -> bool | None:
        """None if there is no telling."""
        try:
            first = read_checkpoint(self._run.replay_folder / checkpoint_name(self._marker.first_step))
            given = read_pretrained(path, blueprint=self.blueprint, classes=first.network.classes)
        except InputError as error:
            if is_passing(error):
                raise
            return None
        with suppress(InputError):
            again, tensors = transfer(given, first).snapshot.weights, given.tensors_for(first.network)
            fitted = first.network.head if first.recipe.fit_classifier else ()
            taken = (name for name, values in again.items() if values is tensors.get(name) and name not in fitted)
            return all(np.array_equal(again[name], first.weights[name]) for name in taken)
        return False

    def _notes(self, new: Snapshot) -> Iterator[str]:
        if self._asked:
            asked = differences.deciding_keys(self._asked.recipe)
            kept = differences.in_keys(differences.deciding_keys(new.recipe), asked)
            if listed := differences.joined([f"{key}: {value}" for key, value, _ in kept]):
                yield f"keeping the run's {listed}"
        if any(differences.in_validation_data(self._stored.data, new.data)):
            yield "the validation images have changed, so the best checkpoint will be chosen by scores on these alone"

    def _warnings(self, new: Snapshot) -> Iterator[str]:
        for error in self._damage:
            yield f"passing over a damaged checkpoint, {error}; it is kept as {error.path.name}.damaged"
        if changes := differences.over_time(differences.in_keys(self._stored.environment, new.environment)):
            yield f"the bits may differ from an uninterrupted run's, because {changes}"
