"""Parses a table into a header and rows of text, from CSV, TSV, a plain list, JSON or MATLAB."""

import csv
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import dropwhile, islice
from typing import Any, NamedTuple

from kilonet.errors import InputError
from kilonet.host.text import numbered_lines
from kilonet_workers.data.forms import structured
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.names import IMAGE_SUFFIXES

# Column names as `heading` normalises them, in order of preference.
LABEL_HEADINGS = ("label", "class", "target", "category", "classid")
PATH_HEADINGS = (
    *("path", "file", "filename", "filepath", "image", "imagepath", "imagename", "imagefile", "imageid"),
    *("img", "imgpath", "imgname", "imgid", "fname", "filenames", "filepaths", "idcode", "id", "name"),
)
HEAD_ROWS = 20
DELIMITERS = "\t,;|"

_MAX_LINE_LENGTH = 1 << 17
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
# The image's suffix ends the path, which may therefore hold spaces and commas.
_PATH_AND_REST = re.compile(rf"""[\s,;]*"?(.+(?:{_SUFFIX}))"?(?:([\s,;|]+)(.*))?""", re.IGNORECASE)

Row = tuple[int, list[str]]  # its line number, and its cells
Lines = Callable[[], Iterator[tuple[int, str]]]


class Table(NamedTuple):
    """A parsed table. `rows` parses it again at each call, so that a large one is not held as objects."""

    file: Entry
    header: tuple[str, ...]  # empty if it has none
    rows: Callable[[], Iterator[Row]]
    is_spaced: bool = False  # only spaces separate a path from what follows

    def head(self) -> list[Row]:
        return list(islice(self.rows(), HEAD_ROWS))


def heading(cell: str) -> str:
    """Normalises a column's name: "Image_ID" gives "imageid"."""
    return re.sub(r"[\W_]", "", cell.casefold())


