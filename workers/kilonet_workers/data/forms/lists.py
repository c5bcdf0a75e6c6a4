"""List files. A line is a path with an index, a path with a class name, or, as in Darknet, a path alone."""

import csv
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from kilonet.errors import InputError
from kilonet.images.decoding import IMAGE_SUFFIXES
from kilonet_workers.data.builder import size_of
from kilonet_workers.data.classes import Classes, class_index
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.path_labels import PathLabels
from kilonet_workers.data.forms.scan import CLASS_LISTS, DARKNET_LABELS, Scan
from kilonet_workers.data.location import Location
from kilonet_workers.data.split import Split

_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
# The image's suffix ends the path, which may therefore hold spaces and commas.
_ROW = re.compile(rf"""[\s,;]*"?(?P<path>.+(?:{_SUFFIX}))"?(?:[\s,;|]+(?P<label>.*))?""", re.IGNORECASE)
_NUMBERS = re.compile(r"[-+\d\s.,;]+|\d+[\t,;].*")
_HEADINGS = ("path", "file", "filename", "file_name", "filepath", "image"), ("label", "class", "target", "category")
_PATHS_TRIED = 20


class _Row(NamedTuple):
    line: int
    path: str
    label: str


class _Header(NamedTuple):
    separator: str
    path_column: int
    label_column: int

    def path_and_label(self, line: str) -> str:
        cells = dict(enumerate(next(csv.reader([line], delimiter=self.separator, skipinitialspace=True))))
        return f"{cells.get(self.path_column, '').strip()} {cells.get(self.label_column, '')}".strip()


def index_list(scan: Scan, file: Entry, folders: Sequence[Entry], labels: tuple[str, ...] = ()) -> Split:
    """The paths start from the first of `folders` in which some are found. `labels` stands for any class list."""
    rows = _rows(scan, file)
    first = list(islice(rows, _PATHS_TRIED))
    if not first:
        raise InputError(f"{file}: is empty: no line names an image")
    base = next((folder for folder in folders if any(_locate(folder, row.path) for row in first)), None)
    if base is None:
        places = ", ".join(map(str, folders))
        raise InputError(f"{file}, line {first[0].line}: {first[0].path} is not in {places}. Mend or remove the list")
    kind = _kind(first[0])
    pattern = f"{CLASS_LISTS}|{DARKNET_LABELS}" if kind == "no label" else CLASS_LISTS
    listed = Classes(labels, "list") if labels else scan.listed_classes(pattern)
    shared = _shared_folder(_rows(scan, file)) if kind == "no label" and listed.names else ""
    labeller = _Indices(listed) if kind == "an index" else _Names(listed, shared)
    for row in chain(first, rows):
        place = f"{file}, line {row.line}"
        if _kind(row) != kind:
            raise InputError(f"{place}: has {_kind(row)} after its path, but line {first[0].line} has {kind}")
        if not (found := _locate(base, row.path)):
            raise InputError(f"{place}: {row.path} is not in {base}")
        scan.builder.add(found[0], labeller.label(row, place), found[1])
    classes, renumbering = labeller.classes()
    if kind == "no label" and classes.given_as == "names" and len(classes.names) < 2:
        raise InputError(f"{file}: gives no labels. Put an index after each path, or a labels.txt beside the list")
    renumbered = None if renumbering is None else np.array(renumbering)[np.array(scan.builder.labels)]
    return scan.builder.finish(str(file), "a list", classes, renumbered)


def _rows(scan: Scan, file: Entry) -> Iterator[_Row]:
    """Passes over comments, titles, and the empty rows that spreadsheets leave."""
    has_begun, header = False, None
    for number, line in scan.lines(file):
        if line.startswith("# ") or not line.strip(' \t,;"'):
            continue
        if row := _ROW.fullmatch(header.path_and_label(line) if header else line):
            has_begun = True
            path = posixpath.normpath(row["path"].replace("\\", "/"))
            yield _Row(number, path, (row["label"] or "").rstrip(" \t,;").strip('"').strip())
        elif (has_begun and not line.startswith("#")) or re.search(r"[\s,;]\d+$", line):
            raise InputError(f"{file}, line {number}: should begin with an image's path, not '{line[:60]}'")
        else:
            header = header or _header_in(line)


def _header_in(line: str) -> _Header | None:
    for separator in "\t,;|":
        cells = [cell.strip(' "').lower() for cell in line.split(separator)]
        paths, labels = ([cells.index(word) for word in words if word in cells] for words in _HEADINGS)
        if paths and labels:
            return _Header(separator, paths[0], labels[0])
    return None


def _kind(row: _Row) -> str:
    return "no label" if not row.label else "an index" if _NUMBERS.fullmatch(row.label) else "a name"


def _locate(base: Entry, path: str) -> tuple[str, Location] | None:
    # macOS and Linux spell accents differently.
    spellings = (path,) if path.isascii() else (path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD")))
    for spelling in spellings:
        if (location := base.file_at(spelling)) and size_of(location) is not None:
            return spelling, location
    return None


def _folder_of(path: str) -> str:
    return posixpath.basename(posixpath.dirname(path))


def _shared_folder(rows: Iterator[_Row]) -> str:
    shared = next(rows).path
    for row in rows:
        while shared and not row.path.startswith(f"{shared}/"):
            shared = shared.rpartition("/")[0]
    return shared


class _Indices:
    """A class list names them. Failing that, folders do, if each index has one to itself."""

    def __init__(self, listed: Classes) -> None:
        self._listed = listed
        self._folders: dict[int, str] | None = {}

    def label(self, row: _Row, place: str) -> int:
        label, folder = class_index(row.label, place), _folder_of(row.path)
        if self._folders is not None and (not folder or self._folders.setdefault(label, folder) != folder):
            self._folders = None
        return label

    def classes(self) -> tuple[Classes, None]:
        if self._listed.names or not self._folders:
            return self._listed, None
        names = tuple(self._folders.get(label, str(label)) for label in range(max(self._folders) + 1))
        return Classes(names, "hints") if len(set(names)) == len(names) else Classes(), None


class _Names:
    """In a class list's order, or else sorted. Of a path alone, the class is the listed name in it, or its folder."""

    def __init__(self, listed: Classes, shared_folder: str) -> None:
        self._listed, self._in_paths = listed, PathLabels(listed.names, shared_folder)
        self._labels = {name: label for label, name in enumerate(self._listed.names)}

    def label(self, row: _Row, place: str) -> int:
        if not self._listed.names:
            if not (name := row.label or _folder_of(row.path)):
                raise InputError(
                    f"{place}: gives no label. Put an index after the path, or a labels.txt beside the list"
                )
            return self._labels.setdefault(name, len(self._labels))
        found = {row.label} & self._labels.keys() if row.label else self._in_paths.named_in(row.path)
        if len(found) != 1:
            problem = f"several classes: {', '.join(sorted(found)[:5])}" if found else "none of the listed classes"
            raise InputError(f"{place}: {row.label or row.path} names {problem}")
        return self._labels[found.pop()]

    def classes(self) -> tuple[Classes, list[int] | None]:
        if self._listed.names:
            return self._listed, None
        ranks = {name: rank for rank, name in enumerate(sorted(self._labels))}
        return Classes(tuple(ranks)), [ranks[name] for name in self._labels]
