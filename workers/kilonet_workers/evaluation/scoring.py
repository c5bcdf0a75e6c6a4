"""Scores a stored model on a data set's validation split, as `kilonet eval` does."""

import logging
from dataclasses import dataclass
from pathlib import Path

from kilonet.errors import InputError
from kilonet.formats.outputs import Outputs
from kilonet.formats.snapshot import Snapshot
from kilonet_workers.data.discovery import open_validation
from kilonet_workers.data.holdout import PriorRun
from kilonet_workers.data.loading.bad_images import BadImages
from kilonet_workers.data.split import Split
from kilonet_workers.distributed.job import Job
from kilonet_workers.evaluation.inference import Inference, InferenceRequest
from kilonet_workers.evaluation.metrics import Accuracy
from kilonet_workers.evaluation.predictions import predict_split
from kilonet_workers.evaluation.scores import Scorer
from kilonet_workers.evaluation.tables import is_table_of_predictions, table_of_predictions
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.run.same_inputs import open_same_validation

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ScoringRequest(InferenceRequest):
    data: Path
    val: Path | None = None
    predictions_file: Path | None = None


def score(job: Job, request: ScoringRequest) -> tuple[Accuracy, int]:
    """Returns the model's accuracy, and how many images could not be read. All ranks call this together."""
    inference = Inference(job, request, "eval")
    split = _open_split(job, request, inference.stored, inference.given.get("holdout"))
    outputs = Outputs([*request.model.files, request.data, request.val, Path(split.source)], force=request.force)
    csv_file = request.predictions_file
    if csv_file:  # before the work, which may be long
        job.on_first(lambda: outputs.check(csv_file, is_table_of_predictions))
    inference.log_device()
    if job.is_first:
        if split.is_held_out:
            logger.info(f"scoring the {len(split):,} held-out images of {split.source}; holdout=0 scores all")
        for warning in split.warnings:
            logger.warning(warning)

    def warn_of_bad_image(problem: str) -> None:
        if job.is_first:
            logger.warning(f"{problem}; it counts as a miss")

    bad = BadImages(warn_of_bad_image)
    with inference.running(min(inference.micro_batch, len(split))) as (replica, loader):
        predictions = predict_split(job.comm, Scorer(replica, split), loader, bad)
    if csv_file:
        table = table_of_predictions(predictions, inference.snapshot.shown_names)
        job.on_first(lambda: outputs.write({csv_file: table}, is_table_of_predictions))
    return Accuracy.of(predictions), len(bad.known)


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
