"""A run's validation: its weights and their EMA, on the validation split and on the recipe's further `val_sets`."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet.formats.imagenet import short_name
from kilonet.formats.records import Record
from kilonet.formats.snapshot import Snapshot
from kilonet.runtime.replica import Replica
from kilonet_workers.data.ambiguity import first_few
from kilonet_workers.data.discovery import open_validation
from kilonet_workers.data.forms.patterns import may_exist
from kilonet_workers.data.loading.bad_images import BadImages
from kilonet_workers.data.loading.loader import Loader
from kilonet_workers.data.split import Split
from kilonet_workers.distributed.comm.base import Communicator
from kilonet_workers.distributed.job import Job
from kilonet_workers.evaluation.metrics import Accuracy, ClassCounts
from kilonet_workers.evaluation.predictions import SplitPredictions, UnscorableError, predict_split
from kilonet_workers.evaluation.scores import Scorer, check_scorable
from kilonet_workers.run.same_inputs import open_same_validation

_MAX_NAMED_CLASSES = 5


class SetScore(NamedTuple):
    """The accuracy of a run's weights on one set of images, and that of their EMA if the run keeps one."""

    accuracy: Accuracy
    ema_accuracy: Accuracy | None

    @property
    def record(self) -> Record:
        of_ema = self.ema_accuracy.record if self.ema_accuracy else {}
        return self.accuracy.record | {f"ema_{key}": value for key, value in of_ema.items() if key != "images"}


@dataclass(frozen=True)
class Validation:
    """The results of one validation. `accuracy` and `predictions` are those of the validation split."""

    step: int
    epoch: int
    accuracy: Accuracy
    ema_accuracy: Accuracy | None
    predictions: SplitPredictions
    seconds: float
    validation_set: str | None  # a digest of the images, if they are not those that the run first validated on
    val_sets: Mapping[str, SetScore] = field(default_factory=dict)  # by their names in the recipe

    @property
    def record(self) -> Record:
        """Its line of metrics.jsonl."""
        record: Record = {"kind": "val", "step": self.step, "epoch": self.epoch}
        record |= SetScore(self.accuracy, self.ema_accuracy).record
        for name, score in self.val_sets.items():
            record |= {f"{name}/{key}": value for key, value in score.record.items() if math.isfinite(value)}
        if self.validation_set:
            record["validation_set"] = self.validation_set
        return record

    def lines(self) -> Iterator[str]:
        """Its scores for the log."""
        for name, score in [("validation", SetScore(self.accuracy, self.ema_accuracy)), *self.val_sets.items()]:
            yield f"{name:10}  {score.accuracy}"
            if score.ema_accuracy:
                yield f"of the EMA  {score.ema_accuracy}"


def describe_never_right(predictions: SplitPredictions, class_names: Sequence[str]) -> str | None:
    """Names the classes of which no image is right, if there are any."""
    counts = ClassCounts.of(predictions)
    missed = [f"'{short_name(class_names[label])}' (0 of {counts.images[label]:,})" for label in counts.never_right]
    return f"never right: {first_few(missed, _MAX_NAMED_CLASSES)}" if missed else None


def open_val_set(start: Snapshot, name: str) -> Split:
    """Opens one of a run's `val_sets`, with its classes matched to the run's by name."""
    key, path = f"val_sets.{name}", Path(start.recipe.val_sets[name])
    if not may_exist(path):
        raise InputError(f"{key}: {path}: no such file or folder. Correct the path, or leave it out with {key}=null")
    try:
        split = open_validation(path, start.class_names, holdout=0)
        check_scorable(start.network, split)
    except InputError as error:
        error.args = (f"{key}: {error}",)
        raise
    return split


def open_same_val_sets(job: Job, start: Snapshot) -> dict[str, Split]:
    """Opens a run's `val_sets` on every rank. All ranks call this together."""
    return {
        name: open_same_validation(job, Path(path), partial(open_val_set, start, name))
        for name, path in start.recipe.val_sets.items()
    }


def describe_val_sets(val_sets: Mapping[str, Split]) -> Iterator[str]:
    """Their lines at the start of a run's log."""
    for name, split in val_sets.items():
        yield f"val     {name}: {len(split):,} images of {split.source}, as {split.form}"


@dataclass(kw_only=True)
class Validator:
    """Validates a replica's current weights. All ranks use theirs together, and get the same results."""

    comm: Communicator
    replica: Replica
    loader: Loader
    split: Split
    val_sets: Mapping[str, Split]
    validation_set: str | None  # see `Validation`
    warn: Callable[[str], object]

    def __post_init__(self) -> None:
        warn = self.warn  # not through self, as a cycle would keep the replica's memory
        self._bad = {
            name: BadImages(lambda problem: warn(f"{problem}; it counts as a miss")) for name in (None, *self.val_sets)
        }
        self._usable = dict(self.val_sets)

    def validate(self, step: int, epoch: int, before_batch: Callable[[], object]) -> Validation:
        """All ranks call `before_batch` equally often, so it may run a collective."""
        began = time.monotonic()
        predictions, score = self._score(self.split, self._bad[None], before_batch)
        further = {}
        for name, split in list(self._usable.items()):
            try:
                _, further[name] = self._score(split, self._bad[name], before_batch)
            except UnscorableError as error:
                del self._usable[name]
                self.warn(f"val_sets.{name}: {error}. Training goes on without that set")
        return Validation(step, epoch, *score, predictions, time.monotonic() - began, self.validation_set, further)

    def _score(self, split: Split, bad: BadImages, before: Callable[[], object]) -> tuple[SplitPredictions, SetScore]:
        predict = partial(predict_split, self.comm, Scorer(self.replica, split), self.loader, bad, before)
        predictions, ema_accuracy = predict(), None
        if self.replica.recipe.ema_decay:
            with self.replica.averaged():
                ema_accuracy = Accuracy.of(predict())
        return predictions, SetScore(Accuracy.of(predictions), ema_accuracy)
