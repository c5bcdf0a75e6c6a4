"""A run's insights/ folder: the pictures and figures that let its report do without the data or a GPU.

Resuming reads none of it.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from kilonet.backends.base import DeviceImages
from kilonet.formats.files import remove_unfinished
from kilonet.formats.imagenet import short_name
from kilonet.graph.ops import apply_mixup
from kilonet.graph.tensor import HostArray
from kilonet.host.storage_faults import StorageError
from kilonet.images import thumbnails
from kilonet.images.decoding import BadImageError
from kilonet_workers.data.ambiguity import first_few
from kilonet_workers.data.label_sets import NO_LABEL
from kilonet_workers.data.loading.loader import Batch
from kilonet_workers.evaluation.metrics import ClassCounts
from kilonet_workers.monitoring import callbacks
from kilonet_workers.run.claim import ClaimedRun
from kilonet_workers.run.directory import RunDirectory

INSIGHTS_OUTPUT = "notes for the report"

_VALIDATION_FILE, _BATCH_FILE = "validation.json", "batch.json"
_PICTURES = 16
_PAIRS = 20


class _Note(BaseModel, ser_json_inf_nan="constants"):
    format_version: Literal[1] = 1
    step: int


class Picture(BaseModel):
    """A thumbnail, as a base64 JPEG, with its captions."""

    jpeg: Annotated[str, Field(pattern=r"^[A-Za-z0-9+/=]*$")]
    captions: list[str]
    file: str = ""


class Validation(_Note):
    """The latest validation: accuracy by class, the commonest confusions and the most confident mistakes."""

    classes: list[tuple[str, int, int]]  # each one's name, images and hits
    confusions: list[tuple[str, str, int]]  # the label, the prediction and how often
    mistakes: list[Picture]


class Augmented(_Note):
    """The first images of the latest job, as the network saw them."""

    pictures: list[Picture]


class Moment(_Note):
    """A line of history.jsonl: one step's update ratios, or the time that one validation took."""

    ratios: dict[str, float] = {}  # of each weight matrix's change to its size, in one update
    validation_s: float = 0.0


Note = TypeVar("Note", bound=_Note)


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _caption(label: HostArray, names: Sequence[str]) -> str:
    """Names a class index, or the classes of a multi-hot row."""
    classes = np.flatnonzero(label).tolist() if label.ndim else [int(label)]
    return _storable(first_few(short_name(names[each]) for each in classes)) or "no label"


class Insights:
    """Reads a run's insights. What is missing or damaged is left out."""

    def __init__(self, run: RunDirectory) -> None:
        self._folder = run.path / "insights"
        self._history = self._folder / "history.jsonl"

    def history(self) -> Iterator[Moment]:
        if self._history.exists():
            with self._history.open("rb") as lines:
                yield from (moment for line in lines if (moment := _parsed(Moment, line)))

    def validation(self) -> Validation | None:
        return self._read(_VALIDATION_FILE, Validation)

    def batch(self) -> Augmented | None:
        return self._read(_BATCH_FILE, Augmented)

    def _read(self, name: str, kind: type[Note]) -> Note | None:
        path: Path = self._folder / name
        return _parsed(kind, path.read_bytes()) if os.access(path, os.R_OK) else None


