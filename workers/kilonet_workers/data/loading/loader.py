"""Decodes micro-batches in other processes, ahead of the step that needs them."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from kilonet.backends.base import Backend, ImagePipeline, Images
from kilonet.errors import InputError
from kilonet.graph.rng import derive
from kilonet.graph.tensor import HostArray
from kilonet.images.custom import CustomAugmentation, Transform, with_transform
from kilonet.images.deferred import DeferredCrop, deferrable
from kilonet.images.transforms import Crop, RowWriter, TrainingCrop
from kilonet.runtime import self_test
from kilonet.user_code import UserFunction
from kilonet_workers.data.loading.custom import InstallTask, TrialTask, installed_transform
from kilonet_workers.data.loading.pool import Pool
from kilonet_workers.data.loading.worker import CropTask
from kilonet_workers.data.sampling import SampledBatch
from kilonet_workers.data.split import Split
from kilonet_workers.distributed.job import Job, default_workers

_PREFETCH = 4  # micro-batches in flight for each stream
# Validation runs while the training stream holds the next epoch's first micro-batches.
_STREAMS = 2
_MAX_REPLACEMENTS = 64
_TRIAL_IMAGES = 4

# Waits for one task, and returns the problem of each bad image by its row.
PendingCrops = Callable[[], dict[int, str]]


class Batch(NamedTuple):
    """A decoded micro-batch. The arrays always have the full size, and the first `len(sampled.indices)` rows count."""

    images: Images  # N,H,W,C, in the loader's shared memory or on the GPU
    labels: HostArray  # N class indices, or for a multi-label split N,classes float32 of 0 and 1
    sampled: SampledBatch  # after bad samples have been replaced
    bad: dict[int, str]  # the problem of each bad image, by its index in the split


def row_bytes(crops: Sequence[Crop], *, gpu_transforms: bool) -> int:
    """The room that one image needs in a Loader's shared memory."""
    return max(_row_writer(crop, gpu_transforms).row_dtype.itemsize for crop in crops)


def shared_bytes(micro_batch: int, image_bytes: int) -> int:
    """The size of the shared memory that a Loader allocates."""
    return _STREAMS * _PREFETCH * micro_batch * image_bytes


def _row_writer(crop: Crop, gpu_transforms: bool) -> RowWriter:
    return (DeferredCrop.of(crop) if gpu_transforms else None) or crop


