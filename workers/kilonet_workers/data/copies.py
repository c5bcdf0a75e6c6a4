"""Finds images with the same bytes, reading as little as it can: sizes first, then a piece, then the whole."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from kilonet.graph.rng import Purpose, sample_keys
from kilonet.graph.tensor import HostArray
from kilonet.images.decoding import BadImageError
from kilonet_workers.data.cache import cached_value
from kilonet_workers.data.location import Location
from kilonet_workers.data.split import Split

MOST_SHARED = 0.1

_SAMPLED = 256
# With a tenth shared, so few are found in fewer than one sample in a million.
_FEW = 5
_PIECE_BYTES = 4096
_THREADS = 16


def copy_groups(split: Split) -> HostArray:
    """For each sample, a number that it shares with its copies alone."""
    groups, indices, keys = np.arange(len(split)), np.flatnonzero(split.samples.sizes), split.samples.sizes
    keys = keys[indices]
    for read in (_piece, Location.read):
        _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
        keys = _digests(split, indices := indices[counts[inverse] > 1], read)
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    groups[indices] = indices[firsts][inverse]
    return groups


def overlap(train: Split, validation: Split) -> str | None:
    """Says so, if more than a tenth of the validation images are also in training."""

    def count() -> list[int]:
        everything = np.arange(len(validation))
        sampled = np.argsort(sample_keys(0, 0, everything, Purpose.SHUFFLE))[:_SAMPLED]
        shared = _shared(train, validation, sampled)
        shared = _shared(train, validation, everything) if len(everything) > _SAMPLED and len(shared) > _FEW else shared
        return [len(shared), *shared[:1].ravel().tolist()]

    shared, *pair = cached_value(("overlap", train.digests, validation.digests), lambda _: count())
    if shared <= MOST_SHARED * len(validation):
        return None
    return (
        f"{validation.source}: {shared:,} of its {len(validation):,} images are also in training, which would falsify "
        f"the score: {validation.location(pair[0])} is {train.location(pair[1])}"
    )


def _shared(train: Split, validation: Split, indices: HostArray) -> HostArray:
    """Of those validation samples, each that has a copy in training, with that copy."""
    indices = np.sort(indices[validation.samples.sizes[indices] > 0])
    candidates, keys, their_keys = np.arange(len(train)), validation.samples.sizes[indices], train.samples.sizes
    for read in (_piece, Location.read):
        indices, candidates = indices[np.isin(keys, their_keys)], candidates[np.isin(their_keys, keys)]
        keys, their_keys = _digests(validation, indices, read), _digests(train, candidates, read)
    _, _, theirs = known = np.intersect1d(keys, their_keys, return_indices=True)
    is_shared = np.isin(keys, known[0])
    return np.column_stack([indices[is_shared], candidates[theirs[np.searchsorted(known[0], keys[is_shared])]]])


def _piece(location: Location) -> bytes:
    """From the middle, as headers are often alike."""
    return b"%d " % location.size + location.read_piece(location.size // 2, _PIECE_BYTES)


def _digests(split: Split, indices: HostArray, read: Callable[[Location], bytes]) -> HostArray:
    def digests(own: Sequence[int]) -> bytes:
        found = bytearray()
        for index in own:
            location = split.location(index)
            content = ascii(location).encode()  # a file that cannot be read is like no other
            with suppress(BadImageError):
                content = read(location)
            found += hashlib.sha256(content).digest()[:16]
        return bytes(found)

    with ThreadPoolExecutor(_THREADS) as threads:
        pieces = threads.map(digests, (piece.tolist() for piece in np.array_split(indices, _THREADS)))
        return np.frombuffer(b"".join(pieces), "S16")
