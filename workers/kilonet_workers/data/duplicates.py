"""Finds identical image files. To read little, it compares sizes first, then a piece of each, then whole files."""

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

MAX_LEAKED_SHARE = 0.1  # the share of the validation images that may also be in training

_SAMPLED = 256
# If a tenth are duplicates, the chance of finding this few or fewer among those sampled is under one in a million.
_FEW_DUPLICATES = 5
_PIECE_BYTES = 4096
_THREADS = 16


def duplicate_groups(split: Split) -> HostArray:
    """A group number for each sample, which it shares only with identical files."""
    groups, indices = np.arange(len(split)), np.flatnonzero(split.samples.sizes)
    keys = split.samples.sizes[indices]
    for read in (_piece, Location.read):
        _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
        indices = indices[counts[inverse] > 1]
        keys = _digests(split, indices, read)
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    groups[indices] = indices[firsts][inverse]
    return groups


def describe_leak(train: Split, validation: Split) -> str | None:
    """Describes the leak if more than a tenth of the validation images are also in training, or returns None."""

    def count() -> list[int]:
        everything = np.arange(len(validation))
        sampled = np.argsort(sample_keys(0, 0, everything, Purpose.SHUFFLE))[:_SAMPLED]
        shared = _duplicate_pairs(train, validation, sampled)
        if len(everything) > _SAMPLED and len(shared) > _FEW_DUPLICATES:
            shared = _duplicate_pairs(train, validation, everything)
        return [len(shared), *shared[:1].ravel().tolist()]

    shared, *pair = cached_value(("overlap", train.digests, validation.digests), lambda _: count())
    if shared <= MAX_LEAKED_SHARE * len(validation):
        return None
    return (
        f"{validation.source}: {shared:,} of its {len(validation):,} images are also in training, which would inflate "
        f"the score: {validation.location(pair[0])} is {train.location(pair[1])}"
    )


def _duplicate_pairs(train: Split, validation: Split, indices: HostArray) -> HostArray:
    """Rows of (validation index, training index), for those of `indices` that have a duplicate in training."""
    indices = np.sort(indices[validation.samples.sizes[indices] > 0])
    candidates = np.arange(len(train))
    keys, train_keys = validation.samples.sizes[indices], train.samples.sizes
    for read in (_piece, Location.read):
        indices, candidates = indices[np.isin(keys, train_keys)], candidates[np.isin(train_keys, keys)]
        keys, train_keys = _digests(validation, indices, read), _digests(train, candidates, read)
    common, _, in_candidates = np.intersect1d(keys, train_keys, return_indices=True)
    is_shared = np.isin(keys, common)
    duplicates = candidates[in_candidates[np.searchsorted(common, keys[is_shared])]]
    return np.column_stack([indices[is_shared], duplicates])


def _piece(location: Location) -> bytes:
    """A file's size and a piece from its middle, as headers are often alike."""
    return b"%d " % location.size + location.read_piece(location.size // 2, _PIECE_BYTES)


def _digests(split: Split, indices: HostArray, read: Callable[[Location], bytes]) -> HostArray:
    def digests(chunk: Sequence[int]) -> bytes:
        found = bytearray()
        for index in chunk:
            location = split.location(index)
            content = ascii(location).encode()  # so that an unreadable file matches no other
            with suppress(BadImageError):
                content = read(location)
            found += hashlib.sha256(content).digest()[:16]
        return bytes(found)

    with ThreadPoolExecutor(_THREADS) as threads:
        pieces = threads.map(digests, (piece.tolist() for piece in np.array_split(indices, _THREADS)))
        return np.frombuffer(b"".join(pieces), "S16")
