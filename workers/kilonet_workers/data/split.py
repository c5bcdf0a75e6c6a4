"""The index of one split: where each sample's bytes are, and its label."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.files import index_names
from kilonet.graph.tensor import HostArray
from kilonet_workers.data.samples import Location

# The folder or shard names that mark each split, in any letter case.
TRAIN = ("train", "training")
VALIDATION = ("val", "valid", "validation")


def is_clutter(name: str) -> bool:
    """What operating systems and editors leave among the data."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")


@dataclass(frozen=True)
class Split:
    """Arrays, not lists: a million samples are broadcast to every rank."""

    root: Path
    names: HostArray  # bytes: a path under the root, or a member of a shard
    labels: HostArray
    class_names: tuple[str, ...] | None  # None where the labels are bare indices
    shards: tuple[Path, ...] = ()
    extents: HostArray | None = None  # for members of shards: rows of shard, offset and size

    def __len__(self) -> int:
        return len(self.labels)

    def location(self, index: int) -> Location:
        name = os.fsdecode(self.names[index])
        if self.extents is None:
            return Location(f"{self.root}/{name}")
        shard, offset, size = self.extents[index].tolist()
        return Location(str(self.shards[shard]), offset, size, name)

    def own_class_names(self) -> tuple[str, ...]:
        return self.class_names or index_names(int(self.labels.max()) + 1)

    def labelled_as(self, class_names: tuple[str, ...]) -> "Split":
        """With labels that index a model's classes. Named classes are matched by name, and bare indices are kept."""
        own = self.class_names
        if own is None or (class_names == index_names(len(own)) and set(own).isdisjoint(class_names)):
            # A model whose classes have no names takes as many named ones in their sorted order, as PyTorch does.
            if (beyond := np.flatnonzero(self.labels >= len(class_names))).size:
                sample, label = self.location(beyond[0]), self.labels[beyond[0]]
                raise InputError(
                    f"{sample}: has label {label}, but the model's classes are 0 to {len(class_names) - 1}"
                )
            return replace(self, class_names=class_names)
        known = {name: index for index, name in enumerate(class_names)}
        labels = np.array([known.get(name, -1) for name in own], np.int32)[self.labels]
        if (unknown := np.flatnonzero(labels < 0)).size:
            raise InputError(
                f"{self.root}: its class '{own[self.labels[unknown[0]]]}' is not among the {len(class_names)} "
                f"training classes ({', '.join(class_names[:3])}{', ...' * (len(class_names) > 3)})"
            )
        return replace(self, labels=labels, class_names=class_names)

    def digest(self) -> str:
        """Changes with the samples' names, order or labels, and not with where the data set lies."""
        return hashlib.sha256(self.names.tobytes() + self.labels.tobytes()).hexdigest()[:16]


def name_array(names: Sequence[str]) -> HostArray:
    return np.array([os.fsencode(name) for name in names], np.bytes_)
