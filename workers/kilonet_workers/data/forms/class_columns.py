"""Reads the labels of a table that has a column of 0 and 1 for each class."""

from collections.abc import Sequence

from kilonet.errors import InputError
from kilonet_workers.data.ambiguity import AmbiguousDataError, first_few
from kilonet_workers.data.forms.label_cells import Cell, bit_in
from kilonet_workers.data.forms.tables import Row, Table

# CelebA writes it in place of 0, and CheXpert beside 0, for "uncertain".
_MINUS_ONE = ("-1", "-1.0")


def holds_bits(rows: Sequence[Row], column: int) -> bool:
    """Whether a column could be a class's in all those rows."""
    return all(cells[column] in ("", *_MINUS_ONE) or bit_in(cells[column]) is not None for _, cells in rows)


class ClassColumns:
    """Called with a row's line number and cells, gives the class that it marks, or all of them if `is_multi_label`."""

    def __init__(self, table: Table, columns: Sequence[int], is_multi_label: bool) -> None:
        self._table, self.columns, self._is_multi_label = table, columns, is_multi_label
        self._first_line: dict[bool, int] = {}  # of a -1 (True), and of a 0 or an empty cell (False)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._table.header[index] for index in self.columns)

    def __call__(self, line: int, cells: list[str]) -> Cell:
        marked = tuple(
            self._table.header[index] for index in self.columns if self._is_marked(line, index, cells[index])
        )
        if self._is_multi_label:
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
