"""The reader for a split that is a list or table, such as train.txt or train.csv.

Each row is a path with a class index, a path with a class name, or as in Darknet a path alone.
"""

import posixpath
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kilonet.errors import InputError
from kilonet_workers.data.ambiguity import AmbiguousDataError, first_few
from kilonet_workers.data.builder import size_of
from kilonet_workers.data.forms.class_lists import ClassList, class_list
from kilonet_workers.data.forms.columns import Columns, LabelledRow
from kilonet_workers.data.forms.entries import Entry, on_disk
from kilonet_workers.data.forms.labels import Labels
from kilonet_workers.data.forms.lookup import ImageLookup
from kilonet_workers.data.forms.names import (
    ARCHIVE_SUFFIXES,
    IMAGE_FOLDERS,
    READ_SUFFIXES,
    as_text,
    holds_annotations,
    is_container,
    kind_of,
    split_role,
)
from kilonet_workers.data.forms.path_labels import PathLabels, class_in_name
from kilonet_workers.data.forms.scan import CLASS_LISTS, DARKNET_LABELS, Scan, unsupported_advice
from kilonet_workers.data.forms.tables import HEAD_ROWS, is_image_name
from kilonet_workers.data.label_sets import from_pairs, label_pairs
from kilonet_workers.data.location import Location
from kilonet_workers.data.split import Split


def index_list(scan: Scan, file: Entry, bases: Sequence[Entry] = (), listed: ClassList | None = None) -> Split:
    """Indexes the images that a table's rows name.

    For Darknet's .data file, `bases` are the folders that the paths may be relative to, and `listed` is its class list.
    """
    columns = Columns(scan, file)
    rows = columns.rows()
    if not (head := list(islice(rows, HEAD_ROWS))):
        raise InputError(f"{file}: has no row where {scan.keys.get('where')}")
    finder = _finder(scan, file, head, _Bases(bases) if bases else _bases(scan))
    is_unlabelled_list = not columns.origin or not (columns.table.header or any(row.label for row in columns.rows()))
    may_lack_labels = columns.is_multi_label and not is_unlabelled_list
    has_labels = may_lack_labels or bool(head[0].label)
    pattern = None if has_labels else scan.setting("name_pattern")
    listed = listed or class_list(scan, CLASS_LISTS if has_labels or pattern else f"{CLASS_LISTS}|{DARKNET_LABELS}")
    in_paths = PathLabels(listed.names, _shared_folder(columns.rows())) if listed and not has_labels else None
    labels, folders, hashes = Labels(scan, listed), _FolderHints(), array("q")
    for row in chain(head, rows):
        if bool(row.label) != has_labels and not may_lack_labels:
            kinds = ("a label", "none") if row.label else ("no label", "one")
            raise InputError(
                f"{file}, line {row.line}: has {kinds[0]} after its path, but line {head[0].line} has {kinds[1]}"
            )
        if not (found := finder.find(row)):
            continue
        name, location = found
        cell = row.label
        if not has_labels:
            cell = _class_in_path(f"{file}, line {row.line}", name if pattern else row.path, pattern, in_paths)
        if not columns.is_multi_label:
            path = row.path if finder.is_direct(row) else name
            folders.note(str(cell), path, whole=name != row.path and row.path[0] == "/")
        hashes.append(hash(name))
        scan.builder.add(name, labels.number(cell, file, row.line), location)
    if not has_labels and not listed and len(labels.numbers) < 2 and scan.needs_labels:
        raise AmbiguousDataError(
            f"{file}: gives no labels. Put an index after each path, or a labels.txt beside the list", about_layout=True
        )
    origin = columns.origin if has_labels else f"the {'names' if pattern else 'paths'} in {file}"
    form = "a table" if columns.table.header else "a list"
    note_columns(labels, columns, hashes, has_labels)
    split = labels.finish(str(file), form, origin, None if has_labels else "name", folders.names)
    if columns.table.header:
        flag_label_gaps(scan, columns, split)
    return with_rows_combined(scan, split, hashes)


def note_columns(labels: Labels, columns: Columns, images: "array[int]", has_labels: bool = True) -> None:
    """Tells `labels` what the whole table shows. `images` has a number for each row, which identifies its image."""
    columns.flag_other_columns(labels.texts if has_labels else [])
    if columns.declared_classes:
        for name in columns.declared_classes:
            labels.number((name,), columns.file)
    elif columns.is_multi_label:
        labels.has_row_for_each_label = len(np.unique(images)) < len(images)
    elif has_labels:
        labels.flag_several_labels(columns.guessed_keys)


