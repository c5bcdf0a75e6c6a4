"""Collects samples into a Split, and computes its sizes and digests."""

import hashlib
import os
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from kilonet.errors import InputError
from kilonet.graph.tensor import HostArray, ceil_div
from kilonet.host.progress import Advance
from kilonet.host.storage_faults import raise_if_transient
from kilonet.images.decoding import MAX_FILE_BYTES, BadImageError
from kilonet_workers.data.classes import Classes
from kilonet_workers.data.location import Location, file_size
from kilonet_workers.data.split import LOOSE, Archive, Samples, Split

# Checkpoints store the digests, so a change to what goes into them needs a new format version.
_SAMPLES_READ = 1024
_PIECES = 16  # one thread each, as a network file system has high latency but serves many reads at once
_NAMES_AT_ONCE = 4096


class SplitBuilder:
    """Accumulates samples in compact arrays. `advance` is told how many have been added, for a progress bar."""

    def __init__(self, advance: Advance = lambda _: None) -> None:
        self._advance = advance
        self._names = bytearray()
        self._name_ends, self._offsets = array("q"), array("q")
        self._sizes, self._archive_numbers, self.labels = array("i"), array("i"), array("i")
        self._archives: dict[str, tuple[int, Archive]] = {}
        self._folder = self._member_prefix = ""

    def __len__(self) -> int:
        return len(self.labels)

    def add(self, name: str, label: int, location: Location) -> None:
        """Adds a sample. A loose file's `name` is its absolute path, or relative to a folder that all share."""
        self._names += os.fsencode(name)
        self._name_ends.append(len(self._names))
        self.labels.append(label)
        self._offsets.append(location.offset)
        self._sizes.append(min(location.size, MAX_FILE_BYTES + 1))
        if not location.member:
            self._archive_numbers.append(LOOSE)
            self._folder = self._folder or location.path.removesuffix(name).rstrip("/")
        else:
            if location.path not in self._archives:
                archive = Archive(location.path, location.origin, location.is_zipped)
                self._archives[location.path] = len(self._archives), archive
                self._member_prefix = location.member.removesuffix(name) if location.member.endswith(name) else ""
            self._archive_numbers.append(self._archives[location.path][0])
        if len(self) % _NAMES_AT_ONCE == 0:
            self._advance(_NAMES_AT_ONCE)

    def finish(self, source: str, form: str, classes: Classes, labels: HostArray | None = None) -> Split:
        """Returns the split. `labels` replaces those that were added.

        Loose files have no sizes yet, and the split has no digests: `with_digests` fills those in.
        """
        if not len(self):
            raise InputError(f"{source}: has no images to read")
        in_archives = slice(None if self._archives else 0)
        samples = Samples(
            np.frombuffer(self._names, np.uint8),
            np.array(self._name_ends, np.min_scalar_type(len(self._names))),
            np.array(self.labels if labels is None else labels, np.int32),
            np.array(self._sizes, np.int32),
            np.array(self._archive_numbers[in_archives], np.min_scalar_type(-1 - len(self._archives))),
            np.array(self._offsets[in_archives], np.int64),
        )
        archives = tuple(archive for _, archive in self._archives.values())
        return Split(source, form, samples, classes, self._folder, self._member_prefix, archives)


def with_digests(split: Split) -> Split:
    """Fills in the missing sizes, and returns the split with its two digests.

    `names_digest` covers every name and label. `content_digest` covers every size, and the bytes of up to 1,024
    samples.
    """
    stride, sizes = ceil_div(len(split), _SAMPLES_READ), split.samples.sizes

    def digest_of(piece: int) -> bytes:
        digest = hashlib.sha256()
        for index in range(len(split) * piece // _PIECES, len(split) * (piece + 1) // _PIECES):
            if sizes[index] < 0:
                sizes[index] = size_of(split.location(index)) or 0
            digest.update(int(sizes[index]).to_bytes(8, "little"))
            if index % stride == 0:
                with suppress(BadImageError):  # the loader reports it
                    digest.update(split.location(index).read())
        return digest.digest()

    with ThreadPoolExecutor(_PIECES) as threads:
        content = hashlib.sha256(b"".join(threads.map(digest_of, range(_PIECES))))
    return replace(split, names_digest=names_digest(split.samples), content_digest=content.hexdigest()[:16])


def size_of(location: Location) -> int | None:
    """A file's size, capped just above the limit for an image, or None if there is no such file."""
    try:
        return location.size if location.member else min(file_size(os.stat(location.path)), MAX_FILE_BYTES + 1)  # noqa: PTH116
    except OSError as error:
        raise_if_transient(error)
        return None


def names_digest(samples: Samples) -> str:
    """A hash of the names, each padded with zeros to the longest, and then of the labels."""
    lengths, digest = np.diff(samples.name_ends.astype(np.int64), prepend=0), hashlib.sha256()
    columns = np.arange(lengths.max())
    for first, stop in pairwise([*range(0, len(lengths), _NAMES_AT_ONCE), len(lengths)]):
        padded = np.zeros((stop - first, len(columns)), np.uint8)
        start = samples.name_ends[first - 1] if first else 0
        padded[columns < lengths[first:stop, None]] = samples.names[start : samples.name_ends[stop - 1]]
        digest.update(padded.data)
    digest.update(samples.labels.data)
    if samples.labels.ndim == 2:
        digest.update(b"multi-label")
    return digest.hexdigest()[:16]
