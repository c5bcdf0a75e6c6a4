"""Sets a share of each class's training images aside for validation."""

import hashlib
from dataclasses import replace

import numpy as np

from kilonet.draws import Purpose, sample_keys
from kilonet.errors import InputError
from kilonet.graph.tensor import HostArray
from kilonet_workers.data.split import Samples, Split


def hold_out(split: Split, share: float) -> tuple[Split, Split]:
    """What is left, and what is held out. The run's seed plays no part, so that runs compare on the same images."""
    order = np.lexsort((sample_keys(0, 0, np.arange(len(split)), Purpose.HOLDOUT), split.labels))
    counts = np.bincount(split.labels)
    taken = np.minimum(np.maximum(np.rint(share * counts), 1), counts - 1)
    is_held = np.empty(len(split), bool)
    is_held[order] = np.arange(len(split)) < (np.cumsum(counts) - counts + taken).repeat(counts)
    if not is_held.any():
        raise InputError(f"holdout: {split.source} has no class with an image to spare")
    held = _part(split, is_held)
    return _part(split, ~is_held), replace(held, form=f"{split.form}, of which {100 * share:g}% is held out")


def _part(split: Split, is_in: HostArray) -> Split:
    names, name_ends, *columns = split.samples
    lengths: HostArray = np.diff(name_ends.astype(np.int64), prepend=0)
    samples = Samples(
        names[is_in.repeat(lengths)], np.cumsum(lengths[is_in]), *(own[is_in] if len(own) else own for own in columns)
    )
    digest = hashlib.sha256(split.names_digest.encode() + np.packbits(is_in).tobytes()).hexdigest()[:16]
    return replace(split, samples=samples, names_digest=digest)
