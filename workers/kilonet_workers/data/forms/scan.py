"""One indexing of a split. All that it looks at is watched, so that the cached index goes when that changes."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from kilonet.host.text import numbered_lines
from kilonet.images.decoding import HEIC_HINT
from kilonet_workers.data.builder import SplitBuilder
from kilonet_workers.data.cache import Watch
from kilonet_workers.data.doubts import Doubt, Keys
from kilonet_workers.data.forms.archives import Members, members_of
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.names import kind_of
from kilonet_workers.data.forms.tree import Tree
from kilonet_workers.data.split import Reading

CLASS_LIST = "classes.txt"
CLASS_LISTS = rf"{re.escape(CLASS_LIST)}|(loc_synset_mapping|synsets|synset_words)\.txt"
DARKNET_LABELS = r"(.*\.)?labels\.(txt|list)"
LABEL_TABLES = r"loc_val_solution\.csv|val_annotations\.txt"
DEVKITS = r".*devkit.*"
DEVKIT_PARTS = r"meta\.mat|map_clsloc\.txt|.*validation_ground_truth\.txt"
SHARD_INFO = r"_info\.json"
PACK_FILES = r"pack\.json|.*\.index\.npz"

_COMPANIONS = "|".join((CLASS_LISTS, DARKNET_LABELS, LABEL_TABLES, DEVKITS, DEVKIT_PARTS, SHARD_INFO, PACK_FILES))


def companions(entries: Sequence[Entry]) -> list[Entry]:
    """Those that can say something of a split that lies near them."""
    return named(entries, _COMPANIONS)


def named(entries: Sequence[Entry], pattern: str) -> list[Entry]:
    matches = re.compile(pattern, re.IGNORECASE).fullmatch
    return [entry for entry in entries if matches(entry.name)]


@dataclass
class Scan:
    tree: Tree
    watch: Watch
    builder: SplitBuilder = field(default_factory=SplitBuilder)
    split_word: str = "train"
    keys: Keys = field(default_factory=dict)  # what the dataset.yaml says of this split
    needs_labels: bool = True
    nearby: list[Entry] = field(default_factory=list)  # companions, the nearest first
    homes: list[Entry] = field(default_factory=list)  # the folders above the split, the nearest first
    reading: Reading = field(default_factory=Reading)

    def __post_init__(self) -> None:
        self.reading.role = self.split_word

    @property
    def is_training(self) -> bool:
        return self.split_word == "train"

    def setting(self, key: str) -> Any:
        """Asking notes that the key has had its say."""
        if key in self.keys and key not in self.reading.keys:
            self.reading.keys.append(key)
        return self.keys.get(key)

    def doubt(self, problem: str, keys: Keys | None = None, **kind: Any) -> None:
        self.reading.doubts.append(Doubt(problem, keys, **kind))

    def look_at(self, entry: Entry) -> Entry:
        if not entry.location.member:
            self.watch.add(entry.location.path)
        return entry

    def listing(self, folder: Entry) -> list[Entry]:
        return self.tree.listing(self.look_at(folder))

    def members(self, archive: Entry) -> Members:
        """Of a shard or a class's tar, which is read whole."""
        return members_of(self.used(archive))

    def used(self, file: Entry) -> Entry:
        self.reading.files.append(file.path)
        return self.look_at(file)

    def read(self, file: Entry) -> bytes:
        return self.used(file).location.read()

    def lines(self, file: Entry) -> Iterator[tuple[int, str]]:
        return numbered_lines(self.read(file), str(file))

    def find(self, pattern: str) -> Entry | None:
        return next(iter(named(self.nearby, pattern)), None)

    def doubt_unread(self, images: Sequence[Entry]) -> None:
        """Of images in a split that are of a kind that is not read."""
        if images:
            kind, count = Counter(kind_of(image.name) for image in images).most_common(1)[0]
            first = next(image for image in images if kind_of(image.name) == kind)
            patterns = sorted({f"*.{image.name.rpartition('.')[2].lower()}" for image in images})
            others = f", as are {count - 1:,} more" * (count > 1)
            self.doubt(f"{first}: is a {kind}{others}, {unread_advice(kind)}, or leave them out", {"ignore": patterns})

    def doubt_repeats(self, archive: Entry, members: Members) -> None:
        if members.repeated:
            self.doubt(f"{archive}: holds several files as {members.repeated[0]}. Unpack it, or give each its own name")


def unread_advice(kind: str) -> str:
    return f"and {HEIC_HINT}" if kind.startswith("HEIC") else "which kilonet does not read. Convert them to PNG or JPEG"


def broken_link(tree: Tree, link: Entry) -> Doubt:
    problem = f"{link}: is a link that leads nowhere. Mend it, remove it, or leave it out"
    return Doubt(problem, {"ignore": [tree.pattern_for(link)]})
