"""Resumes a run from its newest intact checkpoint.

The run keeps its stored recipe. Only the keys that the user set are compared with it, so a change to a default or to a
shipped recipe does not stop an earlier run from resuming.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kilonet.config.resolving import Resolution
from kilonet.config.sources import Author, Source
from kilonet.errors import InputError, RecipeUse, raise_problems
from kilonet.formats.fine_tuning import transfer
from kilonet.formats.hub import repository_in
from kilonet.formats.migrations import FUSIONS_GAINED_IN_RECIPE_4
from kilonet.formats.reading import read_pretrained
from kilonet.formats.records import records_of, validations_at
from kilonet.formats.runs import checkpoint_name, checkpoints_in, first_intact
from kilonet.formats.snapshot import DamagedFileError, Snapshot, read_checkpoint
from kilonet.host.storage_faults import is_transient
from kilonet.models.blueprint import Blueprint
from kilonet.models.lookup import blueprint_of, model_names
from kilonet.network.modifiers import MODIFYING_KEYS
from kilonet.network.storing import StoredGraph
from kilonet_workers.data.holdout import PriorRun
from kilonet_workers.run import differences
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.run.start import Start


def stored_blueprint(
    stored: Snapshot, origin: str, sources: Sequence[Source], requested: Blueprint | None = None
) -> Blueprint:
    """The blueprint of a checkpoint's recipe, overridden by `sources`. `origin` names the checkpoint in messages.

    The checkpoint's graph is reused unless a source changes the model, so the model's file need not exist any more.
    Naming the same shipped model again is no change, even if a later release has written that model another way.
    """
    stored_source = Source(origin, Author.RUN, stored.recipe.active_keys())
    resolution = Resolution(stored.network.source, [stored_source, *sources])
    recipe, model_setting = resolution.recipe, resolution.settings["model"]
    is_same_model = model_setting.source is stored_source or (
        recipe.model == stored.recipe.model and recipe.model in model_names()
    )
    if is_same_model and all(
        getattr(recipe, key) == getattr(stored.recipe, key) for key in ("model_args", *MODIFYING_KEYS)
    ):
        return Blueprint(
            recipe, resolution, StoredGraph(stored.network.definition), stored.network.source, is_final=True
        )
    return blueprint_of(resolution, *filter(None, [requested]))


def absolute_name(path: Path | None) -> str | None:
    """An --init or --from as run.json stores it: an absolute path, or an unchanged `hf:` name."""
    if path is None:
        return None
    return str(path if repository_in(path) else path.absolute())


class Resumption:
    """The checkpoint that a run resumes from, and the checks that the new job is the same run.

    A run that has no checkpoint yet resumes from its initial state in replay/.
    """

    def __init__(self, run: RunDirectory, requested: Blueprint | None, overrides: Sequence[Source]) -> None:
        """`requested` is the recipe of a `train` command. For `resume` it is None, and only `overrides` are given."""
        run.check_is_run()
        self._run, self._requested, self._info = run, requested, run.info()
        self._checkpoints = tuple(run.checkpoints().values())
        self._damaged: list[DamagedFileError] = []
        candidates = self._checkpoints or tuple(checkpoints_in(run.replay_folder).values())[:1]
        if not candidates:
            raise InputError(f"{run.path}: has no checkpoint to resume from; start it again with `kilonet train`")
        self._path, self.stored = first_intact(reversed(candidates), self._damaged.append)
        self.trained = PriorRun.of(self.stored)
        sources = self._sources_set_by_user(requested) if requested else overrides
        sources = [self._without_later_fusions(source) for source in sources]
        self.blueprint = stored_blueprint(self.stored, str(self._path), sources, requested)
        asked = self.blueprint.recipe.precision
        self.precision = self.stored.precision if asked == self.stored.recipe.precision else asked

    def start(self, new: Snapshot, init: Path | None, parent: Path | None) -> Start:
        """Refuses a job that differs from the stored run, and otherwise returns the state to resume from.

        `new` describes the job, from `self.blueprint` and the data as it is now. It has no weights.
        """
        stored, info = self.stored, self._info
        if changes := differences.over_time(differences.in_runs(stored, new)):
            raise InputError(
                f"{self._path}: belongs to a different run ({changes}). Undo that, resume it unchanged with `kilonet "
                "resume RUN`, or branch from it with `kilonet resume RUN --out NEW KEY=VALUE` or --from"
            )
        # Releases that did not record `began` accepted keys that had no effect, and their runs must still resume.
        if info.began:
            raise_problems(self.blueprint.problems(new.network), RecipeUse.RUN)
        if weights := init or parent:
            self._check_same_initial_weights("--init" if init else "--from", weights)
        start = Start(
            snapshot=replace(new, weights=stored.weights, state=stored.state, step=stored.step),
            info=info._replace(validation_set=self._first_validation_set(new)),
            found=self._checkpoints,
            damaged=tuple(error.path for error in self._damaged),
            notes=(*self._notes(new), f"resuming after step {stored.step}"),
            warnings=tuple(self._warnings(new)),
        )
        assert new.steps_per_epoch
        is_due = new.recipe.validates_after(stored.step, new.steps_per_epoch) and stored.step != info.first_step
        record = validations_at(self._run.path, [stored.step]).get(stored.step)
        is_validated = record is not None and record.get("validation_set") == start.validation_set
        return replace(start, needs_validation=is_due and not is_validated)

    def _first_validation_set(self, new: Snapshot) -> str | None:
        """The digest of the images on which the run first validated, or of the current ones if it has not yet."""
        has_validated = any(records_of(self._run.path, "val", self.stored.step))
        recorded = self._info.validation_set or self.stored.data.validation_digest
        return recorded if has_validated and recorded else new.data.validation_digest

    def _sources_set_by_user(self, requested: Blueprint) -> list[Source]:
        """The sources of a `train` command whose keys must match the stored recipe."""
        resolution, began = requested.resolution, self._info.began
        if began and began.recipe != resolution.shipped_name:
            # Naming another shipped recipe than the run's counts as setting all of its keys.
            return [source for source in resolution.sources if source.author > Author.FORMAT]
        sources = [source for source in resolution.sources if source.is_users]
        if not began and isinstance(requested.recipe.model, str):
            # An old run did not record its shipped recipe's name, so only that recipe's model is compared.
            sources.insert(0, Source(resolution.name, Author.SHIPPED, {"model": requested.recipe.model}))
        return sources

    def _without_later_fusions(self, source: Source) -> Source:
        """Lets `fusion: true` resume a run that it began when there were fewer passes. The run keeps the others off."""
        later = {f"fusion.{name}" for name in FUSIONS_GAINED_IN_RECIPE_4}
        has_none = self.stored.recipe.fusion.enabled.isdisjoint(FUSIONS_GAINED_IN_RECIPE_4)
        if not (has_none and all(source.keys.get(key) is True for key in later)):
            return source
        return replace(source, keys={key: value for key, value in source.keys.items() if key not in later})

    def _check_same_initial_weights(self, option: str, given: Path) -> None:
        """Refuses an --init or --from that the run did not start from.

        The run's original command must always resume it, even if those weights are gone or their run has trained on.
        """
        began = self._info.began
        if began:
            recorded = began.init if option == "--init" else began.parent
            option_matches = recorded is not None
            name_matches = recorded == absolute_name(given)
        else:
            # An old run did not record its first command, but its log names the weights.
            is_branch, log = self._info.first_step > 0, self._run.log_path
            option_matches = option == "--from" or not is_branch
            name_matches = log.is_file() and str(given) in log.read_text("utf-8", "replace")
        if option_matches:
            if option == "--from" and name_matches and given.is_dir():
                return
            weights_match = self._matches_initial_weights(given)
            if weights_match or (weights_match is None and name_matches):
                return
        actual = f", but from {began.init or began.parent or 'random ones'}" if began and not name_matches else ""
        raise InputError(
            f"{option} {given}: {self._run.path} did not begin from these weights{actual}. "
            f"Give another --out to start from them, or leave {option} out to resume"
        )

    def _matches_initial_weights(self, path: Path) -> bool | None:
        """Whether the weights at `path` are those that the run started from; None if either cannot be read."""
        try:
            initial = read_checkpoint(self._run.replay_folder / checkpoint_name(self._info.first_step))
            given = read_pretrained(path, blueprint=self.blueprint, classes=initial.network.classes)
        except InputError as error:
            if is_transient(error):
                raise
            return None
        try:
            transferred = transfer(given, initial).snapshot.weights
            given_tensors = given.tensors_for(initial.network)
        except InputError:
            return False
        # Only the tensors that were copied unchanged can be compared, which leaves out a new or fitted classifier.
        fitted = initial.network.head if initial.recipe.fit_classifier else ()
        names = [name for name, values in transferred.items() if values is given_tensors.get(name)]
        return all(np.array_equal(transferred[name], initial.weights[name]) for name in names if name not in fitted)

    def _notes(self, new: Snapshot) -> Iterator[str]:
        if self._requested:
            requested = differences.result_keys(self._requested.recipe.with_gradient_bits(new.network.classes))
            kept = differences.in_keys(differences.result_keys(new.recipe), requested)
            if listed := differences.joined([f"{key}: {value}" for key, value, _ in kept]):
                yield f"keeping the run's {listed}"
        if new.recipe.precision == "bf16" and new.environment.get("precision") == "fp32":
            yield "keeping float32, in which the run has trained so far; to change to bf16, branch with precision=bf16"
        if any(differences.in_validation_data(self.stored.data, new.data)):
            yield "the validation images have changed, so the best checkpoint will be chosen by scores on these alone"

    def _warnings(self, new: Snapshot) -> Iterator[str]:
        for error in self._damaged:
            yield f"skipping a damaged checkpoint, {error}; it is kept as {error.path.name}.damaged"
        if changes := differences.over_time(differences.in_keys(self.stored.environment, new.environment)):
            yield f"the results may not be bitwise identical to an uninterrupted run's, because {changes}"
