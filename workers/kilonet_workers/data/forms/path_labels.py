"""Finds an image's class in its path, from a list of class names as in Darknet, or with a regular expression."""

import re
from collections.abc import Collection, Iterator

from kilonet.errors import InputError
from kilonet_workers.data.forms.names import as_text, image_stem

# Where one word ends and another begins: never between two letters, except from lower to upper case.
_EDGE = re.compile(r"(?<![^\W\d_])|(?![^\W\d_])|(?<=[a-z])(?=[A-Z])")


def class_in_name(pattern: str, name: str, where: str) -> str:
    """The class that `pattern`'s group captures from a file name. `where` names the file for the error."""
    if not ((found := re.fullmatch(pattern, stem := as_text(image_stem(name)))) and found[1]):
        raise InputError(f"{where}: '{stem}' does not match name_pattern, {pattern}")
    return found[1]


class PathLabels:
    """Finds class names in image paths. `shared` is the folder that holds all of the list's images."""

    def __init__(self, labels: Collection[str], shared: str) -> None:
        self._labels, self._shared = set(labels), f"{shared}/" if shared else ""
        self._lengths = sorted({len(label) for label in labels})

    def named_in(self, path: str) -> set[str]:
        """The classes that a path names. Whole folder names win, then whole words, so `cat` does not match `bobcat`.

        The shared folder is tried last, as a project in /home/cat says nothing about its images.
        """
        return self._classes_in(path.removeprefix(self._shared)) or self._classes_in(path)

    def _classes_in(self, path: str) -> set[str]:
        stem = image_stem(path)
        *folders, name = stem.split("/")
        if whole := self._labels.intersection(folders) or self._labels & {name}:
            return whole
        spans = [span for span in self._occurrences(stem) if not _splits_digits(stem, *span)]
        return _outermost(stem, [span for span in spans if _is_whole_word(stem, *span)] or spans)

    def _occurrences(self, text: str) -> Iterator[tuple[int, int]]:
        edges = {edge.start() for edge in _EDGE.finditer(text)}
        for start in edges:
            for end in edges.intersection(start + length for length in self._lengths):
                if text[start:end] in self._labels:
                    yield start, end


def _outermost(text: str, spans: list[tuple[int, int]]) -> set[str]:
    """The text of the spans that no other span contains, so that `hot_dog` does not also name `dog`."""
    found, reached = set(), 0
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > reached:
            found.add(text[start:end])
            reached = end
    return found


def _is_whole_word(text: str, start: int, end: int) -> bool:
    return not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum())


def _splits_digits(text: str, start: int, end: int) -> bool:
    return any(edge > 0 and re.fullmatch(r"\d\d", text[edge - 1 : edge + 1]) for edge in (start, end))
