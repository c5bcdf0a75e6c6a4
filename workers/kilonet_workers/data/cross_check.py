"""Checks that a table which no split uses does not contradict the labels that were read, as from class folders."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet.formats.imagenet import canonical_name
from kilonet.host.text import numbered_lines
from kilonet_workers.data.ambiguity import Ambiguity, YamlKeys
from kilonet_workers.data.builder import size_of
from kilonet_workers.data.forms.column_roles import (
    LIKELY_LABELS,
    clear_label_columns,
    column_name,
    likeliest_label_column,
    one_hot_columns,
    path_column,
)
from kilonet_workers.data.forms.columns import LabelledRow
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.label_cells import bit_in
from kilonet_workers.data.forms.lookup import ImageLookup, stem_of
from kilonet_workers.data.forms.names import DEFINITE_TABLE_SUFFIXES, LIST_SUFFIXES, split_role_in_path
from kilonet_workers.data.forms.scan import DEVKIT_PARTS, named
from kilonet_workers.data.forms.tables import DELIMITERS, HEAD_ROWS, Table, heading, is_image_name, path_in, read_table
from kilonet_workers.data.forms.tree import Tree
from kilonet_workers.data.split import Split

# JSON and MATLAB files have to be parsed whole, so larger ones are skipped.
_MAX_PARSED_BYTES = 256 << 20
_MAX_COLUMNS, _MAX_LABEL_COLUMNS = 32, 4


class _Match(NamedTuple):
    """A table's row, and the sample that it names."""

    row: LabelledRow
    split_name: str
    sample: int


def cross_check_table(tree: Tree, file: Entry, splits: Mapping[str, Split]) -> Ambiguity | None:
    """Returns an ambiguity if the table contradicts the splits' labels, or may hold labels but cannot be read."""
    splits = {
        split_name: split
        for split_name, split in splits.items()
        if _has_one_label_each(split) and _may_label(tree, file, split_name, split)
    }
    is_parsed_whole = not file.has_suffix((*LIST_SUFFIXES, ".jsonl"))
    is_too_large = is_parsed_whole and (size_of(file.location) or 0) > _MAX_PARSED_BYTES
    if not splits or is_too_large or named([file], DEVKIT_PARTS):
        return None
    # A file that cannot be read is skipped only if nothing suggests that it holds labels.
    is_likely = file.has_suffix(DEFINITE_TABLE_SUFFIXES)
    try:
        table = read_table(file, file.location.read())
        is_likely &= not table.header or bool(_with_likely_headings(table))
        return _compare(tree, table, splits)
    except InputError as error:
        with suppress(InputError):
            is_likely = is_likely or _names_images_and_classes(file, splits)
        problem = f"{error}. It may hold labels, so fix it, or leave it out"
        return Ambiguity(problem, {"ignore": [tree.pattern_for(file)]}) if is_likely else None


def _has_one_label_each(split: Split) -> bool:
    """Only such a split is checked. Any other got its labels from a table, and its user has said how to read that."""
    return split.labels.size == len(split) and bool(split.labels.min() >= 0)


def _may_label(tree: Tree, file: Entry, split_name: str, split: Split) -> bool:
    """Whether the table could be about this split.

    Splits often have the same file names, so a table that is named for one split says nothing about another.
    """
    if (
        split.provenance.top
        and split.provenance.top != str(tree.base)
        and file.path.startswith(f"{split.provenance.top}/")
    ):
        return True
    role = split_role_in_path(tree.relative(file))
    return (
        role in (None, "mixed", split_name) if split_name == "train" else role in (None, "mixed", split.provenance.role)
    )


def _compare(tree: Tree, table: Table, splits: Mapping[str, Split]) -> Ambiguity | None:
    """Tries each plausible pair of path and label columns. It is enough that one agrees with the splits."""
    classes = {split_name: split.class_names() for split_name, split in splits.items()}
    known, ambiguities = _plain_classes(splits), []
    may_guess = any(split.provenance.ambiguities for split in splits.values())
    for rows, keys in _interpretations(table, known, may_guess):
        matches = [] if _is_class_list(rows) else _matches(rows, splits)
        pairs = [(str(row.label), classes[name][splits[name].labels_of(index)[0]]) for row, name, index in matches]
        if (clash := _first_clash(pairs, known)) is not None:
            row, split_name, index = matches[clash]
            problem = (
                f"{table.file}, line {row.line}: labels {splits[split_name].location(index)} as '{row.label}', "
                f"which does not agree with '{pairs[clash][1]}' from {splits[split_name].provenance.labels}"
            )
            covered = [name for name, split in splits.items() if _covers(matches, name, split)]
            if split_name in covered and splits[split_name].provenance.folders:
                problem += ". If the table is wrong, move it away or list it under ignore. If it is right"
                ambiguities.append(
                    Ambiguity(problem, dict.fromkeys(covered, {"labels": tree.relative(table.file)} | keys))
                )
            else:
                ignored = {"ignore": [tree.pattern_for(table.file)]}
                ambiguities.append(Ambiguity(f"{problem}. Fix one of them, or leave the table out", ignored))
        elif matches:
            return None
    if not ambiguities and _names_images_and_classes(table.file, splits):
        problem = f"{table.file}: names images and classes, in columns that are not clear. Give it a header"
        return Ambiguity(f"{problem} with path and label, or leave it out", {"ignore": [tree.pattern_for(table.file)]})
    return next(iter(ambiguities), None)


