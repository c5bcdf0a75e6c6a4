"""Notices a folder of images that was swapped for another, by `mv` or by a link. No single read can see that."""

from collections.abc import Iterable

import numpy as np

from kilonet.graph.tensor import ceil_div
from kilonet_workers.data.cache import stamps_of
from kilonet_workers.data.location import changed
from kilonet_workers.data.split import Split

# Of each split, beside one of each class. Training waits for the check at every save.
_FILES = 256


class SpotCheck:
    def __init__(self, splits: Iterable[Split]) -> None:
        spread = (own.location(index) for own in splits for index in _watched(own))
        self._paths = tuple(where.path for where in spread if not where.member)
        self._first_stamps = stamps_of(self._paths)

    def check(self) -> None:
        """By size and mtime. A file that is gone is left to the loader, which reports it."""
        for path, first, now in zip(self._paths, self._first_stamps, stamps_of(self._paths), strict=True):
            if now and now[:2] != first[:2]:
                raise changed(path)


def _watched(split: Split) -> list[int]:
    _, first_of_each_class = np.unique(split.labels, return_index=True)
    return sorted({*first_of_each_class.tolist(), *range(0, len(split), ceil_div(len(split), _FILES))})
