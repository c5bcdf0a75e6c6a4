"""Holds out a share of each class's training images for validation, and recognises those images later."""

import base64
import hashlib
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.snapshot import DataFingerprint, Snapshot
from kilonet.graph.rng import Purpose, sample_keys
from kilonet.graph.tensor import HostArray
from kilonet.images.decoding import HEIC_SUFFIXES
from kilonet_workers.data.builder import names_digest
from kilonet_workers.data.cache import cached_value
from kilonet_workers.data.duplicates import duplicate_groups
from kilonet_workers.data.label_sets import strata
from kilonet_workers.data.split import Split

# Checkpoints store one for each held-out image, in a header that safetensors limits to 100 MB.
_RECORD = np.dtype([("name", "<u8"), ("size", "<u4")])
_MAX_HELD_OUT = 4_000_000
# Runs whose checkpoints are older than version 5 skipped images with these suffixes.
_LATER_SUFFIXES = (".avif", *HEIC_SUFFIXES)


class PriorRun(NamedTuple):
    """What a checkpoint records about its run's data: the share that was held out, and the data's fingerprint."""

    holdout: float
    data: DataFingerprint

    @staticmethod
    def of(snapshot: Snapshot) -> "PriorRun | None":
        """Returns None for weights that kilonet did not train, which have no such record."""
        return PriorRun(snapshot.recipe.holdout, snapshot.data) if snapshot.data.names_digest else None


class HoldoutSplits(NamedTuple):
    """A split divided by `hold_out`."""

    train: Split
    held: Split
    record: str  # the held-out images' name hashes and sizes in base64, which checkpoints store


def hold_out(
    split: Split, share: float, earlier: PriorRun | None = None, *, is_same_run: bool = False
) -> HoldoutSplits:
    """Divides a split into training and held-out images.

    The choice depends on the images' names and not on the seed, so that all runs validate on the same images. After an
    `earlier` run, only images that it held out can be chosen, and with `is_same_run` all of them are.
    """

    def choose() -> list[str]:
        names = _name_hashes(split)
        held_earlier = _held_before(split, names, earlier) if earlier else np.ones(len(split), bool)
        if is_same_run and earlier:
            # If the run's images are gone, the data has changed. A later check of the fingerprint says how.
            is_held = (
                held_earlier
                if held_earlier is not None and held_earlier.any()
                else _choose_by_index(split.labels, share)
            )
        elif held_earlier is None or not held_earlier.any():
            raise InputError(
                f"holdout: cannot tell which images of {split.source} the run held out, as they have changed. "
                "Validate on others with --val PATH, or start a new run from its weights with --init"
            )
        else:
            is_held = _choose_by_name(split, names, share, held_earlier)
        if not 0 < is_held.sum() <= _MAX_HELD_OUT:
            problem = f"more than {_MAX_HELD_OUT:,} images, which is the limit" if is_held.any() else "no image"
            raise InputError(f"holdout: {split.source} would hold out {problem}")
        record = np.empty(is_held.sum(), _RECORD)
        record["name"], record["size"] = names[is_held], split.samples.sizes[is_held]
        return [base64.b64encode(array.tobytes()).decode() for array in (np.packbits(is_held), record)]

    bits, record = cached_value(("holdout", split.digests, share, earlier, is_same_run), lambda _: choose())
    is_held = np.unpackbits(np.frombuffer(base64.b64decode(bits), np.uint8), count=len(split)).astype(bool)
    return HoldoutSplits(_subset(split, ~is_held), _held_subset(split, is_held, share), record)


def held_out_by(split: Split, run: PriorRun) -> Split | None:
    """The images of this split that the run held out.

    Returns None if the split is not the run's data, as with a test set whose files happen to have the same names.
    """
    names = _name_hashes(split)
    is_held = _held_before(split, names, run)
    if is_held is None or not is_held.any():
        return None
    # A pack keeps every name and label, even if it shrinks the images.
    is_same = split.is_packed and _subset(split, ~is_held).names_digest == run.data.names_digest
    if run.data.held_out:
        record = _record_of(run)
        known = set(zip(record["name"].tolist(), record["size"].tolist(), strict=True))
        found = zip(names[is_held].tolist(), split.samples.sizes[is_held].tolist(), strict=True)
        is_same |= 2 * sum(image in known for image in found) > is_held.sum()
    else:
        has_more_images = len(split) > is_held.sum() + sum(run.data.class_counts)
        is_same |= split.content_digest == run.data.content_digest or has_more_images
    return _held_subset(split, is_held, run.holdout) if is_same else None


