"""Decodes micro-batches in other processes, ahead of the step that needs them."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from kilonet.errors import InputError
from kilonet.graph.rng import derive
from kilonet.graph.tensor import HostArray
from kilonet.images.transforms import Crop, TrainingCrop
from kilonet_workers.data.loading.pool import Pool
from kilonet_workers.data.loading.worker import Cropping
from kilonet_workers.data.sampling import SampledBatch
from kilonet_workers.data.split import Split

_RUN_AHEAD = 4
# Validation runs while the training stream holds the next epoch's first micro-batches.
_STREAMS = 2
_MOST_REPLACEMENTS = 64

Waiting = Callable[[], dict[int, str]]


class Batch(NamedTuple):
    """Always a full micro-batch, of which the first `len(sampled.indices)` rows count."""

    images: HostArray
    labels: HostArray
    sampled: SampledBatch  # with the samples that stand in for bad ones
    bad: dict[int, str]  # what was wrong, by sample


def shared_bytes(micro_batch: int, image_bytes: int) -> int:
    return _STREAMS * _RUN_AHEAD * micro_batch * image_bytes


class Loader(Pool):
    """Each micro-batch is shared out among all the workers."""

    def __init__(self, micro_batch: int, image_bytes: int, workers: int) -> None:
        """`image_bytes` is the most that any crop gives."""
        self._slot_bytes = micro_batch * image_bytes
        super().__init__(min(workers, micro_batch), shared_bytes(micro_batch, image_bytes))
        self.micro_batch = micro_batch
        self.waited_s = 0.0  # in all, for batches that were not ready
        self._free_slots = list(range(_STREAMS * _RUN_AHEAD))

    def stream(self, split: Split, crop: Crop, sampler: Iterator[SampledBatch]) -> Iterator[Batch]:
        """A batch's images are valid until the next one is asked for.

        A bad image is black in validation. In training, another sample that its key alone picks takes its place.
        """
        ahead: deque[tuple[int, SampledBatch, list[Waiting]]] = deque()
        while True:
            asked_at = time.perf_counter()
            for sampled in islice(sampler, _RUN_AHEAD - len(ahead)):
                slot = self._free_slots.pop()
                pieces = np.array_split(np.arange(len(sampled.indices)), min(self.width, len(sampled.indices)))
                ahead.append((slot, sampled, [self._start(slot, rows, split, crop, sampled) for rows in pieces]))
            if not ahead:
                return
            slot, sampled, waiting = ahead.popleft()
            sampled, bad = self._finish(slot, split, crop, sampled, waiting)
            self.waited_s += time.perf_counter() - asked_at
            images = np.ndarray(
                (self.micro_batch, *(sampled.crop or crop).shape), crop.dtype, self.memory, slot * self._slot_bytes
            )
            yield Batch(images, np.resize(split.labels[sampled.indices], self.micro_batch), sampled, bad)
            self._free_slots.append(slot)

    def _start(self, slot: int, rows: HostArray, split: Split, crop: Crop, sampled: SampledBatch) -> Waiting:
        locations = [split.location(index) for index in sampled.indices[rows].tolist()]
        keys = sampled.augment_keys[rows].tolist()
        return self.submit(Cropping(locations, keys, sampled.crop or crop, slot * self._slot_bytes, int(rows[0])))

    def _finish(
        self, slot: int, split: Split, crop: Crop, sampled: SampledBatch, waiting: list[Waiting]
    ) -> tuple[SampledBatch, dict[int, str]]:
        bad: dict[int, str] = {}
        for attempt in range(_MOST_REPLACEMENTS):
            problems = {row: problem for wait in waiting for row, problem in wait().items()}
            bad |= {int(sampled.indices[row]): problem for row, problem in problems.items()}
            if not problems or not isinstance(crop, TrainingCrop):
                return sampled, bad
            rows, indices = np.array(list(problems)), sampled.indices.copy()
            # The key is inverted, because its own numbers have gone to the crop.
            indices[rows] = derive(~sampled.augment_keys[rows], attempt) % np.uint64(len(split))
            sampled = sampled._replace(indices=indices)
            waiting = [self._start(slot, row[None], split, crop, sampled) for row in rows]
        raise InputError(
            f"{next(iter(bad.values()))}, and {_MOST_REPLACEMENTS - 1} others drawn in its place are bad too"
        )
