"""Scores a stored model on a data set's validation split, as `kilonet eval` does."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.outputs import Outputs
from kilonet.formats.records import Record
from kilonet.formats.snapshot import Snapshot
from kilonet.graph.tensor import HostArray, ceil_div
from kilonet.host.progress import progress
from kilonet.network.network import Network
from kilonet_workers.data.discovery import open_validation
from kilonet_workers.data.holdout import PriorRun
from kilonet_workers.data.label_sets import label_pairs
from kilonet_workers.data.loading.bad_images import BadImages
from kilonet_workers.data.split import Split
from kilonet_workers.distributed.job import Job
from kilonet_workers.evaluation import metrics
from kilonet_workers.evaluation.inference import Inference, InferenceRequest
from kilonet_workers.evaluation.metrics import Accuracy
from kilonet_workers.evaluation.predictions import predict_split
from kilonet_workers.evaluation.real_labels import open_with_real_labels
from kilonet_workers.evaluation.scores import Scorer, check_scorable
from kilonet_workers.evaluation.tables import is_table_of_predictions, table_of_predictions
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.run.same_inputs import open_same_validation

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ScoringRequest(InferenceRequest):
    data: Path
    val: Path | None = None
    real_labels: Path | None = None
    only_present_classes: bool = False
    predictions_file: Path | None = None


class Scored(NamedTuple):
    """All that `eval` reports."""

    accuracy: Accuracy
    bad: int  # how many images could not be read
    balanced_accuracy: float
    macro_f1: float
    calibration_error: float
    per_class: list[Record]

    @property
    def record(self) -> Record:
        return self.accuracy.record | {key: value for key, value in self._asdict().items() if key != "accuracy"}


def score(job: Job, request: ScoringRequest) -> Scored:
    """All ranks call this together, and get the same result."""
    inference = Inference(job, request, "eval")
    network, names = inference.snapshot.network, inference.snapshot.shown_names
    split = _open_split(job, request, inference.stored, inference.given.get("holdout"))
    classes = job.on_all(lambda: _present_classes(split, network.classes)) if request.only_present_classes else None
    job.on_all(lambda: check_scorable(network, split, among_some_classes=classes is not None))
    inputs = [*request.model.files, request.data, request.val, request.real_labels, Path(split.source)]
    outputs, csv_file = Outputs(inputs, force=request.force), request.predictions_file
    if csv_file:  # before the work, which may be long
        job.on_first(lambda: outputs.check(csv_file, is_table_of_predictions))
    inference.log_device()
    if job.is_first:
        for note in _notes(split, network, classes):
            logger.info(note)
        for warning in split.warnings:
            logger.warning(warning)

    def warn_of_bad_image(problem: str) -> None:
        if job.is_first:
            logger.warning(f"{problem}; it counts as a miss")

    bad = BadImages(warn_of_bad_image)
    with inference.running(len(split)) as (replica, loader):
        rounds = ceil_div(len(split), loader.micro_batch * job.comm.size)
        with progress("scoring", rounds, shown=job.is_first) as advance:
            predictions = predict_split(job.comm, Scorer(replica, split, classes), loader, bad, lambda: advance(1))
    if csv_file:
        table = table_of_predictions(predictions, names)
        job.on_first(lambda: outputs.write({csv_file: table}, is_table_of_predictions))
    return Scored(
        accuracy=Accuracy.of(predictions),
        bad=len(bad.known),
        balanced_accuracy=metrics.balanced_accuracy(predictions),
        macro_f1=metrics.ClassCounts.of(predictions).macro_f1,
        calibration_error=metrics.calibration_error(predictions),
        per_class=metrics.per_class(predictions, names),
    )


def _present_classes(split: Split, classes: int) -> HostArray:
    present = np.flatnonzero(split.class_counts(classes))
    if len(present) < 2:
        raise InputError(f"--only-present-classes: needs two classes or more, and {split.source} has {len(present)}")
    return present


def _notes(split: Split, network: Network, classes: HostArray | None) -> Iterator[str]:
    """What a reader of the scores must know about which images and classes they cover."""
    if split.is_held_out:
        yield f"scoring the {len(split):,} held-out images of {split.source}; holdout=0 scores all"
    if classes is not None:
        yield f"choosing among the {len(classes):,} of the model's {network.classes:,} classes that the data has"
    unlabelled = len(split) - len(np.unique(label_pairs(split.labels)[0]))
    if unlabelled and not network.is_multi_label:
        yield f"leaving out the images that have no label, which are {unlabelled:,} of {len(split):,}"


def _open_split(job: Job, request: ScoringRequest, stored: Snapshot, holdout: float | None) -> Split:
    # Class names that are numbers are real names if a run learnt them from its data, or if the user lists them.
    is_order_known = bool(request.model.labels or stored.steps_per_epoch)
    trained = PriorRun.of(stored)

    def open_split() -> Split:
        if request.real_labels:
            if holdout is not None:
                raise InputError("holdout: has no effect with --real-labels, which are for the validation images")
            return open_with_real_labels(request.real_labels, request.data, request.val, stored.class_names)
        return open_validation(
            request.data, stored.class_names, trained, holdout, val=request.val, is_order_known=is_order_known
        )

    split = open_same_validation(job, request.data, open_split)
    if holdout is None and not request.real_labels:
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
