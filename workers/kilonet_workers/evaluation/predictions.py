"""A model's prediction for each image of a split, made by all ranks together."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kilonet.graph.tensor import HostArray
from kilonet_workers.data.label_sets import NO_LABEL
from kilonet_workers.data.loading.bad_images import BadImages, max_tolerated
from kilonet_workers.data.loading.loader import Loader
from kilonet_workers.data.split import Split
from kilonet_workers.distributed.comm.base import Communicator
from kilonet_workers.distributed.job import JobInputError
from kilonet_workers.evaluation.batches import good_rows, in_rounds
from kilonet_workers.evaluation.scores import ImageScores, Scorer

UNREAD = -1


class UnscorableError(JobInputError):
    """Raised on all ranks if so few of a split's images can be scored that the result would mislead."""


@dataclass(frozen=True)
class SplitPredictions:
    """The scores of all of a split's images. One that could not be read is predicted as UNREAD, and has no label."""

    split: Split
    classes: int  # of the model
    is_multi_label: bool  # whether the model is; the split may have several labels either way
    scores: ImageScores

    @property
    def is_read(self) -> HostArray:
        return np.asarray(self.scores.predicted != UNREAD)

    @property
    def has_label(self) -> HostArray:
        return np.asarray((self.split.labels.reshape(len(self.split), -1) != NO_LABEL).any(axis=1))

    @property
    def is_scored(self) -> HostArray:
        """Which images count. A softmax must name some class, so it has no right answer for an image without labels."""
        return self.has_label | self.is_multi_label

    @property
    def is_detected(self) -> HostArray:
        """(images, classes): where a multi-label model gives a probability above one half."""
        return np.asarray(self.scores.log_probabilities > np.float32(np.log(0.5)))

    def is_in_top(self, k: int) -> HostArray:
        """Which images have one of their labels among the k likeliest classes."""
        return np.asarray((self.scores.labels != NO_LABEL) & (self.scores.label_ranks < k))


def predict_split(
    comm: Communicator,
    scorer: Scorer,
    loader: Loader,
    bad: BadImages,
    before_batch: Callable[[], object] = lambda: None,
) -> SplitPredictions:
    """Scores every image of the scorer's split. All ranks call this together, and get the same result.

    They call `before_batch` equally often, so it may run a collective.
    """
    replica, split = scorer.replica, scorer.split
    own: list[tuple[HostArray, ImageScores]] = []
    for batch in in_rounds(comm, replica, loader, split):
        before_batch()
        if batch:
            bad.note(batch.bad)
            own.append((batch.sampled.indices[good_rows(batch)], scorer(batch)))
    network = replica.network
    scores = _unread(len(split), network.classes if network.is_multi_label else 0)
    for indices, found in (batch for theirs in comm.allgather(own) for batch in theirs):
        for column, values in zip(scores, found, strict=True):
            column[indices] = values
    bad.share(comm)
    predictions = SplitPredictions(split, network.classes, network.is_multi_label, scores)
    _check_enough(predictions, replica.recipe.max_bad_share)
    return predictions


def _unread(images: int, width: int) -> ImageScores:
    return ImageScores(
        predicted=np.full(images, UNREAD, np.int32),
        probabilities=np.zeros(images, np.float32),
        labels=np.full(images, NO_LABEL, np.int32),
        label_probabilities=np.zeros(images, np.float32),
        label_ranks=np.full(images, NO_LABEL, np.int32),
        losses=np.zeros(images, np.float32),
        log_probabilities=np.full((images, width), -np.inf, np.float32),
    )


def _check_enough(predictions: SplitPredictions, max_bad_share: float) -> None:
    split, bad_count = predictions.split, int((~predictions.is_read).sum())
    if bad_count == len(split):
        raise UnscorableError(f"{split.source}: none of its {len(split):,} validation images can be read")
    if bad_count > max_tolerated(len(split), max_bad_share):
        raise UnscorableError(
            f"{split.source}: {bad_count:,} of its {len(split):,} validation images are bad, which is past "
            f"max_bad_share ({max_bad_share:g}) and would falsify the score. Repair or remove them; "
            "`kilonet data check` lists them all"
        )
    if not (predictions.is_read & predictions.has_label).any():
        raise UnscorableError(f"{split.source}: none of the validation images that can be read has a label")
