"""Files and folders, alike on a disk and inside an archive, and the words in their names that mark a split."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet.images.decoding import IMAGE_SUFFIXES
from kilonet_workers.data.location import Location

Words = tuple[str, ...]

TRAIN = ("train", "training")
VALIDATION = ("val", "valid", "validation")
GZIP_SUFFIXES = (".tar.gz", ".tgz")
ARCHIVE_SUFFIXES = (".tar", ".zip", *GZIP_SUFFIXES)
LIST_SUFFIXES = (".txt", ".list", ".lst", ".csv", ".tsv")
PARQUET_SUFFIX = ".parquet"
# A link to a folder's own ancestor would go on for ever.
MAX_DEPTH = 16

_CLUTTER = ("__macosx", "__pycache__", "@eadir", "lost+found", "$recycle.bin", "#recycle", "system volume information")


class Entry(NamedTuple):
    name: str
    location: Location
    is_folder: bool = False
    members: "dict[str, Entry] | None" = None  # of a folder inside an archive

    def __str__(self) -> str:
        return str(self.location)

    def has_suffix(self, suffixes: str | tuple[str, ...]) -> bool:
        return not self.is_folder and self.name.lower().endswith(suffixes)

    @property
    def is_image(self) -> bool:
        return self.has_suffix(IMAGE_SUFFIXES)

    @property
    def stem(self) -> str:
        return self.name if self.is_folder else re.sub(r"(\.tar)?\.[^.]*$", "", self.name, flags=re.IGNORECASE)

    @property
    def split_word(self) -> str | None:
        """The last that the name holds, as the data set's own name comes first: train-stations-val-00.tar."""
        words = re.findall(r"[a-z]+", self.stem.lower())
        return next((word for word in reversed(words) if word in (*TRAIN, *VALIDATION)), None)

    def listing(self) -> list["Entry"]:
        """Sorted by name, without clutter."""
        if self.members is not None:
            return [self.members[name] for name in sorted(self.members)]
        try:
            with os.scandir(self.location.path) as found:
                items = sorted((item for item in found if not is_clutter(item.name)), key=lambda item: item.name)
                return [Entry(item.name, Location(item.path), item.is_dir()) for item in items]
        except OSError as error:
            raise InputError(f"{self}: {error.strerror}") from None

    def file_at(self, relative: str) -> Location | None:
        """On a disk, whether or not it is there."""
        if self.members is None:
            return Location(relative if relative.startswith("/") else f"{self.location.path}/{relative}")
        found: Entry | None = self
        for part in relative.split("/"):
            found = found.members.get(part) if found and found.members else None
        return found.location if found and not found.is_folder else None


def on_disk(path: Path) -> Entry:
    return Entry(path.name, Location(str(path)), path.is_dir())


def is_clutter(name: str) -> bool:
    """What operating systems and editors leave among the data."""
    return name.startswith(".") or name.lower() in _CLUTTER
