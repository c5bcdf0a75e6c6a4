"""The metrics of a split's predictions, as scikit-learn defines them. Shares are in percent.

An image that could not be read is a miss. It has no loss, and no part in the calibration error.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from kilonet.formats.records import Record
from kilonet.graph.ops import TOP_K
from kilonet.graph.tensor import HostArray
from kilonet_workers.data.label_sets import label_pairs, multi_hot
from kilonet_workers.evaluation.predictions import SplitPredictions

# Each loss is rounded to a multiple of the inverse of this, so that their sum is exact.
_LOSS_SCALE = 2**24
_CALIBRATION_BINS = 15


class Accuracy(NamedTuple):
    """A model's score on a split."""

    images: int
    loss: float  # without label smoothing or class weights
    top1: float  # of the images that have a label
    top5: float
    map: float | None = None  # the mean average precision, of a multi-label model

    @classmethod
    def of(cls, predictions: SplitPredictions) -> Self:
        losses = np.float64(predictions.scores.losses[predictions.is_read & predictions.is_scored])
        loss = np.rint(losses * _LOSS_SCALE).sum() / _LOSS_SCALE / losses.size
        labelled = int(predictions.has_label.sum())
        return cls(
            images=int(predictions.is_scored.sum()),
            loss=float(loss) if math.isfinite(loss) else math.nan,
            top1=100 * int(predictions.is_in_top(1).sum()) / labelled,
            top5=100 * int(predictions.is_in_top(TOP_K).sum()) / labelled,
            map=float(np.nanmean(average_precisions(predictions))) if predictions.is_multi_label else None,
        )

    @classmethod
    def in_record(cls, record: Record) -> Self:
        return cls(**{key: record[key] for key in cls._fields if key in record})

    @property
    def record(self) -> Record:
        return {key: value for key, value in self._asdict().items() if value is not None}

    def __str__(self) -> str:
        text = f"top-1 {self.top1:.2f}%  top-5 {self.top5:.2f}%  loss {self.loss:.4f}  on {self.images:,} images"
        return text if self.map is None else f"mAP {self.map:.2f}%  {text}"


class ClassCounts(NamedTuple):
    """Arrays with a count for each of a model's classes."""

    images: HostArray  # that have the class as a label
    hits: HostArray  # how many of those the model gets right
    predictions: HostArray  # how often the model names the class
    right_predictions: HostArray  # the same as `hits`, unless a softmax is scored on several labels

    @classmethod
    def of(cls, predictions: SplitPredictions) -> Self:
        def count(classes: HostArray) -> HostArray:
            return np.bincount(classes, minlength=predictions.classes)

        samples, labels = label_pairs(predictions.split.labels)
        if predictions.is_multi_label:
            is_detected = predictions.is_detected
            hits = count(labels[is_detected[samples, labels]])
            return cls(count(labels), hits, is_detected.sum(axis=0), hits)
        predicted, is_right = predictions.scores.predicted, predictions.is_in_top(1)
        named = predicted[predictions.is_read & predictions.is_scored]
        return cls(count(labels), count(labels[is_right[samples]]), count(named), count(predicted[is_right]))

    @property
    def recall(self) -> HostArray:
        return _ratio(100 * self.hits, self.images)

    @property
    def precision(self) -> HostArray:
        return _ratio(100 * self.right_predictions, self.predictions)

    @property
    def f1(self) -> HostArray:
        return _ratio(2 * self.precision * self.recall, self.precision + self.recall)

    @property
    def macro_f1(self) -> float:
        """The mean over the classes that are a label or a prediction of some image."""
        return float(self.f1[self.images + self.predictions > 0].mean())

    @property
    def never_right(self) -> list[int]:
        """The classes that have images but no hit, from the one with the most images down."""
        missed = np.flatnonzero((self.images > 0) & (self.hits == 0))
        return list(missed[np.argsort(-self.images[missed], kind="stable")].tolist())


def balanced_accuracy(predictions: SplitPredictions) -> float:
    """The mean recall of the classes that have images.

    To a multi-label model each class is a question of its own, with the two answers yes and no. Its result is the mean
    of those questions' balanced accuracies.
    """
    counts = ClassCounts.of(predictions)
    by_class = counts.recall
    if predictions.is_multi_label:
        others = len(predictions.split) - counts.images
        specificity = _ratio(100 * (others - (counts.predictions - counts.hits)), others)
        by_class = np.where(others > 0, (by_class + specificity) / 2, by_class)
    return float(by_class[counts.images > 0].mean())


def per_class(predictions: SplitPredictions, names: Sequence[str]) -> list[Record]:
    """The results of each class that is a label or a prediction of some image. Without images, it has no recall."""
    counts = ClassCounts.of(predictions)
    columns = {
        "images": counts.images,
        "correct": counts.hits,
        "recall": np.where(counts.images > 0, counts.recall, np.nan),
        "precision": counts.precision,
        "f1": counts.f1,
    }
    if predictions.is_multi_label:
        columns["average_precision"] = average_precisions(predictions)
    return [
        {"index": index, "name": names[index], **{key: column[index].item() for key, column in columns.items()}}
        for index in np.flatnonzero(counts.images + counts.predictions).tolist()
    ]


def average_precisions(predictions: SplitPredictions) -> HostArray:
    """A multi-label model's average precision for each class, or NaN for a class without images."""
    samples, labels = label_pairs(predictions.split.labels)
    found = np.full(predictions.classes, np.nan)
    for label in np.unique(labels).tolist():
        scores = predictions.scores.log_probabilities[:, label]
        found[label] = 100 * _average_precision(scores, scores[samples[labels == label]])
    return found


def _average_precision(scores: HostArray, positives: HostArray) -> float:
    """The mean, over the positives' scores, of the precision with that score as the threshold."""
    above, positives_above = (len(own) - np.searchsorted(np.sort(own), positives) for own in (scores, positives))
    return float(np.mean(positives_above / above))


def calibration_error(predictions: SplitPredictions) -> float:
    """The expected calibration error of Guo et al. (2017), in 15 bins of equal width.

    It is that of the likeliest class, or for a multi-label model that of every class's probability.
    """
    rows, scores = predictions.is_read & predictions.is_scored, predictions.scores
    if predictions.is_multi_label:
        is_candidate = np.isfinite(scores.log_probabilities[rows])
        confidences = np.exp(scores.log_probabilities[rows][is_candidate])
        outcomes = multi_hot(predictions.split.labels[rows], predictions.classes)[is_candidate]
    else:
        confidences, outcomes = scores.probabilities[rows], predictions.is_in_top(1)[rows]
    bins = np.digitize(confidences, np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS, right=True)
    gaps = np.bincount(bins, confidences.astype(np.float64) - outcomes)
    return 100 * float(np.abs(gaps).sum()) / len(confidences)


def _ratio(numerators: HostArray, denominators: HostArray) -> HostArray:
    """0 where the denominator is."""
    return np.divide(numerators, denominators, out=np.zeros(len(numerators)), where=denominators > 0)
