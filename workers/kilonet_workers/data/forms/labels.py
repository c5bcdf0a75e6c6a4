"""Turns the label texts that a reader finds into classes and class indices. Every reader goes through here."""

import re
from typing import Literal

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.files import MAX_CLASSES
from kilonet.formats.imagenet import WNID, nfc_normalized
from kilonet_workers.data.ambiguity import AmbiguousDataError, first_few
from kilonet_workers.data.classes import Classes, class_index
from kilonet_workers.data.forms.class_lists import ClassList
from kilonet_workers.data.forms.scan import Scan
from kilonet_workers.data.split import Split

LabelType = Literal["name", "index"]

_NUMBERS = re.compile(r"[-+\s.,;]*\d[-+\d\s.,;]*")


class Labels:
    """Collects a split's distinct label texts.

    Each gets a provisional number when it is first seen. `finish` decides whether the texts are names or indices, and
    replaces those numbers with class indices.
    """

    def __init__(self, scan: Scan, listed: ClassList | None = None) -> None:
        self._scan, self.listed = scan, listed
        self.numbers: dict[str, int] = {}
        self._first_seen: list[str] = []  # where each text was first seen, for messages

    def number(self, text: str, where: object, line: int = 0) -> int:
        """The provisional number of a label text. `where` and `line` say where it was found."""
        if (number := self.numbers.get(text)) is None:
            number = self.numbers[text] = len(self._first_seen)
            self._first_seen.append(f"{where}, line {line}" if line else str(where))
            if number == MAX_CLASSES:
                raise InputError(f"{where}: makes more than {MAX_CLASSES:,} classes, which is the limit")
        return number

    def finish(
        self, source: str, form: str, origin: str, usual: LabelType | None = None, hints: dict[str, str] | None = None
    ) -> Split:
        """Returns the split, with its classes and final labels.

        `origin` says in words where the labels came from. `usual` is the type of label that this form has, if it has
        one. `hints` are names for indices, keyed by the index as text.
        """
        scan, listed = self._scan, self.listed
        if (scan.setting("label_type") or self._type(usual)) == "name":
            classes, indices = self._as_listed(listed) if listed else self._as_sorted_names()
        else:
            classes, indices = self._as_indices(hints or {})
        if listed and not listed.is_given:
            self._flag_empty_classes(listed, indices)
        scan.provenance.labels = origin + (f", with the classes of {listed.source}" if listed else "")
        labels = np.array(indices, np.int32)[np.array(scan.builder.labels, np.intp)]
        return scan.builder.finish(source, form, classes, labels)

    def _type(self, usual: LabelType | None) -> LabelType:
        """Whether the labels are names or indices. A mixture is refused."""
        if self.listed and self.listed.is_given and self.numbers.keys() <= set(self.listed.names):
            return "name"
        if usual:
            return usual
        kinds = ["an index" if _NUMBERS.fullmatch(text) else "a name" for text in self.numbers]
        for text, where, kind in zip(self.numbers, self._first_seen, kinds, strict=True):
            if kind != kinds[0]:
                first = self._first_seen[0].rpartition(", ")[2]
                problem = (
                    f"{where}: has {kind}, '{text[:40]}', but {first} has {kinds[0]}. Fix it, or take all as names"
                )
                raise AmbiguousDataError(problem, {"label_type": "name"})
        return "index" if "an index" in kinds else "name"

    def _as_sorted_names(self) -> tuple[Classes, list[int]]:
        """Numbers the names in sorted order. Those that differ only in Unicode normal form are merged, as NFC."""
        spellings: dict[str, str] = {}
        for text in self.numbers:
            spellings[nfc_normalized(text)] = nfc_normalized(text) if nfc_normalized(text) in spellings else text
        ranks = {name: rank for rank, name in enumerate(sorted(spellings.values()))}
        self._flag_letter_case(tuple(ranks))
        return Classes(tuple(ranks)), [ranks[spellings[nfc_normalized(text)]] for text in self.numbers]

    def _as_listed(self, listed: ClassList) -> tuple[Classes, list[int]]:
        """Looks each name up in the class list. If the user gave the list, letter case and outer spaces may differ."""
        exact = {nfc_normalized(name): index for index, name in enumerate(listed.names)}
        loose: dict[str, int] = {}
        if listed.is_given:
            for name, index in exact.items():
                loose[_folded(name)] = -1 if _folded(name) in loose else index
        indices = [exact.get(nfc_normalized(text), loose.get(_folded(text), -1)) for text in self.numbers]
        for text, where, index in zip(self.numbers, self._first_seen, indices, strict=True):
            if index < 0:
                raise InputError(f"{where}: '{text[:60]}' is not among the classes of {listed.source}")
        return Classes(listed.names, "list"), indices

    def _as_indices(self, hints: dict[str, str]) -> tuple[Classes, list[int]]:
        scan, listed = self._scan, self.listed
        first = scan.setting("first_index")
        if first is None:
            first = (listed.first_index or 0) if listed else 0
        indices = []
        for text, where in zip(self.numbers, self._first_seen, strict=True):
            try:
                # pandas writes 3.0 once a column has had a gap.
                indices.append(class_index(re.sub(r"(?<=\d)\.0+$", "", text), where) - first)
            except InputError as error:
                raise AmbiguousDataError(
                    f"{error}. Fix it, or take the labels as names", {"label_type": "name"}
                ) from None
            if indices[-1] < 0:
                raise InputError(f"{where}: has label {text}, but the first class's index is {first}")
        if not listed:
            return self._hinted(hints, indices, first), indices
        if (highest := max(indices, default=0)) >= len(listed.names):
            where, last = self._first_seen[indices.index(highest)], first + len(listed.names) - 1
            problem = f"{where}: has label {first + highest}, but the class list names only {first} to {last}"
            if not first and min(indices) > 0 and highest == len(listed.names):
                raise AmbiguousDataError(f"{problem}. If the labels count from 1", {"first_index": 1})
            raise InputError(f"{problem}. Complete {listed.source}")
        return Classes(listed.names, "list"), indices

    @staticmethod
    def _hinted(hints: dict[str, str], indices: list[int], first: int) -> Classes:
        """Classes named by the hints, or unnamed ones unless the hints give distinct names up to the highest index."""
        by_index = {index - first: name for text, name in hints.items() if (index := int(float(text))) >= first}
        names = tuple(by_index.get(index, str(index)) for index in range(max(by_index, default=-1) + 1))
        return Classes(names, "hints") if names and len(set(names)) == len(names) > max(indices) else Classes()

    def _flag_letter_case(self, names: tuple[str, ...]) -> None:
        merged: dict[str, str] = {}
        clashes = [
            (first, name) for name in reversed(names) if (first := merged.setdefault(_folded(name), name)) != name
        ]
        if clashes:
            one, other = clashes[0]
            where = self._first_seen[self.numbers[other]] if other in self.numbers else self._first_seen[0]
            self._scan.flag_ambiguity(
                f"{where}: the classes '{other}' and '{one}' differ only in letter case or spaces. Spell them "
                "alike, or list the classes: one spelling makes them one class, and both make them two",
                {"classes": sorted(merged.values())},
                about_classes=True,
            )

    def _flag_empty_classes(self, listed: ClassList, indices: list[int]) -> None:
        """Flags a class list beside the data that names a class without training images.

        A title or a stray line in it would shift every name. ImageNet's full list is allowed beside a subset of its
        classes.
        """
        self._flag_letter_case(listed.names)
        used = set(indices)
        empty = [name for index, name in enumerate(listed.names) if index not in used and not WNID.match(name)]
        if empty and used and self._scan.is_training:
            self._scan.flag_ambiguity(
                f"{listed.source}: lists {first_few(map(repr, empty))}, of which there is no training image. "
                "Fix the list, or keep it as it is",
                {"classes": listed.path},
            )


def _folded(name: str) -> str:
    return nfc_normalized(name).casefold().strip()
