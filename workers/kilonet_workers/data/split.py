"""The index of one split: where each sample's bytes are, and its label."""

import os
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.files import index_names
from kilonet.graph.tensor import HostArray
from kilonet_workers.data.classes import Classes, translation
from kilonet_workers.data.doubts import Doubt, UnclearError
from kilonet_workers.data.location import Location, Stamp

# The `archive_numbers` entry of a sample that is a file of its own.
LOOSE = -1


class Archive(NamedTuple):
    path: str
    origin: str
    is_zipped: bool = False
    start: int = 0  # within `path`, where several are staged in one file


class Samples(NamedTuple):
    """Arrays and not objects, as every rank holds all of them."""

    names: HostArray  # the bytes of one name after another
    name_ends: HostArray
    labels: HostArray
    sizes: HostArray
    archive_numbers: HostArray  # this and the next are empty if no sample lies in an archive
    offsets: HostArray


@dataclass
class Reading:
    """How a split was read. Paths are as `Entry.path` gives them."""

    labels: str = ""  # where they came from
    role: str = ""  # how its files are marked: a validation split's may be as a test set's
    top: str = ""  # its own folder
    folders: list[str] = field(default_factory=list)  # that were read whole
    files: list[str] = field(default_factory=list)  # the same
    archives: list[str] = field(default_factory=list)  # that were looked into as folders
    unused: dict[str, int] = field(default_factory=dict)  # within `folders`, by kind
    keys: list[str] = field(default_factory=list)  # of a dataset.yaml, that had a say
    doubts: list[Doubt] = field(default_factory=list)


@dataclass(frozen=True)
class Split:
    source: str  # for messages
    form: str
    samples: Samples
    classes: Classes
    folder: str = ""  # from which loose files' names start
    member_prefix: str = ""  # the same within archives
    archives: tuple[Archive, ...] = ()
    # Neither digest changes with where the data lies. Checkpoints store them.
    names_digest: str = ""
    content_digest: str = ""
    warnings: tuple[str, ...] = ()
    # An index file has none of these.
    reading: Reading = field(default_factory=Reading)
    is_packed: bool = False
    is_held_out: bool = False
    stamps: dict[str, Stamp] = field(default_factory=dict)  # of its archives, by path, from before they were read
    opened_ns: int = 0

    def __len__(self) -> int:
        return len(self.samples.labels)

    @property
    def labels(self) -> HostArray:
        return self.samples.labels

    @property
    def digests(self) -> str:
        return self.names_digest + self.content_digest

    def read_as(self, reading: Reading) -> "Split":
        return replace(self, reading=reading)

    def name(self, index: int) -> str:
        ends = self.samples.name_ends
        return os.fsdecode(self.samples.names[ends[index - 1] if index else 0 : ends[index]].tobytes())

    def location(self, index: int) -> Location:
        name, samples = self.name(index), self.samples
        number = samples.archive_numbers[index] if self.archives else LOOSE
        if number == LOOSE:
            path = name if name.startswith("/") else f"{self.folder}/{name}"
            return Location(path, 0, int(samples.sizes[index]), opened_ns=self.opened_ns)
        archive = self.archives[number]
        offset, size = archive.start + int(samples.offsets[index]), int(samples.sizes[index])
        member, stamp = self.member_prefix + name, self.stamps.get(archive.path)
        return Location(archive.path, offset, size, member, archive.origin, archive.is_zipped, stamp)

    def own_class_names(self) -> tuple[str, ...]:
        return self.classes.names or index_names(int(self.labels.max()) + 1)

    def labelled_as(self, class_names: tuple[str, ...], *, is_order_known: bool = True) -> "Split":
        """With labels that index a model's classes."""
        try:
            return self._translated(class_names, is_order_known)
        except InputError:
            if self.reading.doubts:  # the likelier cause
                raise UnclearError(*self.reading.doubts[0]) from None
            raise

    def _translated(self, class_names: tuple[str, ...], is_order_known: bool) -> "Split":
        used = np.unique(self.labels).tolist()
        table, is_by_name, problem = translation(self.classes, used, class_names, self.source, is_order_known)
        labels = self.labels if table is None else np.array(table, np.int32)[self.labels]
        if (beyond := np.flatnonzero(labels >= len(class_names))).size:
            sample, label = self.location(beyond[0]), labels[beyond[0]]
            raise InputError(f"{sample}: has label {label}, but the model's classes are 0 to {len(class_names) - 1}")
        warnings = self.warnings
        if class_names == index_names(len(class_names)) and table and self.classes.names and not is_by_name:
            warnings += (f"the model's classes have no names, so they are taken to be those of {self.source}, sorted",)
        samples = self.samples._replace(labels=labels)
        doubts = [doubt for doubt in self.reading.doubts if not (is_by_name and doubt.is_of_classes)]
        reading = replace(self.reading, doubts=doubts + [Doubt(problem)] * bool(problem))
        return replace(self, samples=samples, classes=Classes(class_names), warnings=warnings, reading=reading)
