"""Compares a table that lies unused with the labels that were read."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from operator import itemgetter

from kilonet.errors import InputError
from kilonet.formats.imagenet import plain_name
from kilonet.host.text import numbered_lines
from kilonet_workers.data.builder import size_of
from kilonet_workers.data.doubts import Doubt, Keys
from kilonet_workers.data.forms.columns import (
    LIKELY_LABELS,
    Labelled,
    bit_in,
    clear_label_columns,
    column_name,
    likeliest_label_column,
    one_hot_columns,
    path_column,
)
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.lookup import ImageLookup, stem_of
from kilonet_workers.data.forms.names import CERTAIN_TABLES, LIST_SUFFIXES, role_in_path
from kilonet_workers.data.forms.scan import DEVKIT_PARTS, named
from kilonet_workers.data.forms.tables import DELIMITERS, HEAD_ROWS, Table, heading, is_image_name, path_in, read_table
from kilonet_workers.data.forms.tree import Tree
from kilonet_workers.data.split import Split

# JSON and MATLAB files cannot be looked into without parsing them whole.
_MOST_PARSED_BYTES = 256 << 20
_MOST_COLUMNS, _MOST_LABEL_COLUMNS = 32, 4

Match = tuple[Labelled, str, int]  # a row, and its image's split and index


def disagreement(tree: Tree, file: Entry, splits: Mapping[str, Split]) -> Doubt | None:
    splits = {word: split for word, split in splits.items() if _may_label(tree, file, word, split)}
    is_parsed_whole = not file.has_suffix((*LIST_SUFFIXES, ".jsonl"))
    is_too_large = is_parsed_whole and (size_of(file.location) or 0) > _MOST_PARSED_BYTES
    if not splits or is_too_large or named([file], DEVKIT_PARTS):
        return None
    # A file that cannot be read is passed over only if nothing suggests that it holds labels.
    is_likely = file.has_suffix(CERTAIN_TABLES)
    try:
        table = read_table(file, file.location.read())
        is_likely &= not table.header or bool(_with_likely_headings(table))
        return _compare(tree, table, splits)
    except InputError as error:
        with suppress(InputError):
            is_likely = is_likely or _names_images_and_classes(file, splits)
        problem = f"{error}. It may hold labels, so mend it, or leave it out"
        return Doubt(problem, {"ignore": [tree.pattern_for(file)]}) if is_likely else None


def _may_label(tree: Tree, file: Entry, word: str, split: Split) -> bool:
    """Splits often have the same file names, so a table that is marked as one's says nothing of another."""
    if split.reading.top and split.reading.top != str(tree.base) and file.path.startswith(f"{split.reading.top}/"):
        return True
    role = role_in_path(tree.relative(file))
    return role in (None, "mixed", word) if word == "train" else role in (None, "mixed", split.reading.role)


def _compare(tree: Tree, table: Table, splits: Mapping[str, Split]) -> Doubt | None:
    """It is enough that the table agrees in one way of reading it."""
    classes = {word: split.own_class_names() for word, split in splits.items()}
    known, doubts = _plain_classes(splits), []
    for rows, keys in _readings(table, known, may_guess=any(split.reading.doubts for split in splits.values())):
        matches = [] if _is_class_list(rows) else _matches(rows, splits)
        pairs = [(row.label, classes[word][splits[word].labels[index]]) for row, word, index in matches]
        if (clash := _first_clash(pairs, known)) is not None:
            row, word, index = matches[clash]
            problem = (
                f"{table.file}, line {row.line}: labels {splits[word].location(index)} as '{row.label}', which does "
                f"not agree with '{pairs[clash][1]}' from {splits[word].reading.labels}"
            )
            covered = [own for own in splits if _covers(matches, own, splits[own])]
            if word in covered and splits[word].reading.folders:
                problem += ". If the table is wrong, move it away or list it under ignore. If it is right"
                doubts.append(Doubt(problem, dict.fromkeys(covered, {"labels": tree.relative(table.file)} | keys)))
            else:
                ignored = {"ignore": [tree.pattern_for(table.file)]}
                doubts.append(Doubt(f"{problem}. Mend one of them, or leave the table out", ignored))
        elif matches:
            return None
    if not doubts and _names_images_and_classes(table.file, splits):
        problem = f"{table.file}: names images and classes, in columns that are not clear. Give it a header"
        return Doubt(f"{problem} with path and label, or leave it out", {"ignore": [tree.pattern_for(table.file)]})
    return next(iter(doubts), None)


