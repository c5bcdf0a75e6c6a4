"""Lists of class names: found beside the data, or given in a dataset.yaml."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet.formats.files import MAX_CLASSES
from kilonet.formats.imagenet import WNID, nfc_normalized
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.scan import CLASS_LIST, Scan
from kilonet_workers.data.forms.structured import json_value, matlab_variables

_NUMBERED = (
    re.compile(r"(?P<index>\d{1,7})[\s,;:]+(?P<name>.+)"),
    re.compile(r"(?P<name>.*[^\s,;:])[\s,;:]+(?P<index>\d{1,7})"),
)


class ClassList(NamedTuple):
    """Class names in index order, and where they came from."""

    source: str
    names: tuple[str, ...]
    first_index: int | None = None  # if the list numbers them itself
    is_given: bool = False  # named by the user, rather than found beside the data
    path: str = ""  # of one that was found, as a dataset.yaml would give it


def class_list(scan: Scan, pattern: str | None) -> ClassList | None:
    """The dataset.yaml's `classes`, or else those of a sidecar file whose name matches `pattern`, or else None."""
    given = scan.setting("classes")
    if isinstance(given, list):
        return _checked(ClassList("the dataset.yaml's classes", tuple(given), is_given=True))
    if given:
        return read_class_list(scan, scan.tree.at(given))
    if not (pattern and (file := scan.find(pattern))):
        return None
    names = [line for _, line in scan.lines(file)]
    if file.name.lower() != CLASS_LIST:
        names = [wnid[0] if (wnid := WNID.match(name)) else name for name in names]
    if _numbered(names):
        problem = f"{file}: seems to number its classes, as in '{names[-1]}'. To read those numbers as their indices"
        scan.flag_ambiguity(problem, {"classes": scan.tree.relative(file)})
    return _checked(ClassList(str(file), tuple(names), path=scan.tree.relative(file)))


def read_class_list(scan: Scan, file: Entry) -> ClassList:
    """Reads a class list that the user has named.

    It is text with a name and perhaps an index on each line, a JSON list or mapping from indices, or a MATLAB cell
    array.
    """
    if file.has_suffix(".mat"):
        arrays = matlab_variables(scan.read(file), str(file)).values()
        lines = next(
            (list(map(str, array)) for array in arrays if isinstance(array, list) and isinstance(array[0], str)), []
        )
    elif file.has_suffix(".json"):
        content = json_value(scan.read(file), str(file))
        content = [f"{key} {value}" for key, value in content.items()] if isinstance(content, dict) else content
        lines = content if isinstance(content, list) and all(isinstance(name, str) for name in content) else []
    else:
        lines = [line for _, line in scan.lines(file)]
    first, names = _numbered(lines) or (None, lines)
    return _checked(ClassList(str(file), tuple(names), first, is_given=True))


def _numbered(lines: Sequence[str]) -> tuple[int, list[str]] | None:
    """Parses lines such as "1 cat" or "cat,1" into the first index and the names in order.

    Returns None unless all the lines, apart from a header, have consecutive indices from 0 or 1.
    """
    for pattern in _NUMBERED:
        rows = lines if not lines or pattern.fullmatch(lines[0]) else lines[1:]
        found = (pattern.fullmatch(row) for row in rows)
        names = {int(row["index"]): row["name"].strip('"').lstrip("/") for row in found if row}
        first = min(names, default=0)
        if 2 <= len(rows) == len(set(names.values())) and first <= 1 and max(names) == first + len(rows) - 1:
            return first, [names[index] for index in sorted(names)]
    return None


def _checked(listed: ClassList) -> ClassList:
    if not 0 < len(listed.names) <= MAX_CLASSES:
        count = len(listed.names)
        raise InputError(
            f"{listed.source}: has {count} names; it should name up to {MAX_CLASSES:,} classes, one on each line"
        )
    name, count = Counter(map(nfc_normalized, listed.names)).most_common(1)[0]
    if count > 1:
        raise InputError(f"{listed.source}: names '{name}' {count} times, and classes are matched by name. Rename one")
    return listed