class InsightWriter(Insights, callbacks.Callback):
    """The callback that writes a run's insights."""

    output = INSIGHTS_OUTPUT

    def __init__(self, run: ClaimedRun) -> None:
        super().__init__(run)
        self._run, self._has_seen_a_batch = run, False
        self._arriving: tuple[int, Batch, Callable[[], HostArray]] | None = None

    def on_start(self, plan: callbacks.TrainingPlan) -> None:
        """Drops the history of the steps that this job will make again."""
        self._plan = plan
        with self._run.writing(self._folder):
            self._folder.mkdir(exist_ok=True)
            remove_unfinished(self._folder, self._history.name, _VALIDATION_FILE, _BATCH_FILE)
        kept = (f"{moment.model_dump_json()}\n" for moment in self.history() if moment.step < plan.steps.start)
        self._run.publish(self._history, "".join(kept).encode())

    def note_ratios(self, step: int, norms: Mapping[str, tuple[float, float]]) -> None:
        """Stores each layer's update ratio, from the norms of its weight and of its change."""
        ratios = {
            name.removesuffix(".weight"): float(f"{change / size:.3g}")
            for name, (size, change) in norms.items()
            if size
        }
        self._run.append(self._history, Moment(step=step, ratios=ratios).model_dump_json())

    def on_batch(self, step: int, batch: Batch) -> None:
        if self._has_seen_a_batch:
            return
        self._has_seen_a_batch = True
        if isinstance(batch.images, DeviceImages):
            self._arriving = step, batch, batch.images.start_read()
        else:
            self._write_batch(step, batch, batch.images)

    def on_device_idle(self) -> None:
        if self._arriving:
            (step, batch, images), self._arriving = self._arriving, None
            self._write_batch(step, batch, images())

    def _write_batch(self, step: int, batch: Batch, unmixed: HostArray) -> None:
        augment, names = self._plan.recipe.augment, self._plan.class_names
        mixup_params = augment.mixup_params(batch.sampled.dropout_keys, unmixed.shape[1], unmixed.shape[2])
        apply_mixup(unmixed, mixup_params, images := np.empty_like(unmixed), slice(_PICTURES))
        pictures = []
        for row, share in enumerate(mixup_params[:_PICTURES, 0].tolist()):
            own, partner = (_caption(batch.labels[index], names) for index in (row, row - 1))
            captions = [own] if share == 1 else [f"{share:.0%} {own}", f"{1 - share:.0%} {partner}"]
            pictures.append(Picture(jpeg=thumbnails.of_pixels(images[row]), captions=captions))
        self._write(_BATCH_FILE, Augmented(step=step, pictures=pictures))

    def on_validation(self, validation: callbacks.Validation) -> None:
        step, predictions = validation.step, validation.predictions
        labels, predicted = predictions.scores.labels, predictions.scores.predicted
        probabilities, counts = predictions.scores.probabilities, ClassCounts.of(predictions)
        names = [_storable(short_name(name)) for name in self._plan.class_names]
        wrong = np.flatnonzero((predicted != labels) & (labels != NO_LABEL))
        pairs = Counter(zip(labels[wrong].tolist(), predicted[wrong].tolist(), strict=True)).most_common(_PAIRS)
        mistakes = []
        for index in wrong[np.argsort(-probabilities[wrong], kind="stable")[:_PICTURES]].tolist():
            location, confidence = predictions.split.location(index), f"{probabilities[index]:.0%}"
            captions = [names[labels[index]], f"predicted ({confidence}) as", names[predicted[index]]]
            with suppress(BadImageError, StorageError):  # no run should end for want of a thumbnail
                jpeg = thumbnails.of_file(location.read(), "")
                mistakes.append(Picture(jpeg=jpeg, captions=captions, file=_storable(str(location))))
        classes = [row for row in zip(names, counts.images.tolist(), counts.hits.tolist(), strict=True) if row[1]]
        confusions = [(names[label], names[other], count) for (label, other), count in pairs]
        self._write(_VALIDATION_FILE, Validation(step=step, classes=classes, confusions=confusions, mistakes=mistakes))
        self._run.append(self._history, Moment(step=step, validation_s=round(validation.seconds, 3)).model_dump_json())

    def _write(self, name: str, note: _Note) -> None:
        # Private, because it has the user's images.
        self._run.publish(self._folder / name, note.model_dump_json().encode(), private=True)


def _parsed(kind: type[Note], content: bytes) -> Note | None:
    """The parsed note, or None for one that a kill cut short."""
    try:
        return kind.model_validate_json(content)
    except ValidationError:
        return None
