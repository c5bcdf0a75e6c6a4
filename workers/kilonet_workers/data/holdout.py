"""Sets a share of each class's training images aside for validation, and knows them again later."""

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
from kilonet_workers.data.copies import copy_groups
from kilonet_workers.data.split import Samples, Split

# Checkpoints store one for each held-out image, in a header that safetensors limits to 100 MB.
_RECORD = np.dtype([("name", "<u8"), ("size", "<u4")])
_MOST_HELD = 4_000_000
# Runs with checkpoints before version 5 passed these over.
_LATER_SUFFIXES = (".avif", *HEIC_SUFFIXES)


class Trained(NamedTuple):
    """What a model's run says of its data."""

    holdout: float
    data: DataFingerprint

    @staticmethod
    def of(snapshot: Snapshot) -> "Trained | None":
        return Trained(snapshot.recipe.holdout, snapshot.data) if snapshot.data.names_digest else None


class Parts(NamedTuple):
    train: Split
    held: Split
    record: str  # for the checkpoint


def hold_out(split: Split, share: float, earlier: Trained | None = None, *, is_same_run: bool = False) -> Parts:
    """The seed plays no part, so that runs compare on the same images. After an `earlier` run, only its own are."""

    def choose() -> list[str]:
        names = _name_hashes(split)
        before = _held_before(split, names, earlier) if earlier else np.ones(len(split), bool)
        if is_same_run and earlier:
            # If those are gone the data has changed, and comparing it with the run's will say how.
            is_held = before if before is not None and before.any() else _drawn_by_place(split.labels, share)
        elif before is None or not before.any():
            raise InputError(
                f"holdout: there is no telling which images of {split.source} the run did not train on, as they have "
                "changed. Validate on others with --val PATH, or start a new run from its weights with --init"
            )
        else:
            is_held = _drawn_by_name(split, names, share, before)
        if not 0 < is_held.sum() <= _MOST_HELD:
            problem = f"more than {_MOST_HELD:,} images, which is the limit" if is_held.any() else "no image"
            raise InputError(f"holdout: {split.source} would spare {problem}")
        record = np.empty(is_held.sum(), _RECORD)
        record["name"], record["size"] = names[is_held], split.samples.sizes[is_held]
        return [base64.b64encode(own.tobytes()).decode() for own in (np.packbits(is_held), record)]

    bits, record = cached_value(("holdout", split.digests, share, earlier, is_same_run), lambda _: choose())
    is_held = np.unpackbits(np.frombuffer(base64.b64decode(bits), np.uint8), count=len(split)).astype(bool)
    return Parts(_part(split, ~is_held), _held_part(split, is_held, share), record)


def held_out_by(split: Split, run: Trained) -> Split | None:
    """The images of this split that the run held out. None if it is not the run's, as a test set with like names."""
    names = _name_hashes(split)
    is_held = _held_before(split, names, run)
    if is_held is None or not is_held.any():
        return None
    # A pack keeps every name and label, whatever it makes of the images.
    is_same = split.is_packed and _part(split, ~is_held).names_digest == run.data.names_digest
    if run.data.held_out:
        record = _record_of(run)
        known = set(zip(record["name"].tolist(), record["size"].tolist(), strict=True))
        found = zip(names[is_held].tolist(), split.samples.sizes[is_held].tolist(), strict=True)
        is_same |= 2 * sum(image in known for image in found) > is_held.sum()
    else:
        is_same |= split.content_digest == run.data.content_digest or len(split) > is_held.sum() + sum(
            run.data.class_counts
        )
    return _held_part(split, is_held, run.holdout) if is_same else None


def _name_hashes(split: Split) -> HostArray:
    """Shards may repeat one another's names, so a repeat is told apart by its count."""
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


def _drawn_by_name(split: Split, names: HostArray, share: float, is_allowed: HostArray) -> HostArray:
    """Each class gives its images of lowest hash. Copies count as one, under the shortest of their names."""
    groups, labels = copy_groups(split), split.labels
    order = np.lexsort((names, np.diff(split.samples.name_ends.astype(np.int64), prepend=0), groups))
    _, starts, places = np.unique(groups[order], return_index=True, return_inverse=True)
    leaders, unit_of = order[starts], np.empty(len(split), np.intp)
    unit_of[order] = places
    # Copies with different labels could not all be scored rightly, so they stay in training.
    is_barred = np.bincount(unit_of, ~is_allowed | (labels != labels[leaders][unit_of])) > 0
    return np.asarray((_lowest((names[leaders], is_barred), labels[leaders], share) & ~is_barred)[unit_of])


def _drawn_by_place(labels: HostArray, share: float) -> HostArray:
    """As runs with checkpoints before version 5 drew theirs."""
    return _lowest((sample_keys(0, 0, np.arange(len(labels)), Purpose.HOLDOUT),), labels, share)


def _lowest(keys: tuple[HostArray, ...], labels: HostArray, share: float) -> HostArray:
    """That share of each class, and at least one, but never its last."""
    counts, is_taken = np.bincount(labels), np.empty(len(labels), bool)
    taken = np.minimum(np.maximum(np.rint(share * counts), 1), counts - 1)
    is_taken[np.lexsort((*keys, labels))] = np.arange(len(labels)) < (np.cumsum(counts) - counts + taken).repeat(counts)
    return is_taken


def _held_before(split: Split, names: HostArray, run: Trained) -> HostArray | None:
    """None if there is no telling."""
    if run.data.held_out:
        return np.isin(names, _record_of(run)["name"])
    was_read = np.array([not split.name(index).lower().endswith(_LATER_SUFFIXES) for index in range(len(split))])
    if not was_read.any():
        return None
    then = split if was_read.all() else _part(split, was_read)
    then = then if then is split else replace(then, names_digest=names_digest(then.samples))
    drawn, is_held = _drawn_by_place(then.labels, run.holdout), np.zeros(len(split), bool)
    is_held[was_read] = drawn
    return is_held if _part(then, ~drawn).names_digest == run.data.names_digest else None


def _record_of(run: Trained) -> HostArray:
    try:
        return np.frombuffer(base64.b64decode(run.data.held_out), _RECORD)
    except ValueError:
        raise InputError("the model's record of its held-out images is damaged; give holdout=0") from None


def _held_part(split: Split, is_held: HostArray, share: float) -> Split:
    return replace(_part(split, is_held), form=f"{split.form}, of which {100 * share:g}% is held out", is_held_out=True)


def _part(split: Split, is_in: HostArray) -> Split:
    names, name_ends, *columns = split.samples
    lengths: HostArray = np.diff(name_ends.astype(np.int64), prepend=0)
    samples = Samples(
        names[is_in.repeat(lengths)], np.cumsum(lengths[is_in]), *(own[is_in] if len(own) else own for own in columns)
    )
    digest = hashlib.sha256(split.names_digest.encode() + np.packbits(is_in).tobytes()).hexdigest()[:16]
    return replace(split, samples=samples, names_digest=digest)
