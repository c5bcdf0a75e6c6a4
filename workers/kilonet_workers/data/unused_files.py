"""Counts the files under a data set's root that no split uses, and checks them for labels that were missed."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from kilonet.errors import InputError
from kilonet.host.formatting import counted
from kilonet_workers.data.ambiguity import Ambiguity, first_few
from kilonet_workers.data.cache import WatchedFiles, cached_value
from kilonet_workers.data.cross_check import cross_check_table
from kilonet_workers.data.dataset_yaml import FILE_NAME
from kilonet_workers.data.forms.entries import MAX_DEPTH, Entry, on_disk
from kilonet_workers.data.forms.names import kind_of, split_role
from kilonet_workers.data.forms.scan import broken_link
from kilonet_workers.data.forms.tree import Tree
from kilonet_workers.data.split import Split

_MAX_TABLES = 64
_MAX_EXAMPLES = 3
_MAX_KINDS = 8
_SHEET_OF_LABELS = re.compile(r".*(label|annot|truth).*\.(xlsx?|ods)", re.IGNORECASE)


class UnusedFiles(NamedTuple):
    """The files that no split uses. As a string: "2 images (test/), 1 .md file (README.md)"."""

    counts: dict[str, int]  # by kind, such as "image" or ".xml file"
    examples: dict[str, list[str]]  # a few paths of each kind
    ambiguities: list[Ambiguity]

    def __str__(self) -> str:
        phrases = []
        for kind, count in sorted(self.counts.items(), key=lambda item: ("image" not in item[0], -item[1])):
            examples = self.examples[kind]
            if len(examples) > _MAX_EXAMPLES:
                examples = [*examples[:_MAX_EXAMPLES], "..."]
            plural = "run directories" if kind == "run directory" else None
            phrases.append(f"{counted(count, kind, plural)} ({', '.join(examples)})")
        return first_few(phrases, _MAX_KINDS) or "nothing"


def find_unused_files(
    tree: Tree, splits: Mapping[str, Split], key: object, *, rebuild: bool = False, skips_training: bool = False
) -> UnusedFiles:
    """Walks the tree for files that none of `splits` uses. The result is cached.

    `key` is whatever else decides which files count. Evaluation sets `skips_training`, as that split may be large.
    """
    provenances = [(split_name, split.source, split.digests, split.provenance) for split_name, split in splits.items()]
    counts, examples, ambiguities = cached_value(
        ("unused files", str(tree.root), key, provenances, skips_training),
        lambda watch: _Walker(tree, splits, watch, skips_training).run(),
        rebuild=rebuild,
    )
    return UnusedFiles(counts, examples, [Ambiguity(*ambiguity) for ambiguity in ambiguities])


class _Walker:
    """One walk over the tree, which does not enter the folders that a split has read in full."""

    def __init__(self, tree: Tree, splits: Mapping[str, Split], watch: WatchedFiles, skips_training: bool) -> None:
        self._tree, self._splits, self._watch, self._skips_training = tree, splits, watch, skips_training
        provenances = [split.provenance for split in splits.values()]
        self._read_in_full = {path for provenance in provenances for path in (*provenance.folders, *provenance.files)}
        self._archives = {path for provenance in provenances for path in provenance.archives}
        # Everything that a split has used, and the folders above it.
        self._used_paths = {*self._read_in_full, *self._archives, *(provenance.top for provenance in provenances)}
        self._used_paths |= {path[:end] for path in self._used_paths for end in range(len(path)) if path[end] == "/"}
        # Hashes, as a list may name ten million images.
        self._images = np.sort(
            np.fromiter((hash(path) for split in splits.values() for path in _listed_images(split)), np.int64)
        )
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = {}
        self._ambiguities: list[Ambiguity] = []
        self._tables: list[Entry] = []
        self._seen: set[str] = set()

    def run(self) -> UnusedFiles:
        root = on_disk(self._tree.root)
        for split in {split.source: split for split in self._splits.values()}.values():
            for kind, count in split.provenance.unused.items():
                self._count(kind, "in the class folders", count)
        if root.path in self._archives:
            self._walk(self._tree.opened(root)[1])
        elif root.is_folder and root.path in self._used_paths:  # a dataset.yaml may lie anywhere, far from its data
            self._walk(root)
        for table in sorted(self._tables, key=lambda entry: entry.path.count("/"))[:_MAX_TABLES]:
            self._watch_entry(table)
            if ambiguity := cross_check_table(self._tree, table, self._splits):
                self._ambiguities.append(ambiguity)
        return UnusedFiles(dict(self._counts), self._examples, self._ambiguities)

    def _walk(self, folder: Entry, unused_top: str = "", depth: int = 0) -> None:
        """`unused_top` is the topmost folder above this one that no split uses, if any. Files are reported under it."""
        self._watch_entry(folder)
        try:
            contents = [
                entry for entry in folder.listing() if entry.path not in self._read_in_full and entry.name != FILE_NAME
            ]
        except InputError:
            self._count("unreadable folder", self._tree.relative(folder))
            return
        images = [entry for entry in contents if entry.is_image]
        hashes = np.fromiter((hash(image.path) for image in images), np.int64)
        is_used = np.searchsorted(self._images, hashes) < np.searchsorted(self._images, hashes, "right")
        if unused := [image for image, used in zip(images, is_used.tolist(), strict=True) if not used]:
            where = (
                self._tree.relative(unused[0]) if len(unused) == 1 else unused_top or f"{self._tree.relative(folder)}/"
            )
            self._count("image", where, len(unused))
        for entry in contents:
            if not entry.is_image:
                self._visit(entry, unused_top, depth, is_among_many=len(contents) - len(images) > _MAX_TABLES)

    def _visit(self, entry: Entry, unused_top: str, depth: int, is_among_many: bool) -> None:
        name, holds_used_files = self._tree.relative(entry), entry.path in self._used_paths
        is_skipped = self._skips_training and not holds_used_files and split_role(entry.name) in ("train", "test")
        if self._tree.is_ignored(entry):
            self._count("ignored folder" if entry.is_folder else "ignored file", name)
        elif entry.is_broken:
            if not self._ambiguities:
                self._ambiguities.append(broken_link(self._tree, entry))
        elif entry.path in self._archives:
            self._walk(self._tree.opened(entry)[1], unused_top, depth + 1)
        elif not entry.is_folder:
            self._count(kind_of(entry.name), unused_top if is_among_many and unused_top else name)
            # Where there are many, each holds one image's boxes or caption, and is no table of labels.
            if entry.may_hold_labels and not is_among_many and len(self._tables) < 16 * _MAX_TABLES:
                self._tables.append(entry)
            elif _SHEET_OF_LABELS.fullmatch(entry.name):
                problem = f"{entry}: may hold labels, and spreadsheets are not read. Save it as CSV, and leave it out"
                self._ambiguities.append(Ambiguity(problem, {"ignore": [self._tree.pattern_for(entry)]}))
        elif not holds_used_files and entry.holds_runs:
            self._count("run directory", name)
        elif depth < MAX_DEPTH and not is_skipped and not entry.links_to_ancestor and self._is_new(entry):
            self._walk(entry, unused_top or ("" if holds_used_files else f"{name}/"), depth + 1)

    def _is_new(self, folder: Entry) -> bool:
        """Whether this is the first visit to the folder, which many symbolic links may point to."""
        real = folder.path if folder.members is not None else os.path.realpath(folder.path)
        is_new = real not in self._seen
        self._seen.add(real)
        return is_new

    def _watch_entry(self, entry: Entry) -> None:
        if not entry.location.member:
            self._watch.add(entry.path)

    def _count(self, kind: str, example: str, count: int = 1) -> None:
        self._counts[kind] += count
        if example not in (examples := self._examples.setdefault(kind, [])) and len(examples) <= _MAX_EXAMPLES:
            examples.append(example)


def _listed_images(split: Split) -> Iterator[str]:
    """The paths of the images that a list or table chose one by one, where no whole folder or shard was read."""
    read_whole = set(split.provenance.files)
    if not split.provenance.folders and not any(archive.origin in read_whole for archive in split.archives[:1]):
        for index in range(len(split)):
            path = Entry("", split.location(index)).path
            yield os.path.normpath(path) if "/." in path else path
