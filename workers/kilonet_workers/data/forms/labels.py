"""Turns the label texts that a reader finds into classes and class indices. Every reader goes through here."""

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.files import index_names
from kilonet.graph.tensor import HostArray
from kilonet_workers.data.ambiguity import Ambiguity, YamlKeys
from kilonet_workers.data.classes import Classes
from kilonet_workers.data.forms.class_lists import ClassList
from kilonet_workers.data.forms.class_texts import ClassTexts, LabelType
from kilonet_workers.data.forms.label_cells import (
    NO_SEPARATOR,
    Cell,
    bit_in,
    likely_separator,
    list_in,
    multi_hot_width,
    separated,
)
from kilonet_workers.data.forms.scan import Scan
from kilonet_workers.data.label_sets import from_pairs
from kilonet_workers.data.split import Split

_MISSING = ("NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null")


class Labels:
    """Collects the distinct cells that label a split's samples.

    Each gets a provisional number when it is first seen. `finish` finds the labels in the cells, decides whether they
    are names or indices, and replaces those numbers with class indices.
    """

    def __init__(self, scan: Scan, listed: ClassList | None = None) -> None:
        self._scan, self.listed = scan, listed
        self.numbers: dict[Cell, int] = {}
        self._first_seen: list[str] = []  # where each cell was first seen, for messages
        self.has_row_for_each_label = False  # whether an image's labels have been seen in several rows

    def number(self, cell: Cell, where: object, line: int = 0) -> int:
        """The provisional number of a cell. `where` and `line` say where it was found."""
        if (number := self.numbers.get(cell)) is None:
            number = self.numbers[cell] = len(self._first_seen)
            self._first_seen.append(f"{where}, line {line}" if line else str(where))
        return number

    @property
    def texts(self) -> list[str]:
        """The cells that are text."""
        return [cell for cell in self.numbers if isinstance(cell, str)]

    def flag_several_labels(self, keys: YamlKeys | None = None) -> None:
        """Flags cells that seem to hold several labels, unless the dataset.yaml says whether they do.

        This comes before any earlier ambiguity, so `keys` are those that would settle them too.
        """
        if "multi_label" in self._scan.keys or (self.listed and self.numbers.keys() <= set(self.listed.names)):
            return
        fix = (keys or {}) | {"multi_label": True}
        example = next((text for text in self.texts if (items := list_in(text)) is not None and len(items) != 1), None)
        if example is None and (found := likely_separator(self.texts)):
            fix["label_separator"], example = found
        if example is None:
            return
        if any(map(str.isalpha, example)):
            problem = f"'{example[:60]}' looks like several labels. If it is one class, set multi_label: false"
        else:
            problem = f"should hold a class index, not '{example[:60]}'"
        problem += ". If an image may have any number of labels"
        where = self._first_seen[self.numbers[example]]
        self._scan.provenance.ambiguities.insert(0, Ambiguity(f"{where}: {problem}", fix, about_classes=True))

    def finish(
        self, source: str, form: str, origin: str, usual: LabelType | None = None, hints: dict[str, str] | None = None
    ) -> Split:
        """Returns the split, with its classes and final labels.

        `origin` says in words where the labels came from. `usual` is the type of label that this form has, if it has
        one. `hints` are names for indices, keyed by the index as text.
        """
        scan, listed = self._scan, self.listed
        scan.provenance.labels = origin + (f", with the classes of {listed.source}" if listed else "")
        is_multi_label = scan.setting("multi_label") or len(self.texts) < len(self.numbers)
        if is_multi_label and self.numbers:
            classes, by_cell = self._as_sets(source, usual, hints or {})
        else:
            places = dict(zip(self.texts, self._first_seen, strict=True))
            classes, by_cell = ClassTexts(scan, listed, places).resolve(usual, hints or {})
        split = scan.builder.finish(source, form, classes, by_cell[np.array(scan.builder.labels, np.intp)])
        if is_multi_label and split.labels.max() < 0:
            raise InputError(f"{source}: none of its images has a label in {origin}")
        return split.as_multi_label() if is_multi_label else split

    def _as_sets(self, source: str, usual: LabelType | None, hints: dict[str, str]) -> tuple[Classes, HostArray]:
        """The classes, and each cell's row of class indices."""
        scan, listed, rows = self._scan, self.listed, self._labels_in_cells()
        if width := multi_hot_width(rows, self._first_seen):
            if listed and len(listed.names) != width:
                raise InputError(
                    f"{source}: has a 0 or 1 for {width} classes, but {listed.source} names {len(listed.names)}"
                )
            names = tuple(hints.values()) if len(set(hints.values())) == width else index_names(width)
            classes = Classes(listed.names, "list") if listed else Classes(names, "hints")
            cells, indices = np.nonzero([[bit_in(item) for item in row] for row in rows])
            return classes, from_pairs(cells, indices, len(rows))
        places: dict[str, str] = {}
        for row, where in zip(rows, self._first_seen, strict=True):
            places |= {text: where for text in row if text not in places}
        if not listed and (missing := next((text for text in _MISSING if text in places), None)):
            problem = f"{places[missing]}: has '{missing}'. If that means no label, empty the cell. If it is a class"
            scan.flag_ambiguity(problem, {"classes": sorted(places)}, about_classes=True)
        classes, indices = ClassTexts(scan, listed, places).resolve(usual, hints)
        index_of = dict(zip(places, indices.tolist(), strict=True))
        cells = np.arange(len(rows)).repeat(list(map(len, rows)))
        return classes, from_pairs(cells, np.array([index_of[text] for row in rows for text in row], int), len(rows))

    def _labels_in_cells(self) -> list[tuple[str, ...]]:
        """Each cell's labels. Flags a separator that the cells seem to have, if none has been found in them."""
        scan = self._scan
        lists = [list_in(cell) if isinstance(cell, str) else cell for cell in self.numbers]
        separator = scan.setting("label_separator") if None in lists else None
        rows = [
            separated(str(cell), separator) if items is None else items
            for cell, items in zip(self.numbers, lists, strict=True)
        ]
        are_listed = self.listed and set(self.texts) <= {"", *self.listed.names}
        if separator != NO_SEPARATOR and not are_listed and max(map(len, rows)) < 2:
            is_expected = bool(separator) or not self.has_row_for_each_label
            if found := likely_separator(self.texts, is_expected=is_expected):
                scan.flag_ambiguity(
                    f"{self._first_seen[self.numbers[found[1]]]}: '{found[1][:60]}' may be several labels. If it is "
                    f"one, set label_separator: {NO_SEPARATOR}. If {found[0]!r} separates them",
                    {"label_separator": found[0]},
                    about_classes=True,
                )
        return rows
