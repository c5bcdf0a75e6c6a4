"""Works out which columns of a table hold the image paths and the labels."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet_workers.data.ambiguity import AmbiguousDataError, YamlKeys, first_few
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.names import as_file_name, split_role
from kilonet_workers.data.forms.scan import Scan
from kilonet_workers.data.forms.tables import (
    LABEL_HEADINGS,
    PATH_HEADINGS,
    Row,
    Table,
    heading,
    is_image_name,
    path_in,
    read_table,
)

LIKELY_LABELS = "label|class|categ|target|species|breed|diagnos|^dx$"

_ONE_HOT_FILE = "_classes.csv"
_BIT = re.compile(r"([01])(\.0*)?(e[+-]?0+)?|(true)|false", re.IGNORECASE)
_SPLIT_HEADINGS = r"(data)?(set|split)|subset|phase|stage|partition|usage|mode|(is)?(train(ing)?|val(id|idation)?|test)"
_NOT_LABELS = r"width|height|(roi|b?box|bbox).*|[xy](\d|min|max)|(image)?id|index|unnamed\d*|"
_MORE_THAN_A_LABEL = re.compile(r".*\s(train|val|valid|test|-?[\d.]+)(\s.*)?|\d+\s+\D.*")


class LabelledRow(NamedTuple):
    """A table's row, reduced to its line number, image path and label."""

    line: int
    path: str
    label: str  # empty if it has none


def path_column(table: Table, head: Sequence[Row]) -> int | None:
    """The column that holds image file names, or failing that has a name such as "path". None if it is unclear."""
    if not table.header:
        return 0
    headings = list(map(heading, table.header))
    known = [headings.index(name) for name in PATH_HEADINGS if name in headings]
    of_images = [index for index in range(len(headings)) if any(is_image_name(cells[index]) for _, cells in head)]
    if of_images:
        return next((index for index in known if index in of_images), of_images[0] if len(of_images) == 1 else None)
    return next(iter(known), None)


def clear_label_columns(table: Table) -> list[int]:
    """The columns with a standard name for labels, such as "label" or "class", the best first."""
    headings = list(map(heading, table.header))
    return [index for name in LABEL_HEADINGS for index, found in enumerate(headings) if found == name]


def bit_in(cell: str) -> bool | None:
    """Parses 0 or 1 as spreadsheets, pandas and NumPy write them, such as TRUE or 1.0. None for anything else."""
    found = _BIT.fullmatch(cell)
    return (found[1] == "1" or bool(found[4])) if found else None


def one_hot_columns(table: Table, head: Sequence[Row], path: int) -> list[int]:
    """The class columns of a one-hot table, in which each row has exactly one 1. Empty for any other table."""
    others = [index for index, name in enumerate(table.header) if index != path and name]
    bits = ([bit_in(cells[index]) for index in others] for _, cells in head)
    is_one_hot = (
        len(others) > 1
        and not clear_label_columns(table)
        and all(None not in row and sum(map(bool, row)) == 1 for row in bits)
    )
    return others if is_one_hot or table.file.name.lower() == _ONE_HOT_FILE else []


def has_clear_labels(table: Table) -> bool:
    if not table.header:
        return all(len(cells) == 2 for _, cells in table.head())
    return bool(
        clear_label_columns(table) or one_hot_columns(table, table.head(), path_column(table, table.head()) or 0)
    )


def likeliest_label_column(table: Table, rows: Sequence[Row], path: int) -> int | None:
    """Guesses the label column by its name, and then by having few values. The guess is only ever suggested."""

    def unlikeliness(index: int) -> tuple[bool, int]:
        is_likely = table.header and re.search(LIKELY_LABELS, heading(table.header[index]))
        return not is_likely, len({cells[index] for _, cells in rows})

    width = min(len(cells) for _, cells in rows)
    others = [index for index in range(width) if index != path]
    others = [
        index for index in others if not (table.header and re.fullmatch(_NOT_LABELS, heading(table.header[index])))
    ]
    return min([index for index in others if unlikeliness(index)[1] > 1] or others, key=unlikeliness, default=None)


