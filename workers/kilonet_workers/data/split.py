"""The index of one split: where each sample's bytes are, and its label."""

import os
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.files import index_names
from kilonet.graph.tensor import HostArray
from kilonet_workers.data.ambiguity import Ambiguity
from kilonet_workers.data.classes import Classes, match_classes
from kilonet_workers.data.label_sets import NO_LABEL, from_pairs, label_pairs, multi_hot
from kilonet_workers.data.location import Location, Stamp

# The `archive_numbers` entry of a sample that is a file of its own.
LOOSE = -1


class Archive(NamedTuple):
    """A file that holds samples: a tar, a zip or a converted download."""

    path: str  # the file to read, which may be a converted or staged copy
    origin: str  # the original, for messages
    is_zipped: bool = False
    start: int = 0  # within `path`, where several are staged in one file


class Samples(NamedTuple):
    """A split's samples as one array for each attribute, which is compact enough for every rank to hold them all."""

    names: HostArray  # the bytes of one name after another
    name_ends: HostArray
    labels: HostArray  # see `Split.labels`
    sizes: HostArray
    archive_numbers: HostArray  # this and the next are empty if no sample lies in an archive
    offsets: HostArray

    def selected(self, is_in: HostArray) -> "Samples":
        """The samples that a mask selects."""
        names, name_ends, *columns = self
        lengths: HostArray = np.diff(name_ends.astype(np.int64), prepend=0)
        return Samples(
            names[is_in.repeat(lengths)],
            np.cumsum(lengths[is_in]),
            *(column[is_in] if len(column) else column for column in columns),
        )


@dataclass
class Provenance:
    """How a split was read: which files and dataset.yaml keys were used, and what was ambiguous.

    Paths are as `Entry.path` gives them. The cached index stores these fields by name.
    """

    labels: str = ""  # where the labels came from, in words
    role: str = ""  # what the split's files are named: "train", "val", or "test" for a test split used to validate
    top: str = ""  # the split's folder, if it has one
    folders: list[str] = field(default_factory=list)  # the folders that were read in full
    files: list[str] = field(default_factory=list)  # the tables, shards and other files that were read in full
    archives: list[str] = field(default_factory=list)  # the archives that were treated as folders
    unused: dict[str, int] = field(default_factory=dict)  # counts of the skipped files in `folders`, by kind
    keys: list[str] = field(default_factory=list)  # the dataset.yaml keys that had an effect
    ambiguities: list[Ambiguity] = field(default_factory=list)


@dataclass(frozen=True)
class Split:
    """The index of a training or validation split, like a map-style Dataset that holds no pixels.

    Sample `i` has the label `labels[i]`, and `location(i).read()` returns its encoded image.
    """

    source: str  # for messages
    form: str  # its layout in words, such as "class folders"
    samples: Samples
    classes: Classes
    folder: str = ""  # the folder that loose files' names are relative to
    member_prefix: str = ""  # what precedes a sample's name inside its archive
    archives: tuple[Archive, ...] = ()
    # Neither digest changes if the data is moved. Checkpoints store them.
    names_digest: str = ""
    content_digest: str = ""
    warnings: tuple[str, ...] = ()
    # The fields from here on are not in an index file's header.
    provenance: Provenance = field(default_factory=Provenance)
    is_packed: bool = False
    is_held_out: bool = False
    stamps: dict[str, Stamp] = field(default_factory=dict)  # of its archives, by path, from before they were read
    opened_ns: int = 0  # when this job opened the split

    def __len__(self) -> int:
        return len(self.samples.labels)

    @property
    def labels(self) -> HostArray:
        """Each sample's class, as (n,).

        In a multi-label split it is (n, the most labels of any sample): a sample's classes in ascending order, and
        then -1. A sample may have none. `multi_hot` gives them as targets. Such a split's classes always have names.
        """
        return self.samples.labels

    @property
    def is_multi_label(self) -> bool:
        return self.labels.ndim == 2

    def multi_hot(self, indices: HostArray) -> HostArray:
        """The labels of those samples as (len(indices), classes) float32 of 0 and 1."""
        return multi_hot(self.labels[indices], len(self.classes.names))

    def class_counts(self, classes: int) -> HostArray:
        """How many samples have each of that many classes as a label."""
        return np.bincount(label_pairs(self.labels)[1], minlength=classes)

    def labels_of(self, index: int) -> list[int]:
        """A sample's classes, in either kind of split."""
        return [label for label in np.atleast_1d(self.labels[index]).tolist() if label != NO_LABEL]

    def as_multi_label(self) -> "Split":
        """The same samples as a multi-label split."""
        classes = self.classes if self.classes.names else Classes(self.class_names(), "hints")
        return replace(self, samples=self.samples._replace(labels=self.labels.reshape(len(self), -1)), classes=classes)

    @property
    def digests(self) -> str:
        return self.names_digest + self.content_digest

    def name(self, index: int) -> str:
        """A sample's path relative to the split, such as "cat/1.jpg"."""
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

    def class_names(self) -> tuple[str, ...]:
        """The split's class names by label, or "0", "1", ... if its classes have no names."""
        return self.classes.names or index_names(int(self.labels.max()) + 1)

    def labelled_as(self, class_names: tuple[str, ...], *, is_order_known: bool = True) -> "Split":
        """Returns the split with its labels mapped to indices into a model's `class_names`.

        Classes are matched by name where they have names: see `classes.match_classes`.
        """
        try:
            return self._relabelled(class_names, is_order_known)
        except InputError:
            if self.provenance.ambiguities:  # the likelier cause
                raise self.provenance.ambiguities[0].as_error() from None
            raise

    def _relabelled(self, class_names: tuple[str, ...], is_order_known: bool) -> "Split":
        owners, labels = label_pairs(self.labels)
        used = np.unique(labels).tolist()
        table, is_by_name, problem = match_classes(self.classes, used, class_names, self.source, is_order_known)
        labels = labels if table is None else np.array(table, np.int32)[labels]
        if (out_of_range := np.flatnonzero(labels >= len(class_names))).size:
            sample, label = self.location(owners[out_of_range[0]]), labels[out_of_range[0]]
            raise InputError(f"{sample}: has label {label}, but the model's classes are 0 to {len(class_names) - 1}")
        warnings = self.warnings
        if class_names == index_names(len(class_names)) and table and self.classes.names and not is_by_name:
            warnings += (f"the model's classes have no names, so they are taken to be those of {self.source}, sorted",)
        samples = self.samples._replace(labels=from_pairs(owners, labels, len(self)) if self.is_multi_label else labels)
        ambiguities = [
            ambiguity for ambiguity in self.provenance.ambiguities if not (is_by_name and ambiguity.about_classes)
        ]
        if problem:
            ambiguities.append(Ambiguity(problem))
        provenance = replace(self.provenance, ambiguities=ambiguities)
        return replace(self, samples=samples, classes=Classes(class_names), warnings=warnings, provenance=provenance)
