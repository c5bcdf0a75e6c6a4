"""One interface to files and folders, whether they are on disk or inside an archive."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet.formats.runs import marker_path
from kilonet.host.storage_faults import raise_if_transient
from kilonet_workers.data.forms.names import READ_SUFFIXES, TABLE_SUFFIXES, TRAIN, VALIDATION
from kilonet_workers.data.location import Location

# A link to a folder's own ancestor would otherwise be followed for ever.
MAX_DEPTH = 16

_CLUTTER = ("__macosx", "__pycache__", "@eadir", "lost+found", "$recycle.bin", "#recycle", "system volume information")


class Entry(NamedTuple):
    """A file or folder, on disk or inside an archive, like os.DirEntry."""

    name: str
    location: Location
    is_folder: bool = False
    members: "dict[str, Entry] | None" = None  # of a folder inside an archive
    is_broken: bool = False  # a symbolic link whose target is missing

    def __str__(self) -> str:
        return str(self.location)

    def has_suffix(self, suffixes: str | tuple[str, ...]) -> bool:
        return not self.is_folder and self.name.lower().endswith(suffixes)

    @property
    def is_image(self) -> bool:
        return not self.is_folder and self.name.lower().endswith(READ_SUFFIXES)

    @property
    def may_hold_labels(self) -> bool:
        """Whether it may be a table of labels. A competition's sample submission looks like one, but is not."""
        if not self.has_suffix(TABLE_SUFFIXES):
            return False
        return not re.search("submission|predict|readme|licen[sc]e", self.name.lower())

    @property
    def path(self) -> str:
        """The path as a user would give it, which may lead into an archive: /data/set.zip/train/cat."""
        where = self.location
        return f"{where.origin}/{where.member}" if where.member else where.path

    @property
    def links_to_ancestor(self) -> bool:
        """Whether it is a symbolic link to one of its own ancestors."""
        path = Path(self.location.path)
        return self.members is None and path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())

    @property
    def holds_runs(self) -> bool:
        """Whether it is a run directory, or a folder that holds only run directories."""
        if self.members is not None or not self.is_folder:
            return False
        folder = Path(self.location.path)
        with suppress(OSError), os.scandir(folder) as found:
            inner = (
                marker_path(Path(item.path)).exists()
                for item in found
                if item.is_dir() or item.name.lower().endswith(READ_SUFFIXES)
            )
            return marker_path(folder).exists() or (next(inner, False) and all(inner))
        return False

    def child(self, relative: str) -> "Entry":
        """The entry at a relative path, which need not exist."""
        return Entry(relative.rpartition("/")[2], Location(f"{self.path}/{relative}"))

    @property
    def stem(self) -> str:
        return self.name if self.is_folder else re.sub(r"(\.tar)?\.[^.]*$", "", self.name, flags=re.IGNORECASE)

    @property
    def split_alias(self) -> str | None:
        """The last word in the name that names a split, or None.

        It is the last because the data set's own name comes first: train-stations-val-00.tar gives "val".
        """
        words = re.findall(r"[a-z]+", self.stem.lower())
        return next((word for word in reversed(words) if word in (*TRAIN, *VALIDATION)), None)

    def listing(self) -> list["Entry"]:
        """A folder's entries, sorted by name, without hidden files and other clutter."""
        if self.members is not None:
            return [self.members[name] for name in sorted(self.members)]
        try:
            with os.scandir(self.location.path) as found:
                items = sorted((item for item in found if not is_clutter(item.name)), key=lambda item: item.name)
                return [
                    _linked(item) if item.is_symlink() else Entry(item.name, Location(item.path), item.is_dir())
                    for item in items
                ]
        except OSError as error:
            raise InputError(f"{self}: {error.strerror}") from None

    def file_at(self, relative: str) -> Location | None:
        """The location of a file below this folder, or None if an archive lacks it. On disk it may not exist."""
        if self.members is None:
            return Location(relative if relative.startswith("/") else f"{self.location.path}/{relative}")
        found: Entry | None = self
        for part in relative.split("/"):
            found = found.members.get(part) if found and found.members else None
        return found.location if found and not found.is_folder else None


def on_disk(path: Path) -> Entry:
    """The entry for a path on disk, which need not exist."""
    is_folder = False
    try:
        is_folder = stat.S_ISDIR(path.stat().st_mode)
    except OSError as error:
        raise_if_transient(error)
    except ValueError:  # a NUL in the name
        pass
    return Entry(path.name, Location(str(path)), is_folder)


def _linked(item: os.DirEntry[str]) -> Entry:
    try:
        return Entry(item.name, Location(item.path), stat.S_ISDIR(item.stat().st_mode))
    except OSError as error:
        raise_if_transient(error)
        return Entry(item.name, Location(item.path), is_broken=True)


def is_clutter(name: str) -> bool:
    """Whether it is a hidden file, or something else that operating systems and editors leave among data."""
    return name.startswith(".") or name.lower() in _CLUTTER
