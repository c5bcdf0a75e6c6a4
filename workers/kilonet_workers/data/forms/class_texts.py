"""Decides whether a split's labels are the names or the indices of classes, and finds each one's class index."""

import re
from typing import Literal

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.files import MAX_CLASSES
from kilonet.formats.imagenet import WNID, nfc_normalized
from kilonet.graph.tensor import HostArray
from kilonet_workers.data.ambiguity import AmbiguousDataError, first_few
from kilonet_workers.data.classes import Classes, class_index
from kilonet_workers.data.forms.class_lists import ClassList
from kilonet_workers.data.forms.scan import Scan

LabelType = Literal["name", "index"]

_NUMBERS = re.compile(r"[-+\s.,;]*\d[-+\d\s.,;]*")


class ClassTexts:
    """A split's distinct labels, which are either the names or the indices of classes.

    `places` says where each was first seen, for messages.
    """

    def __init__(self, scan: Scan, listed: ClassList | None, places: dict[str, str]) -> None:
        if len(places) > MAX_CLASSES:
            where = list(places.values())[MAX_CLASSES]
            raise InputError(f"{where}: makes more than {MAX_CLASSES:,} classes, which is the limit")
        self._scan, self._listed, self._places = scan, listed, places
        self._first_place = next(iter(places.values()), "")

    def resolve(self, usual: LabelType | None, hints: dict[str, str]) -> tuple[Classes, HostArray]:
        """The classes, and each label's index among them."""
        listed = self._listed
        if (self._scan.setting("label_type") or self._type(usual)) == "name":
            classes, indices = self._as_listed(listed) if listed else self._as_sorted_names()
        else:
            classes, indices = self._as_indices(hints)
        if listed and not listed.is_given:
            self._flag_empty_classes(listed, indices)
        return classes, np.array(indices, np.int32)

    def _type(self, usual: LabelType | None) -> LabelType:
        """Whether the labels are names or indices. A mixture is refused."""
        if self._listed and self._listed.is_given and self._places.keys() <= set(self._listed.names):
            return "name"
        if usual:
            return usual
        kinds = ["an index" if _NUMBERS.fullmatch(text) else "a name" for text in self._places]
        for text, where, kind in zip(self._places, self._places.values(), kinds, strict=True):
            if kind != kinds[0]:
                first = self._first_place.rpartition(", ")[2]
                problem = (
                    f"{where}: has {kind}, '{text[:40]}', but {first} has {kinds[0]}. Fix it, or take all as names"
                )
                raise AmbiguousDataError(problem, {"label_type": "name"})
        return "index" if "an index" in kinds else "name"

    def _as_sorted_names(self) -> tuple[Classes, list[int]]:
        """Numbers the names in sorted order. Those that differ only in Unicode normal form are merged, as NFC."""
        spellings: dict[str, str] = {}
        for text in self._places:
            spellings[nfc_normalized(text)] = nfc_normalized(text) if nfc_normalized(text) in spellings else text
        ranks = {name: rank for rank, name in enumerate(sorted(spellings.values()))}
        self._flag_letter_case(tuple(ranks))
        return Classes(tuple(ranks)), [ranks[spellings[nfc_normalized(text)]] for text in self._places]

    def _as_listed(self, listed: ClassList) -> tuple[Classes, list[int]]:
        """Looks each name up in the class list. If the user gave the list, letter case and outer spaces may differ."""
        exact = {nfc_normalized(name): index for index, name in enumerate(listed.names)}
        loose: dict[str, int] = {}
        if listed.is_given:
            for name, index in exact.items():
                loose[_folded(name)] = -1 if _folded(name) in loose else index
        indices = [exact.get(nfc_normalized(text), loose.get(_folded(text), -1)) for text in self._places]
        for text, where, index in zip(self._places, self._places.values(), indices, strict=True):
            if index < 0:
                raise InputError(f"{where}: '{text[:60]}' is not among the classes of {listed.source}")
        return Classes(listed.names, "list"), indices

    def _as_indices(self, hints: dict[str, str]) -> tuple[Classes, list[int]]:
        scan, listed = self._scan, self._listed
        first = scan.setting("first_index")
        if first is None:
            first = (listed.first_index or 0) if listed else 0
        indices = []
        for text, where in self._places.items():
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
            where, last = list(self._places.values())[indices.index(highest)], first + len(listed.names) - 1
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
        return (
            Classes(names, "hints") if names and len(set(names)) == len(names) > max(indices, default=0) else Classes()
        )

    def _flag_letter_case(self, names: tuple[str, ...]) -> None:
        merged: dict[str, str] = {}
        clashes = [
            (first, name) for name in reversed(names) if (first := merged.setdefault(_folded(name), name)) != name
        ]
        if clashes:
            one, other = clashes[0]
            where = self._places.get(other, self._first_place)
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
