"""The file tree under a data set's root, including the contents of archives, without what the user has ignored."""

import copy
import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kilonet.errors import InputError
from kilonet_workers.data.forms.archives import Members, as_folder, members_of
from kilonet_workers.data.forms.entries import MAX_DEPTH, Entry, on_disk
from kilonet_workers.data.forms.names import ARCHIVE_SUFFIXES, as_file_name


class Tree:
    """Lists the files under `root`. `ignore` holds the glob patterns of the dataset.yaml key of that name."""

    def __init__(self, root: Path, ignore: Sequence[str] = ()) -> None:
        self.root, self.ignores = root, bool(ignore)
        is_folder = os.path.isdir(root) or root.name.lower().endswith(ARCHIVE_SUFFIXES)  # noqa: PTH112
        self.base = root if is_folder else root.parent  # what a dataset.yaml's paths are relative to
        patterns = "|".join(fnmatch.translate(as_file_name(pattern).strip("/")) for pattern in ignore)
        self._ignored = re.compile(patterns, re.IGNORECASE).match if ignore else None
        self._patterns, self._hidden = tuple(ignore), ""
        self._archives: dict[str, tuple[Members, Entry]] = {}

    @property
    def identity(self) -> object:
        """Everything that decides which entries the tree shows and their relative paths, for use in a cache key."""
        return str(self.base), self._patterns, self._hidden

    def without(self, folder: Path) -> "Tree":
        """A copy of the tree in which `folder` looks empty."""
        other = copy.copy(self)
        other._hidden = str(folder)
        return other

    def top(self) -> Entry:
        """The root as a folder. If all that it holds is one archive, that archive as a folder."""
        root = on_disk(self.base)
        first, *others = (self.listing(root) if root.is_folder else ()) or [root]
        return self.opened(first)[1] if not others and first.has_suffix(ARCHIVE_SUFFIXES) else root

    def is_ignored(self, entry: Entry, *, with_folders: bool = False) -> bool:
        """Whether a pattern matches the entry's name or relative path, or with `with_folders` those of an ancestor."""
        if not self._ignored:
            return False
        parts = self.relative(entry).split("/")
        ends = range(1 if with_folders else len(parts), len(parts) + 1)
        return any(self._ignored(parts[end - 1]) or self._ignored("/".join(parts[:end])) for end in ends)

    def pattern_for(self, entry: Entry) -> str:
        """An `ignore` pattern that matches this entry."""
        return glob.escape(self.relative(entry))

    def relative(self, entry: Entry) -> str:
        return "." if entry.path == str(self.base) else entry.path.removeprefix(f"{self.base}/")

    def listing(self, folder: Entry) -> list[Entry]:
        if folder.path == self._hidden:
            return []
        entries = folder.listing()
        return [entry for entry in entries if not self.is_ignored(entry)] if self._ignored else entries

    def opened(self, archive: Entry) -> tuple[Members, Entry]:
        """An archive's members, and the archive as a folder. Each is read once, however often it is asked for."""
        if archive.path not in self._archives:
            members = members_of(archive)
            self._archives[archive.path] = members, as_folder(archive, members)
        return self._archives[archive.path]

    def entries_along(self, path: Path) -> list[Entry]:
        """The entry at a path that may lead into an archive, followed by its ancestors up to that archive."""
        entries = [on_disk(outer := part_on_disk(path))]
        for part in path.relative_to(outer).parts:
            entries[0] = self.opened(entries[0])[1] if entries[0].has_suffix(ARCHIVE_SUFFIXES) else entries[0]
            if not (inner := (entries[0].members or {}).get(part)):
                raise InputError(f"{path}: No such file or directory")
            entries.insert(0, inner)
        return entries

    def at(self, relative: str) -> Entry:
        """The entry at a path from a dataset.yaml."""
        return self.entries_along(self.resolve(relative))[0]

    def resolve(self, relative: str) -> Path:
        """Makes a path from a dataset.yaml absolute."""
        return absolute(self.base / os.path.expanduser(as_file_name(relative)))  # noqa: PTH111

    def files_below(self, folder: Entry, depth: int = MAX_DEPTH) -> Iterator[Entry]:
        for entry in self.listing(folder):
            if not entry.is_folder:
                yield entry
            elif depth > 1 and not entry.links_to_ancestor:
                yield from self.files_below(entry, depth - 1)


def part_on_disk(path: Path) -> Path:
    """The longest start of a path that exists on disk: for set.zip/train, that is set.zip."""
    return next(part for part in (path, *path.parents) if os.path.lexists(part))


def absolute(path: Path) -> Path:
    """Makes a path absolute. Links are resolved only if it has "..", so that messages use the user's own names."""
    return path.resolve() if ".." in path.parts else path.absolute()
