"""Reads the labels of a table that has a column of 0 and 1 for each class."""

import re
from collections import Counter
from collections.abc import Container, Sequence

from kilonet.errors import InputError
from kilonet_workers.data.ambiguity import AmbiguousDataError, YamlKeys, first_few
from kilonet_workers.data.forms.column_roles import (
    ONE_HOT_FILE,
    ROW_NUMBERS,
    SPLIT_HEADINGS,
    clear_label_columns,
    column_name,
    has_likely_heading,
    one_hot_columns,
)
from kilonet_workers.data.forms.label_cells import Cell, bit_in
from kilonet_workers.data.forms.scan import Scan
from kilonet_workers.data.forms.tables import Row, Table, heading

# CelebA writes it in place of 0, and CheXpert beside 0, for "uncertain".
_MINUS_ONE = ("-1", "-1.0")


class ClassColumns:
    """Called with a row's line number and cells, gives the class that it marks, or all of them if `is_multi_label`."""

    def __init__(self, table: Table, columns: Sequence[int], is_multi_label: bool) -> None:
        self._table, self._columns, self.is_multi_label = table, columns, is_multi_label
        self.names = tuple(table.header[index] for index in columns)
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise InputError(f"{table.file}: has two columns of the class '{repeated[0]}'. Keep one")
        self._first_line: dict[bool, int] = {}  # of a -1 (True), and of a 0 or an empty cell (False)

    def __call__(self, line: int, cells: list[str]) -> Cell:
        marked = tuple(
            self._table.header[index] for index in self._columns if self._is_marked(line, index, cells[index])
        )
        if self.is_multi_label:
            return marked
        if len(marked) != 1:
            raise AmbiguousDataError(
                f"{self._table.file}, line {line}: marks {first_few(marked) or 'no class'}, and an image needs a 1 "
                "under just one class. If it may have any number of labels",
                {"multi_label": True},
            )
        return marked[0]

    def _is_marked(self, line: int, column: int, cell: str) -> bool:
        if bit := bit_in(cell):
            return True
        is_minus_one = cell in _MINUS_ONE
        if cell and bit is None and not is_minus_one:
            raise InputError(
                f"{self._table.file}, line {line}: has '{cell[:40]}' under {self._table.header[column]}, but each "
                "column is a class, and should hold 0 or 1. If some are not classes, name the others in label_columns"
            )
        self._first_line.setdefault(is_minus_one, line)
        if len(self._first_line) == 2:
            raise InputError(
                f"{self._table.file}, line {self._first_line[True]}: has -1, and line {self._first_line[False]} has 0 "
                "or an empty cell, so -1 may mean uncertain. Replace each -1 with 0 or 1"
            )
        return False


def find_class_columns(
    scan: Scan, table: Table, head: Sequence[Row], path: int, filtered: Container[int]
) -> ClassColumns | None:
    """The table's class columns, if it has such. Flags them unless they are one-hot, or all that it could have.

    `filtered` are the columns that the dataset.yaml's `where` names.
    """
    is_declared = scan.keys.get("multi_label")
    hot = one_hot_columns(table, head, path)
    if hot and (not is_declared or table.file.name.lower() == ONE_HOT_FILE):
        return ClassColumns(table, hot, bool(is_declared))
    if is_declared is False or (clear_label_columns(table) and not is_declared):
        return None
    others = [index for index in _other_columns(table, path) if index not in filtered]
    splits = {index for index in others if re.fullmatch(SPLIT_HEADINGS, heading(table.header[index]))}
    # "train" is also a class of Pascal VOC and of COCO.
    bits = [index for index in multi_hot_columns(table, head, path) if index in others]
    bits = [index for index in bits if index not in splits or heading(table.header[index]) == "train"]
    if len(bits) < 2:
        return None
    fix: YamlKeys = {} if is_declared else {"multi_label": True}
    if {*bits, *splits} != {*others} or {*splits, *clear_label_columns(table)}.intersection(bits):
        fix["label_columns"] = [column_name(table, index) for index in bits]
    found = ClassColumns(table, bits, is_multi_label=True)
    if fix:
        scan.flag_ambiguity(
            f"{table.file}: its columns {first_few(found.names, 12)} hold 0 and 1. If one column gives an image's only "
            "class, name it in label_column. If these are the classes, and an image may have any number of them",
            fix,
        )
    return found


def multi_hot_columns(table: Table, head: Sequence[Row], path: int) -> list[int]:
    """The columns of 0 and 1 in a table that has several, and no other column that seems to hold the labels."""
    others = _other_columns(table, path)
    bits = [index for index in others if _holds_bits([cells[index] for _, cells in head if cells[index]])]
    is_labelled_otherwise = any(has_likely_heading(table, index) for index in others if index not in bits)
    is_marked = any(bit_in(cells[index]) for _, cells in head for index in bits)
    return bits if len(bits) > 1 and is_marked and not is_labelled_otherwise else []


def _other_columns(table: Table, path: int) -> list[int]:
    return [
        index
        for index, name in enumerate(table.header)
        if index != path and not re.fullmatch(ROW_NUMBERS, heading(name))
    ]


def _holds_bits(cells: Sequence[str]) -> bool:
    """A few stray cells are allowed, so that they are reported and their class is not left out."""
    return 4 * sum(bit_in(cell) is None and cell not in _MINUS_ONE for cell in cells) <= len(cells)
