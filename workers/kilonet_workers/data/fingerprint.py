"""Tells one data set from another without reading all of it."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.snapshot import DataFingerprint
from kilonet_workers.data.discovery import DataSet
from kilonet_workers.data.split import Split

# Checkpoints store these digests, so a change to what goes into them needs a new format version.
_SAMPLES_READ = 1024
_PIECES = 16  # a thread each, because a network file system answers slowly but to many at once


def fingerprint(data: DataSet) -> DataFingerprint:
    counts = np.bincount(data.train.labels, minlength=len(data.class_names)).tolist()
    validation = hashlib.sha256((data.validation.digest() + _content_digest(data.validation)).encode())
    return DataFingerprint(data.train.digest(), _content_digest(data.train), tuple(counts), validation.hexdigest()[:16])


def _content_digest(split: Split) -> str:
    """Of every sample's size, and of the bytes of samples spread evenly through the split."""
    stride = -(-len(split) // _SAMPLES_READ)

    def digest_of(piece: int) -> bytes:
        digest = hashlib.sha256()
        for index in range(len(split) * piece // _PIECES, len(split) * (piece + 1) // _PIECES):
            location = split.location(index)
            with suppress(OSError, InputError):  # the loader reports a file that cannot be read
                size = location.size if location.member else Path(location.path).stat().st_size
                digest.update(size.to_bytes(8, "little"))
                if size and index % stride == 0:
                    digest.update(location.read())
        return digest.digest()

    with ThreadPoolExecutor(_PIECES) as threads:
        return hashlib.sha256(b"".join(threads.map(digest_of, range(_PIECES)))).hexdigest()[:16]