def is_image_name(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def path_in(cell: str) -> str:
    """The path in a cell, with forward slashes and without a leading "./"."""
    return posixpath.normpath(cell.replace("\\", "/"))


def read_table(file: Entry, content: bytes, *, by_position: bool = False, named: Iterable[str] = ()) -> Table:
    """Detects a table's format, delimiter and header.

    Without a header, each line is an image's path and whatever follows it. With `by_position`, it may be any cells in
    any order. The columns that the user has `named` help to find the header.
    """
    name = str(file)
    if file.has_suffix(".jsonl"):
        return _table_of_objects(file, partial(structured.json_lines, content, name))
    if file.has_suffix((".json", ".mat")):
        objects = (structured.json_objects if file.has_suffix(".json") else structured.matlab_objects)(content, name)
        return _table_of_objects(file, lambda: enumerate(objects, start=1))
    lines = partial(_lines, content, name)
    top = list(islice(((number, line) for number, line in lines() if line.strip(' \t,;"')), 2 * HEAD_ROWS))
    if found := _header_in(top, [heading(name) for name in named if not name.isdecimal()]):
        line, delimiter, header = found
        return Table(file, tuple(header), partial(_delimited_rows, name, lines, line, delimiter, len(header)))
    plain = [line for _, line in top if not line.startswith("#")]
    has_suffixes = any(_PATH_AND_REST.fullmatch(line.strip()) for line in plain)
    if has_suffixes and not by_position:
        gaps = (row[2] or "" for line in plain if (row := _PATH_AND_REST.fullmatch(line.strip())))
        return Table(file, (), partial(_path_first_rows, name, lines), is_spaced=not "".join(gaps).strip(" "))
    if delimiter := next((mark for mark in DELIMITERS if plain and all(mark in line.strip() for line in plain)), ""):
        return Table(file, (), partial(_delimited_rows, name, lines, 0, delimiter, 0))
    return Table(file, (), partial(_space_separated_rows, lines, by_position))


def _lines(content: bytes, name: str) -> Iterator[tuple[int, str]]:
    for number, line in numbered_lines(content, name, keep_tabs=True):
        if len(line) > _MAX_LINE_LENGTH:
            raise InputError(f"{name}, line {number}: is longer than {_MAX_LINE_LENGTH:,} characters")
        yield number, line


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    return [line]


def _header_in(top: list[tuple[int, str]], named: list[str]) -> tuple[int, str, list[str]] | None:
    """Finds the header among the first lines. Returns its line number, delimiter and cells, or None.

    Of the lines above the first image, it is the one with the most known column names, or failing that the last, if it
    has as many cells as the row below it.
    """
    best, best_score = None, 0.0
    for index, (number, line) in enumerate(top):
        delimiter = max(DELIMITERS, key=lambda mark: sum(map(bool, _cells(line, mark))))
        cells, is_comment = _cells(line, delimiter), line.startswith("#") and not line[1:2].isdecimal()
        if not is_comment and (any(map(is_image_name, cells)) or _PATH_AND_REST.fullmatch(line.strip())):
            break
        below = _cells(top[index + 1][1], delimiter) if index + 1 < len(top) else []
        headings = set(map(heading, cells))
        known = sum(not headings.isdisjoint(names) for names in (PATH_HEADINGS, LABEL_HEADINGS, named))
        is_above_images = len(below) == len(cells) and any(map(is_image_name, below))
        score = known + (0.5 if is_above_images else 0) - (1.5 if is_comment else 0)
        if (
            len(cells) > 1
            and len(headings - {""}) > 1
            and score > best_score
            and not any(map(str.isdecimal, cells[:1]))
        ):
            best, best_score = (number, delimiter, cells), score
    return best


def _delimited_rows(name: str, lines: Lines, header_line: int, delimiter: str, width: int) -> Iterator[Row]:
    numbers: list[int] = []  # the line numbers of the current row, which a quoted cell may spread over several

    def texts() -> Iterator[str]:
        for number, line in dropwhile(lambda numbered: numbered[0] <= header_line, lines()):
            if numbers or not _is_comment(line, delimiter, width):
                numbers.append(number)
                yield (line if delimiter == "\t" else line.strip()) + "\n"

    try:
        for row in csv.reader(texts(), delimiter=delimiter, skipinitialspace=True, strict=True):
            cells, number = [cell.strip() for cell in row], numbers[0]
            if len(numbers) > 1 and any(_holds_a_row(cell, delimiter, width) for cell in cells):
                raise InputError(f"{name}, line {number}: opens a quote that runs into the row on line {numbers[1]}")
            numbers.clear()
            if width and any(cells[width:]):
                raise InputError(
                    f"{name}, line {number}: has {len(cells)} cells under a header of {width}. "
                    f"Put quotes around any that holds {delimiter!r}"
                )
            if any(cells):
                yield number, cells + [""] * (width - len(cells))
    except csv.Error as error:
        raise InputError(f"{name}, line {numbers[0]}: its quotes do not pair up ({error})") from None


def _holds_a_row(cell: str, delimiter: str, width: int) -> bool:
    """Whether a multi-line cell looks like rows that two stray quotes have swallowed."""
    lines = [line.split(delimiter) for line in cell.splitlines()]
    return len(lines) > 1 and any(len(cells) == width or any(map(is_image_name, cells)) for cells in lines[1:])


def _is_comment(line: str, delimiter: str, width: int) -> bool:
    """Whether a line is a comment. A row may start with a class such as #1, so a delimited comment needs "# "."""
    if not line.startswith("#"):
        return False
    cells = _cells(line, delimiter)
    return len(cells) == 1 or (line.startswith("# ") and (len(cells) != width or is_image_name(cells[0])))


def _path_first_rows(name: str, lines: Lines) -> Iterator[Row]:
    """Yields rows of an image's path and what follows it, skipping comments, titles and empty rows."""
    has_begun = False
    for number, line in lines():
        if (line := line.strip()).startswith("# ") or not line.strip(' \t,;"'):
            continue
        if found := _PATH_AND_REST.fullmatch(line):
            has_begun, (path, gap, rest) = True, found.groups()
            if not rest or (gap == " " and '"' not in rest):
                yield number, [path, rest] if rest else [path]
            elif delimiter := next((mark for mark in ",;|\t" if mark in gap), None):
                yield number, [path, *filter(None, _cells(rest, delimiter))]
            else:
                yield number, [path, rest[1:-1] if rest[0] == rest[-1] == '"' else rest]
        elif (has_begun and not line.startswith("#")) or re.search(r"[\s,;]\d+$", line):
            raise InputError(f"{name}, line {number}: should begin with an image's path, not '{line[:60]}'")


def _space_separated_rows(lines: Lines, by_position: bool) -> Iterator[Row]:
    """Yields rows that are split at spaces. Unless `by_position`, the path runs up to the numbers at the line's end."""
    for number, line in lines():
        if not line.lstrip().startswith("#"):
            words = line.split()
            numbers = next((count for count, word in enumerate(words[:0:-1]) if not word.isdecimal()), len(words) - 1)
            yield number, words if by_position else line.strip().rsplit(maxsplit=numbers)


def _table_of_objects(file: Entry, objects: Callable[[], Iterable[tuple[int, dict[str, Any]]]]) -> Table:
    header = tuple(dict.fromkeys(key for _, row in islice(objects(), HEAD_ROWS) for key in row))
    return Table(file, header, lambda: ((number, [_text(row.get(key)) for key in header]) for number, row in objects()))


def _text(value: Any) -> str:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    return "" if value is None else str(value).strip()
