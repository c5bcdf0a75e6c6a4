"""Chooses the samples of each update, and the rank that takes each micro-batch, like DistributedSampler.

The micro-batches of an update are the same on any number of ranks. Only their assignment to ranks differs.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kilonet.config.recipe import Recipe
from kilonet.graph.rng import Purpose, sample_keys
from kilonet.graph.tensor import HostArray
from kilonet.images.transforms import TrainingCrop
from kilonet_workers.data.label_sets import NO_LABEL, label_pairs, strata


class SampledBatch(NamedTuple):
    """The samples of one micro-batch: their indices in the split, and each one's rng keys."""

    indices: HostArray
    augment_keys: HostArray
    dropout_keys: HostArray
    crop: TrainingCrop | None = None  # overrides the stream's crop, when the image size changes with the epoch


def rank_micro_batches(micro_batches: int, rank: int, size: int) -> range:
    """Which of an update's micro-batches a rank takes. They are assigned round-robin."""
    return range(rank, micro_batches, size)


def sample_training_batches(
    recipe: Recipe, labels: HostArray, steps: range, rank: int, size: int
) -> Iterator[SampledBatch]:
    """Yields this rank's micro-batches for the updates in `steps`, which count from 1.

    An epoch is one ordering of the samples, without the last partial batch. With repeated augmentation, each sample
    appears `repeats` times in a row until the epoch is full, and its copies go to different micro-batches.
    """
    assigned = rank_micro_batches(recipe.micro_batches, rank, size)
    if not assigned:
        return
    order, ordered_epoch = np.empty(0, np.intp), -1
    for step in steps:
        epoch, step_in_epoch = divmod(step - 1, recipe.steps_per_epoch(len(labels)))
        if epoch != ordered_epoch:
            order, ordered_epoch = _epoch_order(recipe, labels, epoch), epoch
            crop = recipe.crop_at(recipe.size_in(epoch)) if recipe.start_size else None
        for micro_batch in assigned:
            positions = step_in_epoch * recipe.batch + micro_batch * recipe.micro_batch + np.arange(recipe.micro_batch)
            augment_keys, dropout_keys = (
                sample_keys(recipe.seed, epoch, positions, purpose) for purpose in (Purpose.AUGMENT, Purpose.DROPOUT)
            )
            if (repeats := recipe.augment.repeats) > 1:
                interleaved = micro_batch + recipe.micro_batches * np.arange(recipe.micro_batch)
                positions = (step_in_epoch * recipe.batch + interleaved) // repeats
            yield SampledBatch(order[positions], augment_keys, dropout_keys, crop)


def _epoch_order(recipe: Recipe, labels: HostArray, epoch: int) -> HostArray:
    """The sample at each position of an epoch.

    With balanced sampling, the classes get equal shares of the positions, and each cycles through its own samples. A
    sample with several labels belongs to each of their classes, and those with none share as one more class.
    """
    if recipe.sampling == "shuffle":
        return _permutation(len(labels), recipe.seed, epoch, Purpose.SHUFFLE)
    unlabelled = np.flatnonzero(labels.reshape(len(labels), -1)[:, 0] == NO_LABEL)
    samples, own_classes = label_pairs(labels)
    samples, own_classes = np.append(samples, unlabelled), np.append(own_classes, np.full_like(unlabelled, NO_LABEL))
    by_class, starts, counts = _shuffled_within_classes(own_classes, recipe.seed, epoch)
    positions = recipe.steps_per_epoch(len(labels)) * recipe.batch
    index_in_class, classes = np.divmod(_permutation(positions, recipe.seed, epoch, Purpose.BALANCE), len(counts))
    classes = (classes + epoch * positions) % len(counts)  # rotates which classes get the spare positions
    return np.asarray(samples[by_class[starts[classes] + index_in_class % counts[classes]]])


def class_balanced_subset(labels: HostArray, limit: int, seed: int) -> HostArray:
    """The sorted indices of at most `limit` samples, taken from the classes round-robin.

    Every class gives at least one, even if that exceeds the limit.
    """
    by_class, starts, counts = _shuffled_within_classes(strata(labels), seed, 0)
    index_in_class = np.arange(len(labels)) - starts.repeat(counts)
    return np.sort(by_class[np.argsort(index_in_class, kind="stable")[: max(limit, len(counts))]])


def _shuffled_within_classes(labels: HostArray, seed: int, epoch: int) -> tuple[HostArray, HostArray, HostArray]:
    """Sample indices grouped by class and shuffled within it, with each non-empty class's start and count."""
    order = _permutation(len(labels), seed, epoch, Purpose.SHUFFLE)
    _, counts = np.unique(labels, return_counts=True)
    return order[np.argsort(labels[order], kind="stable")], np.cumsum(counts) - counts, counts


def _permutation(length: int, seed: int, epoch: int, purpose: Purpose) -> HostArray:
    """A random permutation, made by sorting hashes, which unlike NumPy's shuffle is the same in every release."""
    return np.argsort(sample_keys(seed, epoch, np.arange(length), purpose))


def sample_validation_batches(samples: int, batch: int, rank: int, size: int) -> Iterator[SampledBatch]:
    """Yields this rank's share of consecutive batches, of which the last may be short.

    Nothing is padded or dropped, so every image counts exactly once.
    """
    for start in range(rank * batch, samples, size * batch):
        indices = np.arange(start, min(start + batch, samples))
        no_keys = np.zeros(len(indices), np.uint64)
        yield SampledBatch(indices, no_keys, no_keys)