def _names_images_and_classes(file: Entry, splits: Mapping[str, Split]) -> bool:
    """Among the cells of a CSV's first lines, at any delimiter."""
    if not file.has_suffix((".csv", ".tsv")):
        return False
    known = _plain_classes(splits)
    lines = [line for _, line in islice(numbered_lines(file.location.read(), str(file)), 2 * HEAD_ROWS)]
    cells = {
        cell.strip(' "') for line in lines for mark in (*DELIMITERS, DELIMITERS) for cell in re.split(f"[{mark}]", line)
    }
    if not any(plain_name(cell) in known for cell in cells if not cell.isdecimal()):
        return False
    images = [row.path for row, _, _ in _matches([Labelled(0, cell, "") for cell in cells if cell], splits)]
    # A class list's indices may be some images' names too.
    return len(images) > len(known) or any(not name.isdecimal() and plain_name(name) not in known for name in images)


def _readings(table: Table, known: set[str], may_guess: bool) -> Iterator[tuple[list[Labelled], Keys]]:
    """Its rows by each likely pair of columns, with the keys that would choose that pair."""

    def labelled(path: int, label_of: Callable[[list[str]], str], width: int = 0) -> list[Labelled]:
        rows = (Labelled(line, cells[path], label_of(cells)) for line, cells in table.rows() if len(cells) > width)
        return [row for row in rows if row.label]

    head = table.head()
    if not table.header and head and all(len(cells) == 2 and is_image_name(cells[0]) for _, cells in head):
        yield labelled(0, itemgetter(1), 1), {}
    if not table.header:
        table = read_table(table.file, table.file.location.read(), by_position=True)
        head = table.head()
    path = path_column(table, head) if table.header else None
    if head and path is not None and (hot := one_hot_columns(table, head, path)):
        yield labelled(path, lambda cells: " ".join(table.header[own] for own in hot if bit_in(cells[own]))), {}
        return
    columns = range(min(_MOST_COLUMNS, *(len(cells) for _, cells in head)) if head else 0)
    names = {name for name in known if not name.isdecimal()}
    with_names = [index for index in columns if any(plain_name(cells[index]) in names for _, cells in head)]
    likely = list(dict.fromkeys([*with_names, *_with_likely_headings(table)]))
    if may_guess and head and path is not None and not likely:
        likely = [own for own in [likeliest_label_column(table, list(table.rows()), path)] if own is not None]
    for label in clear_label_columns(table) or likely[:_MOST_LABEL_COLUMNS]:
        for own in set(columns if path is None else [path]) - {label}:
            keys = {"path_column": column_name(table, own)} if path is None else {}
            yield labelled(own, itemgetter(label), max(own, label)), keys | {"label_column": column_name(table, label)}


def _plain_classes(splits: Mapping[str, Split]) -> set[str]:
    return {plain_name(name) for split in splits.values() for name in split.own_class_names()}


def _with_likely_headings(table: Table) -> list[int]:
    return [index for index, name in enumerate(table.header) if re.search(LIKELY_LABELS, heading(name))]


def _is_class_list(rows: Sequence[Labelled]) -> bool:
    """Its indices may be some images' names too."""
    return len({row.label for row in rows}) == len(rows) and all(row.path.isdecimal() for row in rows)


def _covers(matches: Sequence[Match], word: str, split: Split) -> bool:
    return len({index for _, own, index in matches if own == word}) == len(split)


def _matches(rows: Sequence[Labelled], splits: Mapping[str, Split]) -> list[Match]:
    """The rows that name just one image."""
    ends = [path_in(row.path) for row in rows]
    stems = set(map(stem_of, ends))
    lookup = ImageLookup(
        (Entry("", split.location(index)).path, (word, index))
        for word, split in splits.items()
        for index in range(len(split))
        if stem_of(split.name(index)) in stems
    )
    found = (lookup.matches(end, most=2) for end in ends)
    return [(row, *images[0]) for row, images in zip(rows, found, strict=True) if len(images) == 1]


def _first_clash(pairs: Sequence[tuple[str, str]], known: set[str]) -> int | None:
    """A class's name must be the image's own. Other labels, such as indices, must part the images as the classes do."""
    forwards: dict[str, str] = {}
    backwards: dict[str, str] = {}
    if len({theirs for theirs, _ in pairs}) == len(pairs) > len(known) and all(
        theirs.isdecimal() for theirs, _ in pairs
    ):
        return None  # they only count the rows
    for place, (theirs, ours) in enumerate(pairs):
        theirs, ours = plain_name(theirs), plain_name(ours)
        if (theirs in known and theirs != ours) or (
            forwards.setdefault(theirs, ours),
            backwards.setdefault(ours, theirs),
        ) != (ours, theirs):
            return place
    return None
