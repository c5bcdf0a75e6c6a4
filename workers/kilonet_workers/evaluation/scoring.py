"""Scores a stored model on a data set's validation split, as `kilonet eval` does."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from kilonet.backends.selection import DeviceName, inference_precision
from kilonet.config.choices import validation_crop
from kilonet.config.documents import Document
from kilonet.config.recipe import DEFAULT_MICRO_BATCH, Recipe
from kilonet.config.sources import COMMAND_LINE, from_command_line, split_override
from kilonet.errors import InputError, suggestion
from kilonet.formats.opening import open_snapshot, with_labels
from kilonet.formats.outputs import Outputs
from kilonet.formats.runs import Which
from kilonet.formats.snapshot import Snapshot
from kilonet.runtime.replica import Replica
from kilonet_workers.data.discovery import open_validation
from kilonet_workers.data.holdout import PriorRun
from kilonet_workers.data.loading.bad_images import BadImages
from kilonet_workers.data.loading.loader import open_loader
from kilonet_workers.data.split import Split
from kilonet_workers.distributed.job import Job
from kilonet_workers.evaluation.metrics import Accuracy, evaluate
from kilonet_workers.evaluation.predictions import SplitPredictions, is_table_of_predictions
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.run.same_inputs import open_same_validation

logger = logging.getLogger(__name__)

# The recipe keys that may be overridden.
SCORING_KEYS = ("holdout", "max_bad_share", "decoding")


class StoredModel(NamedTuple):
    """A MODEL argument, with the options that choose its weights and name its classes."""

    model: str
    weights: Path | None = None
    which: Which = Which.LATEST
    labels: Path | None = None

    @property
    def files(self) -> list[Path | None]:
        """The inputs that an output file must not replace."""
        return [Path(self.model), self.weights, self.labels]

    def open(self, *, matches_data: bool = False) -> Snapshot:
        snapshot = open_snapshot(self.model, self.weights, which=self.which)
        return with_labels(snapshot, self.labels, matches_data=matches_data) if self.labels else snapshot


@dataclass(frozen=True, kw_only=True)
class ScoringRequest:
    """The arguments of `kilonet eval`, apart from those that start the ranks."""

    model: StoredModel
    data: Path
    val: Path | None = None
    overrides: Sequence[str] = ()  # each is KEY=VALUE
    device: str = DeviceName.AUTO
    workers: int | None = None
    threads: int | None = None
    gpu_transforms: bool = True
    predictions_file: Path | None = None
    force: bool = False  # whether that file may replace one of another kind


def score(job: Job, request: ScoringRequest) -> tuple[Accuracy, int]:
    """Returns the model's accuracy, and how many images could not be read. All ranks call this together."""
    stored = job.on_first(lambda: request.model.open(matches_data=True))
    snapshot, holdout = job.on_first(lambda: _with_overrides(stored, request.overrides))
    precision = job.on_all(lambda: inference_precision(request.device, snapshot.recipe, snapshot.environment))
    backend = job.open_backend(request.device, precision, request.threads, request.workers)
    split = _open_split(job, request, stored, holdout)
    outputs = Outputs([*request.model.files, request.data, request.val, Path(split.source)], force=request.force)
    csv_file = request.predictions_file
    if csv_file:  # before the work, which may be long
        job.on_first(lambda: outputs.check(csv_file, is_table_of_predictions))
    if job.is_first:
        if request.device == DeviceName.AUTO:
            logger.info(f"running on {backend.description}")
        if split.is_held_out:
            logger.info(f"scoring the {len(split):,} held-out images of {split.source}; holdout=0 scores all")
        for warning in split.warnings:
            logger.warning(warning)

    def warn_of_bad_image(problem: str) -> None:
        if job.is_first:
            logger.warning(f"{problem}; it counts as a miss")

    bad, predictions = BadImages(warn_of_bad_image), SplitPredictions(split)
    replica = Replica(snapshot.network, snapshot.recipe, backend)
    replica.load(snapshot.weights)
    # A run's own micro-batch size reproduces its validation bitwise. A cfg's may be 1, or more than fits.
    batch = snapshot.recipe.micro_batch if snapshot.steps_per_epoch else DEFAULT_MICRO_BATCH
    crops = [validation_crop(snapshot.network.preprocessing)]
    with open_loader(job, min(batch, len(split)), crops, backend, request.workers, request.gpu_transforms) as loader:
        accuracy = evaluate(job.comm, replica, loader, split, bad, predictions=predictions)
    if csv_file:
        names = snapshot.shown_names
        job.on_first(lambda: outputs.write({csv_file: [predictions.as_csv(names)]}, is_table_of_predictions))
    return accuracy, len(bad.known)


def _with_overrides(snapshot: Snapshot, overrides: Sequence[str]) -> tuple[Snapshot, float | None]:
    """The snapshot with the overrides applied, and the holdout if it is one of them."""
    given = from_command_line(map(split_override, overrides)).keys
    if unknown := [key for key in given if key not in SCORING_KEYS]:
        raise InputError(f"{unknown[0]}: is not a key that eval takes; {suggestion(unknown[0], SCORING_KEYS)}")
    checked = Document(COMMAND_LINE, None).check(Recipe, {"model": ""} | given)
    recipe = snapshot.recipe.model_copy(update={key: getattr(checked, key) for key in given})
    preprocessing = replace(snapshot.network.preprocessing, decoding=recipe.decoding)
    changed = replace(snapshot, recipe=recipe, network=replace(snapshot.network, preprocessing=preprocessing))
    return changed, checked.holdout if "holdout" in given else None


def _open_split(job: Job, request: ScoringRequest, stored: Snapshot, holdout: float | None) -> Split:
    # Class names that are numbers are real names if a run learnt them from its data, or if the user lists them.
    is_order_known = bool(request.model.labels or stored.steps_per_epoch)
    trained = PriorRun.of(stored)

    def open_split() -> Split:
        return open_validation(
            request.data, stored.class_names, trained, holdout, val=request.val, is_order_known=is_order_known
        )

    split = open_same_validation(job, request.data, open_split)
    if holdout is None:
        job.on_first(lambda: _check_holdout_found(Path(request.model.model), trained, request.data, split))
    return split


def _check_holdout_found(model: Path, trained: PriorRun | None, data: Path, split: Split) -> None:
    """Refuses to score a run's own data folder whole, because most of its images were trained on."""
    directory = RunDirectory(model if model.is_dir() else model.parent.parent)
    if not (trained and trained.holdout) or split.is_held_out or not directory.is_run():
        return
    recorded = directory.info().data
    if recorded and Path(recorded).resolve() == data.resolve() == Path(split.provenance.top).resolve():
        raise InputError(
            f"{data}: has changed so that there is no telling which images {model} held out. Put it back as it was, "
            "or give holdout=0 to score all, with those that the run trained on"
        )