def flag_label_gaps(scan: Scan, columns: Columns, split: Split) -> None:
    """Flags numeric training labels with gaps, such as 1, 2 and 5, which may be names and not indices."""
    may_be_names = scan.is_training and split.classes.given_as != "list" and "label_type" not in scan.keys
    if may_be_names and not columns.declared_classes and (empty := np.flatnonzero(split.class_counts(0) == 0).tolist()):
        scan.flag_ambiguity(
            f"{split.source}: as indices, its labels would make classes with no images: {first_few(empty)}. With "
            "label_type: index they are kept. To take the numbers as the classes' names",
            {"label_type": "name"},
        )


def with_rows_combined(scan: Scan, split: Split, images: "array[int]") -> Split:
    """Makes one sample of an image's rows in a multi-label split, and in any other flags rows that disagree.

    `images` is as for `note_columns`.
    """
    _, first_rows, image_of = np.unique(images, return_index=True, return_inverse=True)
    first_row_of = first_rows[image_of]
    if split.is_multi_label:
        rows, classes = label_pairs(split.labels)
        samples = split.samples._replace(labels=from_pairs(first_row_of[rows], classes, len(split)))
        return replace(split, samples=samples.selected(first_row_of == np.arange(len(split))))
    if (clashes := np.flatnonzero(split.labels != split.labels[first_row_of])).size:
        scan.flag_ambiguity(
            f"{split.source}: gives {split.name(clashes[0])} several labels, and an image has one class. Keep one row. "
            "If it may have any number of labels",
            {"multi_label": True},
        )
    return split


class _Bases(NamedTuple):
    """The folders that a table's paths may be relative to, the likeliest first."""

    direct: Sequence[Entry]  # those to which a path is joined as it is
    searched: Sequence[Entry] = ()  # those in which an image is looked for by the end of its path


def _bases(scan: Scan) -> _Bases:
    """Where a list's images may be.

    That is beside the list, in the split's folder as in Caffe, in a folder such as images/, or in any of those one
    level up as in Darknet.
    """
    if images := scan.setting("images"):
        return _Bases(given := [opened_as_folder(scan, scan.tree.at(images))], given)
    parent, *above = scan.parents
    if not above and parent.members is None:
        above = [on_disk(Path(parent.path).parent)]
    near = _image_folders(scan, parent)
    far = _image_folders(scan, above[0]) if above else []
    return _Bases([parent, *near, *above[:1], *far], [*near, parent, *far])


def _image_folders(scan: Scan, parent: Entry) -> list[Entry]:
    """The subfolders that may hold this split's images, the likeliest first."""
    try:
        folders, role = [entry for entry in scan.tree.listing(parent) if entry.is_folder], scan.provenance.role
    except InputError:  # the user may not be allowed to list the folder above
        return []
    for_split = sorted(
        (entry for entry in folders if split_role(entry.name) == role), key=lambda entry: len(entry.name)
    )
    general = [entry for entry in folders if is_container(entry.name) or split_role(entry.name) == "mixed"]
    general.sort(key=lambda entry: entry.name.lower() not in IMAGE_FOLDERS)
    # A validation list is often a part of the training folder, and never the reverse.
    shared = [entry for entry in folders if split_role(entry.name) == "train" and role == "val" and not for_split]
    return [entry for entry in (*for_split, *general, *shared) if not holds_annotations(entry.name)]


def opened_as_folder(scan: Scan, entry: Entry) -> Entry:
    """Returns a folder as it is, and an archive as a folder."""
    if entry.has_suffix(ARCHIVE_SUFFIXES):
        scan.provenance.archives.append(entry.path)
        return scan.tree.opened(scan.depend_on(entry))[1]
    if not entry.is_folder:
        raise InputError(f"{entry}: should be a folder or an archive of images")
    return entry


