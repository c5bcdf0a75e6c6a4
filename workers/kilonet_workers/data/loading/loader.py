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
from kilonet_workers.data.sampling import Draw
from kilonet_workers.data.split import Split

_RUN_AHEAD = 4
# Validation runs while the training stream holds the next epoch's first micro-batches.
_STREAMS = 2
_MOST_REPLACEMENTS = 64

Waiting = Callable[[], dict[int, str]]


class Batch(NamedTuple):
    """Always a full micro-batch, of which the first `len(draw.indices)` rows count."""

    images: HostArray
    labels: HostArray
    draw: Draw  # with the samples that stand in for bad ones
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

    def stream(self, split: Split, crop: Crop, draws: Iterator[Draw]) -> Iterator[Batch]:
        """A batch's images are valid until the next one is asked for.

        A bad image is black in validation. In training, another sample that its key alone picks takes its place.
        """
        ahead: deque[tuple[int, Draw, list[Waiting]]] = deque()
        while True:
            asked_at = time.perf_counter()
            for draw in islice(draws, _RUN_AHEAD - len(ahead)):
                slot = self._free_slots.pop()
                pieces = np.array_split(np.arange(len(draw.indices)), min(self.width, len(draw.indices)))
                ahead.append((slot, draw, [self._start(slot, rows, split, crop, draw) for rows in pieces]))
            if not ahead:
                return
            slot, draw, waiting = ahead.popleft()
            draw, bad = self._finish(slot, split, crop, draw, waiting)
            self.waited_s += time.perf_counter() - asked_at
            images = np.ndarray(
                (self.micro_batch, *(draw.crop or crop).shape), crop.dtype, self.memory, slot * self._slot_bytes
            )
            yield Batch(images, np.resize(split.labels[draw.indices], self.micro_batch), draw, bad)
            self._free_slots.append(slot)

    def _start(self, slot: int, rows: HostArray, split: Split, crop: Crop, draw: Draw) -> Waiting:
        locations = [split.location(index) for index in draw.indices[rows].tolist()]
        keys = draw.augment_keys[rows].tolist()
        return self.submit(Cropping(locations, keys, draw.crop or crop, slot * self._slot_bytes, int(rows[0])))

    def _finish(
        self, slot: int, split: Split, crop: Crop, draw: Draw, waiting: list[Waiting]
    ) -> tuple[Draw, dict[int, str]]:
        bad: dict[int, str] = {}
        for attempt in range(_MOST_REPLACEMENTS):
            problems = {row: problem for wait in waiting for row, problem in wait().items()}
            bad |= {int(draw.indices[row]): problem for row, problem in problems.items()}
            if not problems or not isinstance(crop, TrainingCrop):
                return draw, bad
            rows, indices = np.array(list(problems)), draw.indices.copy()
            # The key is inverted, because its own numbers have gone to the crop.
            indices[rows] = derive(~draw.augment_keys[rows], attempt) % np.uint64(len(split))
            draw = draw._replace(indices=indices)
            waiting = [self._start(slot, row[None], split, crop, draw) for row in rows]
        raise InputError(
            f"{next(iter(bad.values()))}, and {_MOST_REPLACEMENTS - 1} others drawn in its place are bad too"
        )
