"""Patterns that name several shards: train-{0000..0146}.tar, as in WebDataset, or test-*.parquet."""

import os
import re
from pathlib import Path

from kilonet.errors import InputError
from kilonet_workers.data.ambiguity import first_few
from kilonet_workers.data.forms.entries import is_clutter
from kilonet_workers.data.forms.names import ARCHIVE_SUFFIXES
from kilonet_workers.data.forms.tree import part_on_disk

_RANGE = re.compile(r"(.*)\{(\d{1,9})\.\.(\d{1,9})\}(.*)", re.DOTALL)
_MAX_SHARDS = 1_000_000


def is_pattern(path: Path) -> bool:
    return not os.path.lexists(path) and ("*" in path.name or bool(_RANGE.fullmatch(path.name)))


def may_exist(path: Path) -> bool:
    """Whether a path, a pattern or a path inside an archive exists, as far as is known without opening archives."""
    outer = part_on_disk(path.absolute())
    is_within = outer.name.lower().endswith(ARCHIVE_SUFFIXES) or (is_pattern(path) and outer == path.absolute().parent)
    return outer.exists() and (is_within or outer == path.absolute())


def expanded(pattern: Path) -> list[Path]:
    """The files that a pattern names. Raises InputError if none matches, or if any in a range is missing."""
    if not (found := _RANGE.fullmatch(pattern.name)):
        if not (paths := sorted(path for path in pattern.parent.glob(pattern.name) if not is_clutter(path.name))):
            raise InputError(f"{pattern}: no file has such a name")
        return paths
    before, first, last, after = found.groups()
    if not 0 < len(numbers := range(int(first), int(last) + 1)) <= _MAX_SHARDS:
        raise InputError(f"{pattern}: should count upwards, through at most {_MAX_SHARDS:,} shards")
    paths = [pattern.with_name(f"{before}{number:0{len(first)}d}{after}") for number in numbers]
    present = set(os.listdir(pattern.parent)) if pattern.parent.is_dir() else set()  # noqa: PTH208
    if missing := [path.name for path in paths if path.name not in present]:
        raise InputError(f"{pattern}: lacks {first_few(missing)}; fetch what is missing, or narrow the range")
    return paths


def pattern_of(names: list[str]) -> str:
    """A glob pattern that matches all of these names."""
    if len(names) == 1:
        return names[0]
    start = os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071
    return f"{start}*{Path(names[0]).suffix}"
