"""Which samples make each update, and which rank takes them. The rank count changes only the dealing."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kilonet.config.recipe import Recipe
from kilonet.graph.rng import Purpose, sample_keys
from kilonet.graph.tensor import HostArray
from kilonet.images.transforms import TrainingCrop


class SampledBatch(NamedTuple):
    """One micro-batch."""

    indices: HostArray
    augment_keys: HostArray
    dropout_keys: HostArray
    crop: TrainingCrop | None = None  # where it changes in the course of the stream


def own_micro_batches(micro_batches: int, rank: int, size: int) -> range:
    return range(rank, micro_batches, size)


def sample_training_batches(
    recipe: Recipe, labels: HostArray, steps: range, rank: int, size: int
) -> Iterator[SampledBatch]:
    """This rank's micro-batches of those updates, which count from 1.

    An epoch is one order of the samples, less the remainder under one batch. With `repeats`, it takes that many copies
    of each in turn until it is as long, and deals neighbours to different micro-batches.
    """
    own = own_micro_batches(recipe.micro_batches, rank, size)
    order, ordered_epoch = np.empty(0, np.intp), -1
    for step in steps if own else ():
        epoch, step_in_epoch = divmod(step - 1, recipe.steps_per_epoch(len(labels)))
        if epoch != ordered_epoch:
            order, ordered_epoch = _order(recipe, labels, epoch), epoch
            crop = recipe.crop_at(recipe.size_in(epoch)) if recipe.start_size else None
        for micro_batch in own:
            positions = step_in_epoch * recipe.batch + micro_batch * recipe.micro_batch + np.arange(recipe.micro_batch)
            augment_keys, dropout_keys = (
                sample_keys(recipe.seed, epoch, positions, use) for use in (Purpose.AUGMENT, Purpose.DROPOUT)
            )
            if (repeats := recipe.augment.repeats) > 1:
                dealt = micro_batch + recipe.micro_batches * np.arange(recipe.micro_batch)
                positions = (step_in_epoch * recipe.batch + dealt) // repeats
            yield SampledBatch(order[positions], augment_keys, dropout_keys, crop)


def _order(recipe: Recipe, labels: HostArray, epoch: int) -> HostArray:
    """Balanced, the classes have equal shares of the places, and each goes round its own samples."""
    if recipe.sampling == "shuffle":
        return _permutation(len(labels), recipe.seed, epoch, Purpose.SHUFFLE)
    by_class, starts, counts = _shuffled_within_classes(labels, recipe.seed, epoch)
    places = recipe.steps_per_epoch(len(labels)) * recipe.batch
    turns, classes = np.divmod(_permutation(places, recipe.seed, epoch, Purpose.BALANCE), len(counts))
    classes = (classes + epoch * places) % len(counts)  # so that the places left over go to each class in turn
    return np.asarray(by_class[starts[classes] + turns % counts[classes]])


def evenly_by_class(labels: HostArray, most: int, seed: int) -> HostArray:
    """About `most` samples or all of them, taken from each class in turn. Every class gives at least one."""
    by_class, starts, counts = _shuffled_within_classes(labels, seed, 0)
    turns = np.arange(len(labels)) - starts.repeat(counts)
    return np.sort(by_class[np.argsort(turns, kind="stable")[: max(most, len(counts))]])


def _shuffled_within_classes(labels: HostArray, seed: int, epoch: int) -> tuple[HostArray, HostArray, HostArray]:
    """The samples, and for each class that has any, where its own start and how many they are."""
    order, counts = _permutation(len(labels), seed, epoch, Purpose.SHUFFLE), np.unique(labels, return_counts=True)[1]
    return order[np.argsort(labels[order], kind="stable")], np.cumsum(counts) - counts, counts


def _permutation(length: int, seed: int, epoch: int, purpose: Purpose) -> HostArray:
    """Sorting hashes, unlike NumPy's shuffles, gives the same order in every NumPy release."""
    return np.argsort(sample_keys(seed, epoch, np.arange(length), purpose))


def sample_validation_batches(samples: int, batch: int, rank: int, size: int) -> Iterator[SampledBatch]:
    """Batches are cut by global index and then dealt, so every image counts once. The last may be short."""
    for start in range(rank * batch, samples, size * batch):
        indices = np.arange(start, min(start + batch, samples))
        no_keys = np.zeros(len(indices), np.uint64)
        yield SampledBatch(indices, no_keys, no_keys)
