"""Turns a batch into each image's probabilities, loss and label rank.

The network's own loss op knows one label for each image, among all classes. Anything else is computed here on the host,
from the logits.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kilonet.backends.base import as_host_array
from kilonet.errors import InputError
from kilonet.graph.ops import rank_labels
from kilonet.graph.ops.loss import CrossEntropyFunction
from kilonet.graph.tensor import HostArray
from kilonet.network.network import Network
from kilonet.runtime.replica import Replica
from kilonet_workers.data.label_sets import NO_LABEL, multi_hot
from kilonet_workers.data.loading.loader import Batch
from kilonet_workers.data.split import Split
from kilonet_workers.evaluation.batches import good_rows


class ImageScores(NamedTuple):
    """What a model makes of some images, as arrays with an entry for each."""

    predicted: HostArray  # the likeliest class
    probabilities: HostArray  # of that class
    labels: HostArray  # the likeliest of the image's labels, or NO_LABEL if it has none
    label_probabilities: HostArray
    label_ranks: HostArray  # how many classes score higher than that label; NO_LABEL without one
    losses: HostArray
    log_probabilities: HostArray  # (images, classes) for a multi-label model, and otherwise (images, 0)


def check_scorable(network: Network, split: Split, *, among_some_classes: bool = False) -> None:
    """Refuses what needs logits, if the network's outputs are not the logits of one softmax or of sigmoids."""
    is_softmax = [loss.groups for _, loss in network.definition.indexed(CrossEntropyFunction)] == [1]
    if (split.is_multi_label or among_some_classes) and not (is_softmax or network.is_multi_label):
        task = "among some of its classes" if among_some_classes else f"on the several labels of {split.source}"
        raise InputError(f"{network.source}: does not end in one softmax over all classes, so cannot be scored {task}")


def prepare_scoring(replica: Replica, micro_batch: int) -> None:
    """Builds the program that validation runs, ahead of use."""
    network, images = replica.network, replica.network.preprocessing
    if not network.is_multi_label:
        replica.prepare(micro_batch, None)
        return
    blank = np.zeros((micro_batch, *images.shape), np.uint8 if images.gives_bytes else np.float32)
    replica.infer(blank, np.zeros(micro_batch, np.int32), network.giving_logits)


@dataclass(frozen=True)
class Scorer:
    """Called with a batch of the split, it scores the images that could be read."""

    replica: Replica
    split: Split
    classes: HostArray | None = None  # the only classes that may be predicted; by default all

    def __call__(self, batch: Batch) -> ImageScores:
        if self.replica.network.is_multi_label or self.split.is_multi_label or self.classes is not None:
            with np.errstate(all="ignore"):  # a diverged network shows in its loss
                return self._from_logits(batch)
        rows = good_rows(batch)
        scores, losses, label_ranks = (values[rows] for values in self.replica.evaluate(batch.images, batch.labels))
        labels = batch.labels[rows]
        # Scores that round to one value must not contradict the label ranks, which come from the logits.
        best = np.where(label_ranks == 0, labels, scores.argmax(axis=1))
        return ImageScores(best, _at(scores, best), labels, _at(scores, labels), label_ranks, losses, scores[:, :0])

    def _from_logits(self, batch: Batch) -> ImageScores:
        network, rows = self.replica.network, good_rows(batch)
        classes = np.arange(network.classes) if self.classes is None else self.classes
        targets = multi_hot(self.split.labels[batch.sampled.indices[rows]], network.classes)[:, classes] > 0
        has_label = np.asarray(targets.any(axis=1))
        logits = self._logits(batch)[:, rows][:, :, classes]
        if network.is_multi_label:
            views = -np.logaddexp(0, -logits)
            losses = np.logaddexp(0, np.where(targets, -logits, logits)).mean(axis=(0, 2))
        else:  # any of an image's labels is right, so their probabilities add up
            views = logits - np.logaddexp.reduce(logits, axis=2, keepdims=True)
            losses = -np.logaddexp.reduce(np.where(targets, views, -np.inf), axis=2).mean(axis=0)
        scores = np.logaddexp.reduce(views) - np.log(len(views))
        best, label = scores.argmax(axis=1), np.where(targets, scores, -np.inf).argmax(axis=1)
        every_class = np.full((len(rows), network.classes if network.is_multi_label else 0), -np.inf, np.float32)
        if network.is_multi_label:
            every_class[:, classes] = scores
        return ImageScores(
            predicted=classes[best],
            probabilities=np.exp(_at(scores, best)),
            labels=np.where(has_label, classes[label], NO_LABEL),
            label_probabilities=np.exp(_at(scores, label)) * has_label,
            label_ranks=np.where(has_label, rank_labels(scores, label), NO_LABEL),
            losses=losses,
            log_probabilities=every_class,
        )

    def _logits(self, batch: Batch) -> HostArray:
        """(views, images, classes), where the second view is the mirror image if the model has `val_flip`."""
        network, views = self.replica.network, [batch.images]
        if network.preprocessing.flip:
            views.append(as_host_array(batch.images)[:, :, ::-1])
        no_labels = np.zeros(len(batch.labels), np.int32)
        return np.array([self.replica.infer(view, no_labels, network.giving_logits).scores for view in views], float)


def _at(scores: HostArray, classes: HostArray) -> HostArray:
    return np.take_along_axis(scores, classes[:, None], axis=1)[:, 0]
