"""The state that the readers share while they index one split, and the names of sidecar files.

A sidecar file lies near a split and describes it: a class list, a table of ImageNet's labels, a devkit, or the metadata
of shards.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from kilonet.host.text import numbered_lines
from kilonet.images.decoding import HEIC_HINT
from kilonet_workers.data.ambiguity import Ambiguity, YamlKeys
from kilonet_workers.data.builder import SplitBuilder
from kilonet_workers.data.cache import WatchedFiles
from kilonet_workers.data.forms.archives import Members, members_of
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.names import kind_of
from kilonet_workers.data.forms.tree import Tree
from kilonet_workers.data.split import Provenance

CLASS_LIST = "classes.txt"
CLASS_LISTS = rf"{re.escape(CLASS_LIST)}|(loc_synset_mapping|synsets|synset_words)\.txt"
DARKNET_LABELS = r"(.*\.)?labels\.(txt|list)"
LABEL_TABLES = r"loc_val_solution\.csv|val_annotations\.txt"
DEVKITS = r".*devkit.*"
DEVKIT_PARTS = r"meta\.mat|map_clsloc\.txt|.*validation_ground_truth\.txt"
SHARD_INFO = r"_info\.json"
PACK_FILES = r"pack\.json|.*\.index\.npz"

_SIDECAR_FILES = "|".join((CLASS_LISTS, DARKNET_LABELS, LABEL_TABLES, DEVKITS, DEVKIT_PARTS, SHARD_INFO, PACK_FILES))


def sidecar_files(entries: Sequence[Entry]) -> list[Entry]:
    """The sidecar files among these entries."""
    return named(entries, _SIDECAR_FILES)


def named(entries: Sequence[Entry], pattern: str) -> list[Entry]:
    """The entries whose whole names match a regular expression, in any letter case."""
    matches = re.compile(pattern, re.IGNORECASE).fullmatch
    return [entry for entry in entries if matches(entry.name)]


@dataclass
class Scan:
    """One pass that indexes a split.

    Readers access files through it. It records what they use, so that the cached index is dropped when any of it
    changes, and so that the remaining files can be reported as unused.
    """

    tree: Tree
    watch: WatchedFiles
    builder: SplitBuilder = field(default_factory=SplitBuilder)
    split_name: str = "train"
    keys: YamlKeys = field(default_factory=dict)  # what the dataset.yaml says of this split
    needs_labels: bool = True
    sidecars: list[Entry] = field(default_factory=list)  # the nearest first
    parents: list[Entry] = field(default_factory=list)  # the folders above the split, the nearest first
    provenance: Provenance = field(default_factory=Provenance)

    def __post_init__(self) -> None:
        self.provenance.role = self.split_name

    @property
    def is_training(self) -> bool:
        return self.split_name == "train"

    def setting(self, key: str) -> Any:
        """The value of a dataset.yaml key, or None. Asking for a key records that it had an effect."""
        if key in self.keys and key not in self.provenance.keys:
            self.provenance.keys.append(key)
        return self.keys.get(key)

    def flag_ambiguity(self, problem: str, fix: YamlKeys | None = None, **details: Any) -> None:
        """Records an ambiguity, and lets the reader carry on. It takes the arguments of `Ambiguity`."""
        self.provenance.ambiguities.append(Ambiguity(problem, fix, **details))

    def depend_on(self, entry: Entry) -> Entry:
        """Makes the cached index depend on the entry, and returns the entry."""
        if not entry.location.member:
            self.watch.add(entry.location.path)
        return entry

    def listing(self, folder: Entry) -> list[Entry]:
        return self.tree.listing(self.depend_on(folder))

    def members(self, archive: Entry) -> Members:
        """Lists a shard or a class's tar, all of which counts as used."""
        return members_of(self.used(archive))

    def used(self, file: Entry) -> Entry:
        """Like `depend_on`, and also keeps the file out of the unused ones."""
        self.provenance.files.append(file.path)
        return self.depend_on(file)

    def read(self, file: Entry) -> bytes:
        return self.used(file).location.read()

    def lines(self, file: Entry) -> Iterator[tuple[int, str]]:
        return numbered_lines(self.read(file), str(file))

    def find(self, pattern: str) -> Entry | None:
        """The nearest sidecar file whose name matches the pattern."""
        return next(iter(named(self.sidecars, pattern)), None)

    def flag_unsupported_images(self, images: Sequence[Entry]) -> None:
        """Flags a split's images that are in formats which kilonet does not read."""
        if images:
            kind, count = Counter(kind_of(image.name) for image in images).most_common(1)[0]
            first = next(image for image in images if kind_of(image.name) == kind)
            patterns = sorted({f"*.{image.name.rpartition('.')[2].lower()}" for image in images})
            others = f", as are {count - 1:,} more" if count > 1 else ""
            self.flag_ambiguity(
                f"{first}: is a {kind}{others}, {unsupported_advice(kind)}, or leave them out", {"ignore": patterns}
            )

    def flag_repeated_members(self, archive: Entry, members: Members) -> None:
        """Flags an archive that holds several files under one name."""
        if members.repeated:
            self.flag_ambiguity(
                f"{archive}: holds several files as {members.repeated[0]}. Unpack it, or give each its own name"
            )


def unsupported_advice(kind: str) -> str:
    return f"and {HEIC_HINT}" if kind.startswith("HEIC") else "which kilonet does not read. Convert them to PNG or JPEG"


def broken_link(tree: Tree, link: Entry) -> Ambiguity:
    problem = f"{link}: is a broken link. Fix it, remove it, or leave it out"
    return Ambiguity(problem, {"ignore": [tree.pattern_for(link)]})
