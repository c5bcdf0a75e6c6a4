"""Reads the image path and the label of each row of a table, from columns that it chooses or is given."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet_workers.data.ambiguity import AmbiguousDataError, YamlKeys, first_few
from kilonet_workers.data.forms.class_columns import ClassColumns, find_class_columns
from kilonet_workers.data.forms.column_roles import (
    PLURAL_HEADINGS,
    SPLIT_HEADINGS,
    clear_label_columns,
    column_name,
    likeliest_label_column,
    path_column,
)
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.label_cells import Cell, bit_in
from kilonet_workers.data.forms.labels import Labels
from kilonet_workers.data.forms.names import as_file_name, split_role
from kilonet_workers.data.forms.scan import Scan
from kilonet_workers.data.forms.tables import (
    Row,
    heading,
    path_in,
    read_table,
)

_PRESENCE_HEADINGS = ("confidence", "present", "ispresent", "value")
_MORE_THAN_A_LABEL = re.compile(r".*\s(train|val|valid|test|-?[\d.]+)(\s.*)?|\d+\s+\D.*")


class LabelledRow(NamedTuple):
    """A table's row, reduced to its line number, image path and label."""

    line: int
    path: str
    label: Cell  # empty if it has none


class Columns:
    """A table whose path and label columns have been chosen, by the dataset.yaml or from its header."""

    def __init__(self, scan: Scan, file: Entry) -> None:
        self._scan, self.file = scan, file
        path, label = scan.setting("path_column"), scan.setting("label_column")
        content, named = scan.read(file), [name for name in (path, label) if name]
        headings = [*named, *scan.keys.get("label_columns", ())]
        self.table = table = read_table(file, content, by_position=bool(named), named=headings)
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
        self._filters = {self._column_index(key): set(values) for key, values in (scan.setting("where") or {}).items()}
        self._label_names: tuple[str, ...] = ()  # of the columns that give the labels
        self.guessed_keys: YamlKeys = {}  # those that would confirm a guess at the label column
        self.is_multi_label = bool(scan.keys.get("multi_label"))
        self._label_of, self.origin = self._labeller(head, label)

    @property
    def declared_classes(self) -> tuple[str, ...]:
        """The classes of a multi-label table that has a column for each. They count even if no row marks them."""
        return self._label_of.names if isinstance(self._label_of, ClassColumns) and self.is_multi_label else ()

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
            if self.is_multi_label and not self.declared_classes:
                self._flag_absent_labels()
        elif (
            labels
            and self.table.is_spaced
            and not self.is_multi_label
            and all(map(_MORE_THAN_A_LABEL.fullmatch, labels))
        ):
            self._scan.flag_ambiguity(
                f"{self.file}: '{labels[0][:40]}' looks like a label and more. If it is one name, put a tab before it. "
                "If they are several labels, set multi_label: true. If the label is its first word",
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

    def _labeller(self, head: Sequence[Row], named: str | None) -> tuple[Callable[[int, list[str]], Cell], str]:
        """Returns a function from a row's line number and cells to its label, and the labels' origin in words."""
        table = self.table
        if self._scan.keys.get("name_pattern") and not named:
            return lambda _, __: "", ""
        if not named and not table.header:
            return self._only_other_cell, str(self.file)
        if not named and (by_class := self._class_columns(head)):
            self.is_multi_label, self._label_names = by_class.is_multi_label, by_class.names
            return by_class, f"the {'class' if self.is_multi_label else 'one-hot'} columns of {self.file}"
        plural = [index for index, name in enumerate(table.header) if heading(name) in PLURAL_HEADINGS]
        clear = clear_label_columns(table) + (plural if self.is_multi_label else [])
        index, *self._other_label_columns = (
            [self._column_index(named)] if named else clear or [self._guess_label_column()]
        )
        self._label_column, self._label_names = index, table.header[index : index + 1]
        return (
            lambda line, cells: cells[index] or ("" if self.is_multi_label else self._refuse_blank(line)),
            f"column {column_name(table, index)!r} of {self.file}",
        )

    def _class_columns(self, head: Sequence[Row]) -> ClassColumns | None:
        if given := self._scan.setting("label_columns"):
            return ClassColumns(self.table, list(map(self._column_index, given)), self.is_multi_label)
        return find_class_columns(self._scan, self.table, head, self._path, self._filters)

    def _guess_label_column(self) -> int:
        if (guess := likeliest_label_column(self.table, list(self.table.rows()), self._path)) is None:
            raise AmbiguousDataError(
                f"{self.file}: has no column of labels, only {self._header_text}", about_layout=True
            )
        name = column_name(self.table, guess)
        problem = (
            f"{self.file}: it is not clear which of its columns holds the labels: {self._header_text}. If it is {name}"
        )
        self.guessed_keys = {"label_column": name}
        self._scan.flag_ambiguity(problem, self.guessed_keys)
        return guess

    def _refuse_blank(self, line: int) -> str:
        labels = Labels(self._scan)
        for number, cells in self.table.rows():
            for cell in cells[self._label_column :][:1]:
                labels.number(cell, self.file, number)
        labels.flag_several_labels(self.guessed_keys)  # the likelier cause, which is then reported instead
        raise AmbiguousDataError(
            f"{self.file}, line {line}: has no label. Give it one, or remove the row. If an image may have any number "
            "of labels",
            {"multi_label": True},
        )

    def _only_other_cell(self, line: int, cells: list[str]) -> Cell:
        if len(cells) > 2 and self.is_multi_label:
            return tuple(filter(None, cells[1:]))
        if len(cells) > 2:
            raise AmbiguousDataError(
                f"{self.file}, line {line}: has {len(cells)} cells, and no header says which is the label. If all "
                "after the first are labels, set multi_label: true",
                {"path_column": 1, "label_column": 2},
                about_layout=True,
                fix_intro="If the second is the label",
            )
        return cells[1] if len(cells) > 1 else ""

    def _flag_other_label_columns(self) -> None:
        """Flags a second column with a label's name, unless its values map one to one to the first's."""
        for other_column in self._other_label_columns:
            pairs = {(self._label_of(line, cells), cells[other_column]) for line, cells in self.table.rows()}
            if not len(pairs) == len({one for one, _ in pairs}) == len({other for _, other in pairs}):
                first, second = (column_name(self.table, index) for index in (self._label_column, other_column))
                problem = f"{self.file}: its columns {first} and {second} give different classes. To take {first}"
                self._scan.flag_ambiguity(problem, {"label_column": first})

    def _flag_absent_labels(self) -> None:
        """Flags a column whose 0 says that the row's label is absent from the image, as in Open Images."""
        for index, name in enumerate(self.table.header):
            if heading(name) in _PRESENCE_HEADINGS and index not in self._filters:
                bits = {cells[index]: bit_in(cells[index]) for _, cells in self.table.rows()}
                if set(bits.values()) == {True, False}:
                    where = self._scan.keys.get("where", {}) | {name: [cell for cell in bits if bits[cell]]}
                    self._scan.flag_ambiguity(
                        f"{self.file}: its column {name} may say whether a label is present. To take those that are",
                        {self._scan.split_name: {"where": where}},
                    )

    def _flag_split_columns(self) -> None:
        """Flags a column such as "split" or "is_valid" that divides the rows, unless `where` already filters them."""
        if "where" in self._scan.keys:
            return
        for index, name in enumerate(self.table.header):
            if re.fullmatch(SPLIT_HEADINGS, heading(name)) and name not in self._label_names:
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
