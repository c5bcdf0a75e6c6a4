"""One indexing of a split. All that it looks at is watched, so that the cached index goes when that changes."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kilonet.errors import InputError
from kilonet.formats.files import MAX_CLASSES
from kilonet.formats.imagenet import WNID
from kilonet.text import numbered_lines
from kilonet_workers.data.builder import SplitBuilder
from kilonet_workers.data.cache import Watch
from kilonet_workers.data.classes import Classes
from kilonet_workers.data.forms.archives import Members, as_folder, members_of
from kilonet_workers.data.forms.entries import Entry

CLASS_LIST = "classes.txt"
CLASS_LISTS = rf"{re.escape(CLASS_LIST)}|(loc_synset_mapping|synsets|synset_words)\.txt"
DARKNET_LABELS = r"(.*\.)?labels\.(txt|list)"
LABEL_TABLES = r"loc_val_solution\.csv|val_annotations\.txt"
DEVKITS = r".*devkit.*"
DEVKIT_PARTS = r"meta\.mat|map_clsloc\.txt|.*validation_ground_truth\.txt"
SHARD_INFO = r"_info\.json"
PACK_FILES = r"pack\.json|.*\.index\.npz"

_COMPANIONS = "|".join((CLASS_LISTS, DARKNET_LABELS, LABEL_TABLES, DEVKITS, DEVKIT_PARTS, SHARD_INFO, PACK_FILES))
_MAX_LINE_LENGTH = 16_384


def companions(entries: Sequence[Entry]) -> list[Entry]:
    """Those that can say something of a split that lies near them."""
    return named(entries, _COMPANIONS)


def named(entries: Sequence[Entry], pattern: str) -> list[Entry]:
    matches = re.compile(pattern, re.IGNORECASE).fullmatch
    return [entry for entry in entries if matches(entry.name)]


@dataclass
class Scan:
    watch: Watch
    builder: SplitBuilder
    nearby: list[Entry]  # companions, the nearest first
    is_training: bool
    needs_labels: bool = True

    def look_at(self, entry: Entry) -> Entry:
        if not entry.location.member:
            self.watch.add(entry.location.path)
        return entry

    def listing(self, folder: Entry) -> list[Entry]:
        return self.look_at(folder).listing()

    def members(self, archive: Entry) -> Members:
        return members_of(self.look_at(archive))

    def opened(self, archive: Entry) -> Entry:
        return as_folder(archive, self.members(archive))

    def read(self, file: Entry) -> bytes:
        return self.look_at(file).location.read()

    def lines(self, file: Entry) -> Iterator[tuple[int, str]]:
        for number, line in numbered_lines(self.read(file), str(file)):
            if len(line) > _MAX_LINE_LENGTH:
                raise InputError(f"{file}, line {number}: is longer than {_MAX_LINE_LENGTH} characters")
            yield number, line

    def find(self, pattern: str) -> Entry | None:
        return next(iter(named(self.nearby, pattern)), None)

    def listed_classes(self, pattern: str = CLASS_LISTS) -> Classes:
        """The names that a class list gives to indices, if there is one."""
        if not (file := self.find(pattern)):
            return Classes()
        names = [line for _, line in self.lines(file)]
        if not 0 < len(names) <= MAX_CLASSES:
            raise InputError(
                f"{file}: has {len(names)} lines; it should name up to {MAX_CLASSES:,} classes, one a line"
            )
        if file.name.lower() != CLASS_LIST:
            names = [wnid[0] if (wnid := WNID.match(name)) else name for name in names]
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise InputError(f"{file}: names '{name}' {count} times, and classes are matched by name")
        return Classes(tuple(names), "list")
