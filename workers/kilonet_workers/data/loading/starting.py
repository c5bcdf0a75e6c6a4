"""Starts a rank's loader processes, sized to its cores and watched by its watchdog."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kilonet.backends.base import Backend
from kilonet_workers.data.loading.loader import Loader
from kilonet_workers.data.loading.pool import Pool
from kilonet_workers.distributed.job import Job, default_workers


@contextmanager
def open_loader(
    job: Job, micro_batch: int, image_bytes: int, backend: Backend[Any], workers: int | None
) -> Iterator[Loader]:
    """A loader with `workers` processes, or by default as many as the backend leaves cores for."""
    if workers is None:
        workers = default_workers(job.cores, backend.on_host)
    with Loader(micro_batch, image_bytes, workers) as loader, job.watchdog.watching("loader", loader.processes):
        yield loader


@contextmanager
def open_pool(job: Job, workers: int | None) -> Iterator[Pool]:
    """A pool with `workers` processes, or by default one for each of the rank's cores."""
    with Pool(job.cores if workers is None else workers) as pool, job.watchdog.watching("loader", pool.processes):
        yield pool
