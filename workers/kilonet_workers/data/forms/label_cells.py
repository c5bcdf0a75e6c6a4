"""Parses a cell that holds several labels: between separators, as a list, or as a 0 or 1 for each class."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

from kilonet.errors import InputError

# What labels one image: its text, or the labels of a reader that has already told them apart.
Cell = str | tuple[str, ...]

NO_SEPARATOR = "none"

_BIT = re.compile(r"([01])(\.0*)?(e[+-]?0+)?|(true)|false", re.IGNORECASE)
_QUOTED = r"""'(?:[^'\\]|\\['"\\])*'|"(?:[^"\\]|\\['"\\])*\""""
_LIST_OF_QUOTED = re.compile(rf"[\[({{]\s*(?:(?:{_QUOTED})[\s,]*)+[\])}}]")
_NUMBERS = re.compile(r"[\d.\s]*")
_RARE_IN_NAMES, _COMMON_IN_NAMES = "|;", ",+/ "


def bit_in(cell: str) -> bool | None:
    """Parses 0 or 1 as spreadsheets, pandas and NumPy write them, such as TRUE or 1.0. None for anything else."""
    found = _BIT.fullmatch(cell)
    return (found[1] == "1" or bool(found[4])) if found else None


def list_in(text: str) -> tuple[str, ...] | None:
    """The items of a list as JSON, Python or NumPy writes it, such as ['cat', 'dog'] or [0 3]. None for other text."""
    is_bracketed = text.startswith("[") and text.endswith("]")
    with suppress(ValueError, RecursionError):
        if is_bracketed and all(isinstance(item, str | int | float) for item in json.loads(text)):
            return tuple(str(item).strip() for item in json.loads(text) if str(item).strip())
    # One at a time, as Python would join NumPy's ['cat' 'dog'] into one string.
    if _LIST_OF_QUOTED.fullmatch(text):
        return tuple(filter(None, (ast.literal_eval(item).strip() for item in re.findall(_QUOTED, text))))
    if is_bracketed and set(inner := text[1:-1]).isdisjoint("[]{}"):
        return separated(inner, " " if _NUMBERS.fullmatch(inner) else ",")
    return None


def separated(text: str, separator: str | None) -> tuple[str, ...]:
    """The labels between separators, without the spaces around them. A space stands for any white space."""
    parts = [text] if separator in (None, NO_SEPARATOR) else text.split(None if separator == " " else separator)
    return tuple(filter(None, map(str.strip, parts)))


def likely_separator(texts: Collection[str], *, is_expected: bool = False) -> tuple[str, str] | None:
    """A separator that seems to join labels in these distinct texts, and a text that has it. It is only suggested.

    Names have spaces and commas too, so unless a separator `is_expected`, those count only if they join numbers, or if
    the texts are combinations of fewer words.
    """
    for separator in _RARE_IN_NAMES + _COMMON_IN_NAMES:
        parts = {text: separated(text, separator) for text in texts}
        if example := next((text for text in texts if len(parts[text]) > 1), None):
            uses = Counter(part for own in parts.values() for part in set(own))
            is_reused = max(uses.values()) > 1 if separator in _RARE_IN_NAMES else len(uses) < len(texts)
            if is_expected or is_reused or all(map(str.isdecimal, uses)):
                return separator, example
    return None


def multi_hot_width(rows: Sequence[tuple[str, ...]], places: Sequence[str]) -> int:
    """The number of classes if each row holds a 0 or 1 for every class, or else 0. `places` name the rows for errors.

    As class indices, such rows would repeat a label, or all be the same.
    """
    widths = [len(row) if all(bit_in(item) is not None for item in row) else 0 for row in rows]
    if max(widths) < 3 and set(widths) != {2}:
        return 0
    width = Counter(filter(None, widths)).most_common(1)[0][0]
    for place, found in zip(places, widths, strict=True):
        if found != width:
            model = places[widths.index(width)].rpartition(", ")[2]
            raise InputError(f"{place}: should hold a 0 or 1 for each of {width} classes, as {model} does")
    return width