def column_name(table: Table, index: int) -> str | int:
    """How a dataset.yaml refers to a column: by its name if that is unique, or else by its position from 1."""
    return table.header[index] if table.header and table.header.count(table.header[index]) == 1 else index + 1


class Columns:
    """A table whose path and label columns have been chosen, by the dataset.yaml or from its header."""

    def __init__(self, scan: Scan, file: Entry) -> None:
        self._scan, self.file = scan, file
        path, label = scan.setting("path_column"), scan.setting("label_column")
        content, named = scan.read(file), [name for name in (path, label) if name]
        self.table = table = read_table(file, content, by_position=bool(named), named=named)
        if not (head := table.head()):
            raise AmbiguousDataError(
                f"{file}: has no row of an image" if content.strip() else f"{file}: is empty", about_layout=True
            )
        found = self._column_index(path) if path else path_column(table, head)
        if found is None:
            raise AmbiguousDataError(
                f"{file}: it is not clear which of its columns names the images: {self._header_text}", about_layout=True
            )
        self._path = found
        self._other_label_columns: list[int] = []  # further columns with a label's name
        self._label_of, self.origin = self._labeller(head, label)
        self._filters = {self._column_index(key): set(values) for key, values in (scan.setting("where") or {}).items()}

    def rows(self) -> Iterator[LabelledRow]:
        """Yields the rows that pass the dataset.yaml's `where` filter."""
        suffix = self._scan.setting("suffix") or ""
        suffix = f".{suffix}" if suffix.isalnum() else suffix
        for line, cells in self.table.rows():
            try:
                if self._filters and not all(cells[index] in values for index, values in self._filters.items()):
                    continue
                path, label = cells[self._path], self._label_of(line, cells)
            except IndexError:
                raise InputError(f"{self.file}, line {line}: has only {len(cells)} cells") from None
            if not path or "\n" in label or "\0" in path:
                raise InputError(f"{self.file}, line {line}: should hold an image's path and a label of one line")
            if suffix and not path.lower().endswith(suffix.lower()):
                path += suffix
            try:
                yield LabelledRow(line, as_file_name(path_in(path)), label)
            except UnicodeError:
                raise InputError(f"{self.file}, line {line}: its path is not text") from None

    def flag_other_columns(self, labels: Sequence[str]) -> None:
        """Flags columns that would change the result. Call it after reading, with the distinct labels."""
        if self.table.header:
            self._flag_other_label_columns()
            self._flag_split_columns()
        elif labels and self.table.is_spaced and all(map(_MORE_THAN_A_LABEL.fullmatch, labels)):
            self._scan.flag_ambiguity(
                f"{self.file}: '{labels[0][:40]}' looks like a label and more. If it is one name, put a tab before it. "
                "If the label is its first word",
                {"path_column": 1, "label_column": 2},
            )

    @property
    def _header_text(self) -> str:
        return first_few(self.table.header, 12)

    def _column_index(self, name: str) -> int:
        """The index of a column that the dataset.yaml gives by name, or by position from 1."""
        header = self.table.header
        found = [index for index, column in enumerate(header) if column == name]
        found = found or [index for index, column in enumerate(header) if heading(column) == heading(name)]
        if len(found) == 1:
            return found[0]
        if not found and name.isdecimal() and len(name) < 6 and 0 < int(name) <= (len(header) or int(name)):
            return int(name) - 1
        count = f"{len(found)} columns" if found else "no column"
        advice = f"its columns are {self._header_text}" if header else "it has no header, so give a number from 1"
        raise InputError(f"{self.file}: has {count} called '{name}'; {advice}")

    def _labeller(self, head: Sequence[Row], named: str | None) -> tuple[Callable[[int, list[str]], str], str]:
        """Returns a function from a row's line number and cells to its label, and the labels' origin in words."""
        table = self.table
        if self._scan.keys.get("name_pattern") and not named:
            return lambda _, __: "", ""
        if not named and not table.header:
            return self._only_other_cell, str(self.file)
        if not named and (hot := one_hot_columns(table, head, self._path)):
            return lambda line, cells: self._hot_column(hot, line, cells), f"the one-hot columns of {self.file}"
        index, *self._other_label_columns = (
            [self._column_index(named)] if named else clear_label_columns(table) or [self._guess_label_column()]
        )
        return (
            lambda line, cells: cells[index] or self._refuse_blank(line),
            f"column {column_name(table, index)!r} of {self.file}",
        )

    def _guess_label_column(self) -> int:
        if (guess := likeliest_label_column(self.table, list(self.table.rows()), self._path)) is None:
            raise AmbiguousDataError(
                f"{self.file}: has no column of labels, only {self._header_text}", about_layout=True
            )
        name = column_name(self.table, guess)
        problem = (
            f"{self.file}: it is not clear which of its columns holds the labels: {self._header_text}. If it is {name}"
        )
        self._scan.flag_ambiguity(problem, {"label_column": name})
        return guess

    def _refuse_blank(self, line: int) -> str:
        raise InputError(f"{self.file}, line {line}: has no label. Give it one, or remove the row")

    def _only_other_cell(self, line: int, cells: list[str]) -> str:
        if len(cells) > 2:
            raise AmbiguousDataError(
                f"{self.file}, line {line}: has {len(cells)} cells, and no header says which is the label",
                {"path_column": 1, "label_column": 2},
                about_layout=True,
            )
        return cells[1] if len(cells) > 1 else ""

    def _hot_column(self, columns: Sequence[int], line: int, cells: list[str]) -> str:
        header = self.table.header
        if invalid := [index for index in columns if cells[index] and bit_in(cells[index]) is None]:
            index = invalid[0]
            raise InputError(
                f"{self.file}, line {line}: has '{cells[index][:40]}' under {header[index]}, but each column is a "
                "class, and should hold 0 or 1"
            )
        if len(marked := [header[index] for index in columns if bit_in(cells[index])]) != 1:
            found = first_few(marked) or "no class"
            raise InputError(f"{self.file}, line {line}: marks {found}, and an image needs a 1 under just one class")
        return marked[0]

    def _flag_other_label_columns(self) -> None:
        """Flags a second column with a label's name, unless its values map one to one to the first's."""
        for other_column in self._other_label_columns:
            pairs = {(self._label_of(line, cells), cells[other_column]) for line, cells in self.table.rows()}
            if not len(pairs) == len({one for one, _ in pairs}) == len({other for _, other in pairs}):
                first, second = (
                    column_name(self.table, index) for index in (clear_label_columns(self.table)[0], other_column)
                )
                problem = f"{self.file}: its columns {first} and {second} give different classes. To take {first}"
                self._scan.flag_ambiguity(problem, {"label_column": first})

    def _flag_split_columns(self) -> None:
        """Flags a column such as "split" or "is_valid" that divides the rows, unless `where` already filters them."""
        if "where" in self._scan.keys:
            return
        for index, name in enumerate(self.table.header):
            if re.fullmatch(_SPLIT_HEADINGS, heading(name)) and name not in self.origin.split("'")[1::2]:
                values = {cells[index] for _, cells in self.table.rows()}
                if splits := self._split_filters(name, values):
                    problem = f"{self.file}: its column {name} assigns the rows to splits"
                    self._scan.flag_ambiguity(f"{problem}. To take each split's own rows", splits)

    def _split_filters(self, name: str, values: set[str]) -> YamlKeys | None:
        """The `train` and `val` keys that filter on this column, or None if its values do not name two splits."""
        if marks := split_role(heading(name).removeprefix("is")):
            rest = "val" if marks == "train" else "train"
            roles = {value: marks if bit_in(value) else rest for value in values if bit_in(value) is not None}
        else:
            roles = {value: role for value in values if (role := split_role(value))}
        by_role = {role: sorted(value for value in roles if roles[value] == role) for role in ("train", "val", "test")}
        if not by_role["train"] or not (others := by_role["val"] or by_role["test"]):
            return None
        path = self._scan.tree.relative(self.file)
        return {
            "train": {"path": path, "where": {name: by_role["train"]}},
            "val": {"path": path, "where": {name: others}},
        }
