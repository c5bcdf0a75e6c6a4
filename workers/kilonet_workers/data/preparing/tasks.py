"""The tasks that loader processes run for `data check` and `data pack`."""

import hashlib
import mmap
from collections.abc import Iterator
from typing import NamedTuple

from kilonet.graph.tensor import HostArray
from kilonet.images.decoding import BadImageError
from kilonet.images.files import Description, describe, shrink
from kilonet.images.preprocessing import Decoding
from kilonet_workers.data.loading.worker import Reads
from kilonet_workers.data.location import Location
from kilonet_workers.data.split import Split

DIGEST_BYTES = 16

_SAMPLES_PER_TASK = 16
_BYTES_PER_TASK = 16 << 20  # as `data pack` sends each image's bytes back over the socket


class CheckTask(NamedTuple):
    """Decodes images, to describe them and find the bad ones."""

    locations: list[Location]

    def perform(self, reads: Reads, memory: mmap.mmap) -> list[tuple[Description, bytes] | str]:
        """Returns for each image its description and a digest of its bytes, or else what is wrong with it."""
        found: list[tuple[Description, bytes] | str] = []
        for location, read in zip(self.locations, reads, strict=True):
            try:
                found.append((describe(read(), str(location)), hashlib.sha256(read()).digest()[:DIGEST_BYTES]))
            except BadImageError as error:
                found.append(str(error))
        return found


class PackTask(NamedTuple):
    """Reads images for a pack, and shrinks them if `shorter_side` is given."""

    locations: list[Location]
    shorter_side: int | None
    quality: int
    decoding: Decoding

    def perform(self, reads: Reads, memory: mmap.mmap) -> list[tuple[bytes, str | None]]:
        """Returns for each image the bytes to store, and what is wrong with it. A bad one is stored unchanged."""
        stored: list[tuple[bytes, str | None]] = []
        for location, read in zip(self.locations, reads, strict=True):
            encoded = b""
            try:
                encoded = read()
                if self.shorter_side:
                    encoded = shrink(encoded, str(location), self.shorter_side, self.quality, self.decoding)
                stored.append((encoded, None))
            except BadImageError as error:
                stored.append((encoded, str(error)))
        return stored


def in_chunks(split: Split, indices: HostArray) -> Iterator[list[Location]]:
    """Yields the samples' locations in chunks that are small enough for one task."""
    chunk: list[Location] = []
    for location in map(split.location, indices):
        chunk.append(location)
        if len(chunk) == _SAMPLES_PER_TASK or sum(added.size for added in chunk) >= _BYTES_PER_TASK:
            yield chunk
            chunk = []
    if chunk:
        yield chunk
