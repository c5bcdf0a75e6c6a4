"""The index of one split: where each sample's bytes are, and its label."""

import os
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.files import index_names
from kilonet.graph.tensor import HostArray
from kilonet_workers.data.classes import Classes, translation
from kilonet_workers.data.location import Location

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

    def __len__(self) -> int:
        return len(self.samples.labels)

    @property
    def labels(self) -> HostArray:
        return self.samples.labels

    def name(self, index: int) -> str:
        ends = self.samples.name_ends
        return os.fsdecode(self.samples.names[ends[index - 1] if index else 0 : ends[index]].tobytes())

    def location(self, index: int) -> Location:
        name, samples = self.name(index), self.samples
        number = samples.archive_numbers[index] if self.archives else LOOSE
        if number == LOOSE:
            return Location(name if name.startswith("/") else f"{self.folder}/{name}")
        archive = self.archives[number]
        offset, size = archive.start + int(samples.offsets[index]), int(samples.sizes[index])
        return Location(archive.path, offset, size, self.member_prefix + name, archive.origin, archive.is_zipped)

    def own_class_names(self) -> tuple[str, ...]:
        return self.classes.names or index_names(int(self.labels.max()) + 1)

    def labelled_as(self, class_names: tuple[str, ...], *, is_order_known: bool = True) -> "Split":
        """With labels that index a model's classes."""
        table = translation(self.classes, np.unique(self.labels).tolist(), class_names, self.source, is_order_known)
        labels = self.labels if table is None else np.array(table, np.int32)[self.labels]
        if (beyond := np.flatnonzero(labels >= len(class_names))).size:
            sample, label = self.location(beyond[0]), labels[beyond[0]]
            raise InputError(f"{sample}: has label {label}, but the model's classes are 0 to {len(class_names) - 1}")
        warnings = self.warnings
        if class_names == index_names(len(class_names)) and set(self.classes.names).isdisjoint(class_names) and table:
            warnings += (f"the model's classes have no names, so they are taken to be those of {self.source}, sorted",)
        samples = self.samples._replace(labels=labels)
        return replace(self, samples=samples, classes=Classes(class_names), warnings=warnings)
