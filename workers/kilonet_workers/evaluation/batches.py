"""Shares a pass over a split between the ranks. Its batches are the same on any number of them."""

from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import TypeVar

import numpy as np

from kilonet.config.choices import validation_crop
from kilonet.graph.tensor import HostArray, ceil_div
from kilonet.host.progress import progress
from kilonet.runtime.replica import Replica
from kilonet_workers.data.loading.loader import Batch, Loader
from kilonet_workers.data.sampling import sample_validation_batches
from kilonet_workers.data.split import Split
from kilonet_workers.distributed.comm.base import Communicator

Result = TypeVar("Result")


def validation_batches(comm: Communicator, replica: Replica, loader: Loader, split: Split) -> Iterator[Batch]:
    """This rank's share of the split, with the validation crop."""
    crop = validation_crop(replica.network.preprocessing)
    return loader.stream(split, crop, sample_validation_batches(len(split), loader.micro_batch, comm.rank, comm.size))


def in_rounds(comm: Communicator, replica: Replica, loader: Loader, split: Split) -> Iterator[Batch | None]:
    """`validation_batches`, and then None on ranks that have fewer, so that all can run a collective for each."""
    rounds = range(ceil_div(len(split), loader.micro_batch * comm.size))
    return (batch for _, batch in zip_longest(rounds, validation_batches(comm, replica, loader, split)))


def good_rows(batch: Batch) -> HostArray:
    """The rows of a batch that hold an image that could be read."""
    return np.flatnonzero(~np.isin(batch.sampled.indices, list(batch.bad)))


def in_order(
    comm: Communicator,
    replica: Replica,
    loader: Loader,
    split: Split,
    compute: Callable[[Batch], Result],
    task: str | None,
) -> Iterator[Result]:
    """Yields `compute` of every batch of the split, on all ranks. They hold only one batch of each rank at a time.

    `task` names the progress bar, if there is to be one.
    """
    with progress(task or "", ceil_div(len(split), loader.micro_batch), shown=bool(task) and comm.rank == 0) as advance:
        for batch in in_rounds(comm, replica, loader, split):
            for results in comm.allgather([compute(batch)] if batch else []):
                advance(len(results))
                yield from results