class Loader(Pool):
    """Decodes and crops micro-batches in worker processes, like PyTorch's DataLoader.

    Unlike there, the rows of each micro-batch are divided among all the workers, which write them straight into a slot
    of shared memory. With a `pipeline` the workers only decode, and the GPU does the rest.
    """

    def __init__(self, micro_batch: int, image_bytes: int, workers: int, pipeline: ImagePipeline | None = None) -> None:
        """`image_bytes` is `row_bytes` of the crops that will be asked for."""
        self._slot_bytes, self._pipeline = micro_batch * image_bytes, pipeline
        super().__init__(min(workers, micro_batch), shared_bytes(micro_batch, image_bytes))
        self.micro_batch = micro_batch
        self.waited_s = 0.0  # the total time spent waiting for batches
        self._free_slots = list(range(_STREAMS * _PREFETCH))
        self._custom: Transform | None = None

    def use_custom(self, function: UserFunction | None, split: Split, crop: TrainingCrop) -> list[str]:
        """Applies the user's augmentation, if there is one, to all training crops from now on. Returns any warnings.

        Every worker tries it on a few images first, so that a mistake shows before the first step.
        """
        if function is None:
            return []
        if self.processes:
            self.on_each(InstallTask(function))
        self._custom = installed_transform if self.processes else CustomAugmentation(function)
        tried = [split.location(number * len(split) // _TRIAL_IMAGES) for number in range(_TRIAL_IMAGES)]
        if all(self.on_each(TrialTask(tried, with_transform(crop, self._custom)))):
            return []
        return [
            f"{function.reference} gives different results for the same image and rng, so this run cannot be repeated "
            "bit for bit. Draw its random numbers from rng, and keep no state between calls"
        ]

    def stream(self, split: Split, crop: Crop, sampler: Iterator[SampledBatch]) -> Iterator[Batch]:
        """Yields the sampler's micro-batches. A batch's images are valid only until the next batch is requested.

        In validation, a bad image is left black. In training it is replaced by another sample, which depends only on
        the bad one's augmentation key.
        """
        in_flight: deque[tuple[int, SampledBatch, list[PendingCrops]]] = deque()
        while True:
            asked_at = time.perf_counter()
            for sampled in islice(sampler, _PREFETCH - len(in_flight)):
                slot = self._free_slots.pop()
                pieces = np.array_split(np.arange(len(sampled.indices)), min(self.width, len(sampled.indices)))
                in_flight.append(
                    (slot, sampled, [self._submit_rows(slot, rows, split, crop, sampled) for rows in pieces])
                )
            if not in_flight:
                return
            slot, sampled, pending = in_flight.popleft()
            sampled, bad = self._wait_for_batch(slot, split, crop, sampled, pending)
            self.waited_s += time.perf_counter() - asked_at
            images = self._images_in(slot, sampled.crop or crop, len(sampled.indices))
            indices = np.resize(sampled.indices, self.micro_batch)
            labels = split.multi_hot(indices) if split.is_multi_label else split.labels[indices]
            yield Batch(images, labels, sampled, bad)
            self._free_slots.append(slot)

    def defers(self, crop: Crop) -> bool:
        """Whether the GPU does that crop's transforms."""
        return isinstance(self._writer_for(crop), DeferredCrop)

    def _writer_for(self, crop: Crop) -> RowWriter:
        return _row_writer(crop, self._pipeline is not None)

    def _images_in(self, slot: int, crop: Crop, count: int) -> Images:
        writer = self._writer_for(crop)
        rows: HostArray = np.ndarray(self.micro_batch, writer.row_dtype, self.memory, slot * self._slot_bytes)
        return self._pipeline(writer, rows[:count]) if self._pipeline and isinstance(writer, DeferredCrop) else rows

    def _submit_rows(self, slot: int, rows: HostArray, split: Split, crop: Crop, sampled: SampledBatch) -> PendingCrops:
        locations = [split.location(index) for index in sampled.indices[rows].tolist()]
        crop = sampled.crop or crop
        if self._custom and isinstance(crop, TrainingCrop):
            crop = with_transform(crop, self._custom)
        keys, writer = sampled.augment_keys[rows].tolist(), self._writer_for(crop)
        return self.submit(CropTask(locations, keys, writer, slot * self._slot_bytes, int(rows[0])))

    def _wait_for_batch(
        self, slot: int, split: Split, crop: Crop, sampled: SampledBatch, pending: list[PendingCrops]
    ) -> tuple[SampledBatch, dict[int, str]]:
        """Waits for a micro-batch, replacing bad training images. Returns its final samples, and the bad ones."""
        bad: dict[int, str] = {}
        for attempt in range(_MAX_REPLACEMENTS):
            problems = {row: problem for wait in pending for row, problem in wait().items()}
            bad |= {int(sampled.indices[row]): problem for row, problem in problems.items()}
            if not problems or not isinstance(crop, TrainingCrop):
                return sampled, bad
            rows, indices = np.array(list(problems)), sampled.indices.copy()
            # The key is inverted, as the crop already uses the random numbers of the key itself.
            indices[rows] = derive(~sampled.augment_keys[rows], attempt) % np.uint64(len(split))
            sampled = sampled._replace(indices=indices)
            pending = [self._submit_rows(slot, row[None], split, crop, sampled) for row in rows]
        raise InputError(
            f"{next(iter(bad.values()))}, and {_MAX_REPLACEMENTS - 1} others sampled in its place are bad too"
        )


@contextmanager
def open_loader(
    job: Job, micro_batch: int, crops: Sequence[Crop], backend: Backend[Any], workers: int | None, gpu_transforms: bool
) -> Iterator[Loader]:
    """Starts a rank's loader for crops no larger than these, whose processes the job's watchdog then watches.

    By default there are as many `workers` as the backend leaves cores for.
    """
    if workers is None:
        workers = default_workers(job.cores, backend.on_host)
    deferred = deferrable(crops) if gpu_transforms else []
    pipeline = job.on_all(lambda: _tested_pipeline(backend, micro_batch, deferred) if deferred else None)
    loader = Loader(micro_batch, row_bytes(crops, gpu_transforms=pipeline is not None), workers, pipeline)
    with loader, job.watchdog.watching("loader", loader.processes):
        yield loader


def _tested_pipeline(backend: Backend[Any], micro_batch: int, crops: list[DeferredCrop]) -> ImagePipeline | None:
    self_test.run_once_on_images(backend)
    return backend.image_pipeline(micro_batch, crops)