class _Finder:
    """Finds each row's image under one base folder.

    A path is first taken as it is. One without a suffix, or any path if `searches`, is looked up by its end.
    """

    def __init__(self, scan: Scan, file: Entry, base: Entry, searches: bool) -> None:
        self._scan, self._file, self._base, self._searches = scan, file, base, searches
        self._lookup: ImageLookup[Entry] | None = None

    def is_direct(self, row: LabelledRow) -> bool:
        return not self._searches and is_image_name(row.path)

    def candidates(self, row: LabelledRow) -> list[tuple[str, Location]]:
        if self.is_direct(row):
            return self._at(row.path)
        if self._lookup is None:
            images = (file for file in self._scan.tree.files_below(self._base) if is_image_name(file.name))
            self._lookup = ImageLookup((image.path, image) for image in images)
        start = f"{self._base.path}/"
        return [(image.path.removeprefix(start), image.location) for image in self._lookup.matches(row.path)]

    def find(self, row: LabelledRow) -> tuple[str, Location] | None:
        """Returns the name and location of the row's image, or None if the dataset.yaml ignores it."""
        found, tree = self.candidates(row), self._scan.tree
        if tree.ignores:
            location = found[0][1] if found else self._base.file_at(row.path) or Location(row.path)
            name = posixpath.basename(found[0][0] if found else row.path)
            if tree.is_ignored(Entry(name, location), with_folders=True):
                return None
        if len(found) == 1 and found[0][0].lower().endswith(READ_SUFFIXES):
            return found[0]
        where = f"{self._file}, line {row.line}: {row.path}"
        if not found:
            raise InputError(f"{where} is not in {self._base}. Fetch it, or remove the row")
        if len(found) == 1:
            raise InputError(f"{where} is a {(kind := kind_of(found[0][0]))}, {unsupported_advice(kind)}")
        suffixes = {posixpath.splitext(name)[1] for name, _ in found}
        keys = {"suffix": min(suffixes)} if len(suffixes) == len(found) else None
        raise AmbiguousDataError(
            f"{where} could be {found[0][0]} or {found[1][0]} in {self._base}", keys, about_layout=not keys
        )

    def _at(self, path: str) -> list[tuple[str, Location]]:
        spellings = [path]
        if not path.isascii():  # macOS and Linux encode accents differently
            spellings += [unicodedata.normalize(form, path) for form in ("NFC", "NFD")]
        if path.startswith("/"):  # it may be relative all the same
            spellings += [spelling.lstrip("/") for spelling in spellings]
        for spelling in spellings:
            if (location := self._base.file_at(spelling)) and (size := size_of(location)) is not None:
                return [(spelling, location._replace(size=size))]
        return []


def _finder(scan: Scan, file: Entry, head: Sequence[LabelledRow], bases: _Bases) -> _Finder:
    """A finder for the first base folder that holds an image from the table's first rows."""
    with_suffix = [row for row in head if is_image_name(row.path)]
    for searches, folders, rows in ((False, bases.direct, with_suffix), (True, bases.searched, head)):
        for folder in folders:
            if any(map((finder := _Finder(scan, file, folder, searches)).candidates, rows)):
                return finder
    problem = f"{file}, line {head[0].line}: {head[0].path[:200]} is not in {first_few(bases.direct, 4)}"
    raise AmbiguousDataError(problem, about_layout=True)


def _class_in_path(where: str, path: str, pattern: str | None, in_paths: PathLabels | None) -> str:
    """The class of a row without a label: by the user's pattern, or a listed class in its path, or else its folder."""
    if pattern:
        return class_in_name(pattern, posixpath.basename(path), where)
    if not in_paths:
        if not (name := posixpath.basename(posixpath.dirname(path))):
            raise AmbiguousDataError(
                f"{where}: gives no label. Put an index after the path, or a labels.txt beside the list",
                about_layout=True,
            )
        return as_text(name)
    if len(found := in_paths.named_in(as_text(path))) != 1:
        problem = f"several classes: {', '.join(sorted(found)[:5])}" if found else "none of the listed classes"
        raise InputError(f"{where}: {path} names {problem}")
    return found.pop()


def _shared_folder(rows: Iterator[LabelledRow]) -> str:
    """The deepest folder that holds the images of all the rows."""
    shared = next(rows).path
    for row in rows:
        while shared and not row.path.startswith(f"{shared}/"):
            shared = shared.rpartition("/")[0]
    return as_text(shared)


class _FolderHints:
    """Names class indices after folders, if each index has just one: the row "dog/1.jpg 0" names class 0 "dog"."""

    def __init__(self) -> None:
        self._folders: dict[str, str] | None = {}

    @property
    def names(self) -> dict[str, str]:
        return {label: as_text(folder) for label, folder in (self._folders or {}).items()}

    def note(self, label: str, path: str, whole: bool) -> None:
        """Records a row. With `whole`, all its folders make the name, as in Places365's /a/airfield/1.jpg."""
        if self._folders is not None:
            folders = path.rpartition("/")[0]
            folder = folders.lstrip("/") if whole else folders.rpartition("/")[2]
            if not folder or self._folders.setdefault(label, folder) != folder:
                self._folders = None
