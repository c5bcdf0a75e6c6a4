"""Reads and crops samples. Loader processes import little beyond this module."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet.graph.tensor import HostArray
from kilonet.images.decoding import decode
from kilonet.images.transforms import Crop


class Location(NamedTuple):
    """A whole file, or a member of a shard."""

    path: str
    offset: int = 0
    size: int = -1
    member: str = ""

    def __str__(self) -> str:
        return f"{self.path}: {self.member}" if self.member else self.path

    def read(self) -> bytes:
        try:
            with Path(self.path).open("rb") as file:
                file.seek(self.offset)
                return file.read(self.size)
        except OSError as error:
            raise InputError(f"{self}: {error.strerror}") from None


def load_samples(locations: Sequence[Location], keys: Sequence[int], crop: Crop, images: HostArray) -> None:
    """Fills the first rows of `images`."""
    for row, (location, key) in enumerate(zip(locations, keys, strict=True)):
        images[row] = crop(decode(location.read(), str(location)), key)
