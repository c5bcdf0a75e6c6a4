"""Times the host's share of loading: reading, decoding, and the transforms that a GPU would not take over."""

import logging
import time
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from kilonet.backends.base import as_host_array
from kilonet.graph.rng import Purpose, sample_keys
from kilonet.graph.tensor import HostArray
from kilonet.images.deferred import DeferredCrop
from kilonet.images.transforms import TrainingCrop
from kilonet.user_code import UserFunction
from kilonet_workers.data.loading.loader import Loader, row_bytes
from kilonet_workers.data.sampling import SampledBatch
from kilonet_workers.data.split import Split

logger = logging.getLogger(__name__)

_WARM_UP_BATCHES = 4


class LoaderTime(NamedTuple):
    images_per_s: float
    images: int
    bytes_per_image: int  # that the device would be sent
    gpu_transforms: bool  # whether the transforms were left out, for a GPU to do


class _Collator:
    """Does to the rows what a rank does before it uploads them, and needs no GPU."""

    def __init__(self, crop: DeferredCrop, batch: int) -> None:
        self._buffer = np.empty(crop.layout(batch).end, np.uint8)

    def __call__(self, crop: DeferredCrop, rows: HostArray) -> HostArray:
        return self._buffer[: crop.collate(rows, self._buffer)]


def time_loader(
    split: Split,
    crop: TrainingCrop,
    custom: UserFunction | None = None,
    *,
    batch: int,
    workers: int,
    seconds: float,
    gpu_transforms: bool,
) -> LoaderTime:
    """Loads micro-batches for about that many seconds. Nothing is cached, so every image is decoded each time."""
    batch, deferred = max(batch, workers), DeferredCrop.of(crop) if gpu_transforms else None
    collator = _Collator(deferred, batch) if deferred else None
    with Loader(batch, row_bytes([crop], gpu_transforms=gpu_transforms), workers, collator) as loader:
        warnings = loader.use_custom(custom, split, crop)
        batches = loader.stream(split, crop, _endless_batches(len(split), batch))
        bad: dict[int, str] = {}
        for warm_up in islice(batches, _WARM_UP_BATCHES):
            bad |= warm_up.bad
        start, images, sent_bytes = time.perf_counter(), 0, 0
        while not images or time.perf_counter() - start < seconds:
            loaded = next(batches)
            bad |= loaded.bad
            images, sent_bytes = images + batch, sent_bytes + as_host_array(loaded.images).nbytes
        images_per_s = images / (time.perf_counter() - start)
    for warning in (*split.warnings, *warnings, *bad.values()):
        logger.warning(warning)
    return LoaderTime(images_per_s, images, sent_bytes // images, deferred is not None)


def _endless_batches(samples: int, batch: int) -> Iterator[SampledBatch]:
    """Cycles through one permutation with new crops each time, so that a set smaller than a batch will do."""
    order = np.argsort(sample_keys(0, 0, np.arange(samples), Purpose.SHUFFLE))
    for start in count(0, batch):
        positions = start + np.arange(batch)
        keys = sample_keys(0, 0, positions, Purpose.AUGMENT)
        yield SampledBatch(order[positions % samples], keys, keys)
