"""The tasks that give a loader process the user's augmentation, and try it there.

The function is sent once and not with every micro-batch, as it may bring large arrays with it.
"""

import mmap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kilonet.images.custom import CustomAugmentation, Transform
from kilonet.images.decoding import BadImageError
from kilonet.images.transforms import TrainingCrop
from kilonet.user_code import UserFunction, capture
from kilonet.user_code.references import is_object_label
from kilonet_workers.data.loading.worker import Reads
from kilonet_workers.data.location import Location

_installed: Transform  # in a loader process, which serves one loader for its whole life


def custom_function(reference: str | None, stored: Mapping[str, UserFunction]) -> UserFunction | None:
    """The function that `augment.custom` names: a run's `stored` copy, or else its file as it is now."""
    if reference is None:
        return None
    return stored.get(reference) or (UserFunction(reference, {}) if is_object_label(reference) else capture(reference))


def installed_transform(pixels: NDArray[np.uint8], name: str, key: int) -> NDArray[np.uint8]:
    return _installed(pixels, name, key)


class InstallTask(NamedTuple):
    """Loads the function that `installed_transform` then calls."""

    function: UserFunction
    locations: Sequence[Location] = ()

    def perform(self, reads: Reads, memory: mmap.mmap) -> None:
        global _installed
        _installed = CustomAugmentation(self.function)


class TrialTask(NamedTuple):
    """Crops each image three times with one key. Returns whether the last two agree for all of them.

    The first does not count, as a function may import a library whose generator can be seeded only from then on.
    """

    locations: list[Location]
    crop: TrainingCrop

    def perform(self, reads: Reads, memory: mmap.mmap) -> bool:
        is_repeatable = True
        for key, (location, read) in enumerate(zip(self.locations, reads, strict=True)):
            with suppress(BadImageError):  # training reports it
                _, first, second = (self.crop.of_file(read(), str(location), key) for _ in range(3))
                is_repeatable &= np.array_equal(first, second)
        return is_repeatable
