"""Times the loader alone: reading, decoding and the default training augmentation."""

import logging
import time
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from kilonet.config.recipe import Recipe
from kilonet.graph.rng import Purpose, sample_keys
from kilonet_workers.data.loading.loader import Loader
from kilonet_workers.data.sampling import SampledBatch
from kilonet_workers.data.split import Split

logger = logging.getLogger(__name__)

_WARM_UP_BATCHES = 4


class LoaderTime(NamedTuple):
    images_per_s: float
    images: int


def time_loader(split: Split, *, image_size: int, batch: int, workers: int, seconds: float) -> LoaderTime:
    """Loads micro-batches for about that many seconds. Nothing is cached, so every image is decoded each time."""
    crop, batch = Recipe(model="", image_size=image_size).training_crop, max(batch, workers)
    with Loader(batch, 3 * image_size**2, workers) as loader:
        batches = loader.stream(split, crop, _endless_batches(len(split), batch))
        bad: dict[int, str] = {}
        for warm_up in islice(batches, _WARM_UP_BATCHES):
            bad |= warm_up.bad
        start, images = time.perf_counter(), 0
        while not images or time.perf_counter() - start < seconds:
            bad |= next(batches).bad
            images += batch
        images_per_s = images / (time.perf_counter() - start)
    for warning in (*split.warnings, *bad.values()):
        logger.warning(warning)
    return LoaderTime(images_per_s, images)


def _endless_batches(samples: int, batch: int) -> Iterator[SampledBatch]:
    """Cycles through one permutation with new crops each time, so that a set smaller than a batch will do."""
    order = np.argsort(sample_keys(0, 0, np.arange(samples), Purpose.SHUFFLE))
    for start in count(0, batch):
        positions = start + np.arange(batch)
        keys = sample_keys(0, 0, positions, Purpose.AUGMENT)
        yield SampledBatch(order[positions % samples], keys, keys)