def _names_images_and_classes(file: Entry, splits: Mapping[str, Split]) -> bool:
    """Whether the first lines of a CSV, split at any delimiter, hold both class names and image names."""
    if not file.has_suffix((".csv", ".tsv")):
        return False
    known = _plain_classes(splits)
    lines = [line for _, line in islice(numbered_lines(file.location.read(), str(file)), 2 * HEAD_ROWS)]
    cells = {
        cell.strip(' "') for line in lines for mark in (*DELIMITERS, DELIMITERS) for cell in re.split(f"[{mark}]", line)
    }
    if not any(canonical_name(cell) in known for cell in cells if not cell.isdecimal()):
        return False
    images = [match.row.path for match in _matches([LabelledRow(0, cell, "") for cell in cells if cell], splits)]
    # A class list's indices may be some images' names too.
    return len(images) > len(known) or any(
        not name.isdecimal() and canonical_name(name) not in known for name in images
    )


def _interpretations(table: Table, known: set[str], may_guess: bool) -> Iterator[tuple[list[LabelledRow], YamlKeys]]:
    """Yields the table's rows for each plausible pair of columns, with the dataset.yaml keys that choose that pair."""

    def labelled(path: int, label_of: Callable[[list[str]], str], width: int = 0) -> list[LabelledRow]:
        rows = (LabelledRow(line, cells[path], label_of(cells)) for line, cells in table.rows() if len(cells) > width)
        return [row for row in rows if row.label]

    head = table.head()
    if not table.header and head and all(len(cells) == 2 and is_image_name(cells[0]) for _, cells in head):
        yield labelled(0, itemgetter(1), 1), {}
    if not table.header:
        table = read_table(table.file, table.file.location.read(), by_position=True)
        head = table.head()
    path = path_column(table, head) if table.header else None
    if head and path is not None and (hot := one_hot_columns(table, head, path)):
        yield labelled(path, lambda cells: " ".join(table.header[index] for index in hot if bit_in(cells[index]))), {}
        return
    columns = range(min(_MAX_COLUMNS, *(len(cells) for _, cells in head)) if head else 0)
    names = {name for name in known if not name.isdecimal()}
    with_names = [index for index in columns if any(canonical_name(cells[index]) in names for _, cells in head)]
    likely = list(dict.fromkeys([*with_names, *_with_likely_headings(table)]))
    if may_guess and head and path is not None and not likely:
        guess = likeliest_label_column(table, list(table.rows()), path)
        likely = [] if guess is None else [guess]
    for label in clear_label_columns(table) or likely[:_MAX_LABEL_COLUMNS]:
        for column in set(columns if path is None else [path]) - {label}:
            keys = {"path_column": column_name(table, column)} if path is None else {}
            yield (
                labelled(column, itemgetter(label), max(column, label)),
                keys | {"label_column": column_name(table, label)},
            )


def _plain_classes(splits: Mapping[str, Split]) -> set[str]:
    return {canonical_name(name) for split in splits.values() for name in split.class_names()}


def _with_likely_headings(table: Table) -> list[int]:
    return [index for index, name in enumerate(table.header) if re.search(LIKELY_LABELS, heading(name))]


def _is_class_list(rows: Sequence[LabelledRow]) -> bool:
    """Whether the rows only number the classes, as in "0,dog". Those numbers may be images' names too."""
    return len({row.label for row in rows}) == len(rows) and all(row.path.isdecimal() for row in rows)


def _covers(matches: Sequence[_Match], split_name: str, split: Split) -> bool:
    """Whether the table has a row for every sample of the split."""
    return len({match.sample for match in matches if match.split_name == split_name}) == len(split)


def _matches(rows: Sequence[LabelledRow], splits: Mapping[str, Split]) -> list[_Match]:
    """The rows that name exactly one image."""
    ends = [path_in(row.path) for row in rows]
    stems = set(map(stem_of, ends))
    lookup = ImageLookup(
        (Entry("", split.location(index)).path, (split_name, index))
        for split_name, split in splits.items()
        for index in range(len(split))
        if stem_of(split.name(index)) in stems
    )
    found = (lookup.matches(end, limit=2) for end in ends)
    return [_Match(row, *images[0]) for row, images in zip(rows, found, strict=True) if len(images) == 1]


def _first_clash(pairs: Sequence[tuple[str, str]], known: set[str]) -> int | None:
    """The index of the first (table's label, sample's class) pair that disagrees, or None.

    A label that is a `known` class name must be the sample's class. Other labels, such as indices, must map to the
    classes one to one.
    """
    labels = {label for label, _ in pairs}
    if len(labels) == len(pairs) > len(known) and all(map(str.isdecimal, labels)):
        return None  # they only number the rows
    class_of_label: dict[str, str] = {}
    label_of_class: dict[str, str] = {}
    for index, pair in enumerate(pairs):
        label, name = map(canonical_name, pair)
        if label in known and label != name:
            return index
        if class_of_label.setdefault(label, name) != name or label_of_class.setdefault(name, label) != label:
            return index
    return None