def _name_hashes(split: Split) -> HostArray:
    """A uint64 hash of each sample's name. Names may repeat across shards, so a repeat also hashes its count."""
    content, ends = split.samples.names.tobytes(), split.samples.name_ends.tolist()
    names = (content[start:end] for start, end in zip([0, *ends], ends, strict=False))
    hashes = np.frombuffer(b"".join(hashlib.sha256(name).digest()[:8] for name in names), "<u8").copy()
    _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    seen: Counter[int] = Counter()
    for index in np.flatnonzero(counts[inverse] > 1).tolist():
        if repeat := seen[inverse[index]]:
            hashes[index] = np.frombuffer(hashlib.sha256(b"%d %d" % (hashes[index], repeat)).digest(), "<u8")[0]
        seen[inverse[index]] += 1
    return hashes


def _choose_by_name(split: Split, names: HostArray, share: float, is_allowed: HostArray) -> HostArray:
    """A mask of each class's images with the lowest name hashes, among those that `is_allowed`.

    Identical files are chosen as one group, by the shortest of their names. An image with several labels counts for the
    rarest of them.
    """
    groups, labels = duplicate_groups(split), split.labels.reshape(len(split), -1)
    order = np.lexsort((names, np.diff(split.samples.name_ends.astype(np.int64), prepend=0), groups))
    _, starts, sorted_groups = np.unique(groups[order], return_index=True, return_inverse=True)
    representatives, group_of = order[starts], np.empty(len(split), np.intp)
    group_of[order] = sorted_groups
    # Duplicates with different labels could not all be predicted correctly, so they stay in training.
    is_excluded = np.bincount(group_of, ~is_allowed | (labels != labels[representatives][group_of]).any(axis=1)) > 0
    classes = strata(split.labels)[representatives]
    is_chosen = _lowest_of_each_class((names[representatives], is_excluded), classes, share) & ~is_excluded
    return np.asarray(is_chosen[group_of])


def _choose_by_index(labels: HostArray, share: float) -> HostArray:
    """A mask of the images that a run held out before checkpoint version 5, when they were chosen by index."""
    return _lowest_of_each_class((sample_keys(0, 0, np.arange(len(labels)), Purpose.HOLDOUT),), strata(labels), share)


def _lowest_of_each_class(keys: tuple[HostArray, ...], labels: HostArray, share: float) -> HostArray:
    """A mask of the `share` of each class that sorts first by `keys`, which are as for np.lexsort.

    Each class gives at least one sample, but never its last.
    """
    counts, is_taken = np.bincount(labels), np.empty(len(labels), bool)
    taken = np.minimum(np.maximum(np.rint(share * counts), 1), counts - 1)
    is_taken[np.lexsort((*keys, labels))] = np.arange(len(labels)) < (np.cumsum(counts) - counts + taken).repeat(counts)
    return is_taken


def _held_before(split: Split, names: HostArray, run: PriorRun) -> HostArray | None:
    """A mask of the images that the run held out, or None if that cannot be worked out."""
    if run.data.held_out:
        return np.isin(names, _record_of(run)["name"])
    was_read = np.array([not split.name(index).lower().endswith(_LATER_SUFFIXES) for index in range(len(split))])
    if not was_read.any():
        return None
    old_split = split  # as that run saw it
    if not was_read.all():
        old_split = _subset(split, was_read)
        old_split = replace(old_split, names_digest=names_digest(old_split.samples))
    chosen, is_held = _choose_by_index(old_split.labels, run.holdout), np.zeros(len(split), bool)
    is_held[was_read] = chosen
    return is_held if _subset(old_split, ~chosen).names_digest == run.data.names_digest else None


def _record_of(run: PriorRun) -> HostArray:
    try:
        return np.frombuffer(base64.b64decode(run.data.held_out), _RECORD)
    except ValueError:
        raise InputError("the model's record of its held-out images is damaged; give holdout=0") from None


def _held_subset(split: Split, is_held: HostArray, share: float) -> Split:
    return replace(
        _subset(split, is_held), form=f"{split.form}, of which {100 * share:g}% is held out", is_held_out=True
    )


def _subset(split: Split, is_in: HostArray) -> Split:
    """The samples that the mask `is_in` selects, with a names digest that identifies the selection."""
    digest = hashlib.sha256(split.names_digest.encode() + np.packbits(is_in).tobytes()).hexdigest()[:16]
    return replace(split, samples=split.samples.selected(is_in), names_digest=digest)
