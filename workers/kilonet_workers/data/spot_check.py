"""Detects that a folder of images was swapped for another, by `mv` or by a link, which no single read can see."""

from collections.abc import Iterable

import numpy as np

from kilonet.graph.tensor import ceil_div
from kilonet_workers.data.cache import stamps_of
from kilonet_workers.data.label_sets import strata
from kilonet_workers.data.location import changed_error
from kilonet_workers.data.split import Split

# How many files of each split are checked, besides one of each class. Training waits for this at every save.
_FILES = 256


class SpotCheck:
    """Records the sizes and mtimes of a sample of the splits' loose files, to compare with later."""

    def __init__(self, splits: Iterable[Split]) -> None:
        locations = (split.location(index) for split in splits for index in _watched(split))
        self._paths = tuple(location.path for location in locations if not location.member)
        self._first_stamps = stamps_of(self._paths)

    def check(self) -> None:
        """Raises StorageError if a sampled file has changed. A missing file is left for the loader to report."""
        for path, first, now in zip(self._paths, self._first_stamps, stamps_of(self._paths), strict=True):
            if now and now[:2] != first[:2]:
                raise changed_error(path)


def _watched(split: Split) -> list[int]:
    _, first_of_each_class = np.unique(strata(split.labels), return_index=True)
    return sorted({*first_of_each_class.tolist(), *range(0, len(split), ceil_div(len(split), _FILES))})
