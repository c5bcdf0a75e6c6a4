"""Top-1, top-5 and loss over a split, shared between the ranks."""

import math
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from kilonet.graph.ops import TOP_K
from kilonet.graph.tensor import ceil_div
from kilonet.images.transforms import validation_crop
from kilonet.runtime.replica import Replica
from kilonet_workers.data.loading.bad_images import BadImages, max_tolerated
from kilonet_workers.data.loading.loader import Batch, Loader
from kilonet_workers.data.sampling import sample_validation_batches
from kilonet_workers.data.split import Split
from kilonet_workers.distributed.comm.base import Communicator
from kilonet_workers.distributed.exit_status import BAD_INPUT
from kilonet_workers.distributed.job import JobError
from kilonet_workers.evaluation.predictions import SplitPredictions

# Ranks add up integers, so the result is the same on any number of them.
_LOSS_SCALE = 2**24


class Accuracy(NamedTuple):
    images: int
    loss: float  # without label smoothing
    top1: float  # in percent
    top5: float

    def __str__(self) -> str:
        return f"top-1 {self.top1:.2f}%  top-5 {self.top5:.2f}%  loss {self.loss:.4f}  on {self.images:,} images"


def validation_batches(comm: Communicator, replica: Replica, loader: Loader, split: Split) -> Iterator[Batch]:
    crop = validation_crop(replica.network.preprocessing)
    return loader.stream(split, crop, sample_validation_batches(len(split), loader.micro_batch, comm.rank, comm.size))


def evaluate(
    comm: Communicator,
    replica: Replica,
    loader: Loader,
    split: Split,
    bad: BadImages,
    each_round: Callable[[], object] = lambda: None,
    predictions: SplitPredictions | None = None,
) -> Accuracy:
    """A bad image is a miss, and has no loss. All ranks call `each_round` equally often, so it may communicate."""
    rounds = range(ceil_div(len(split), loader.micro_batch * comm.size))
    decoded = top1 = top5 = scaled_loss = not_finite = 0
    for _, batch in zip_longest(rounds, validation_batches(comm, replica, loader, split)):
        each_round()
        if batch is None:
            continue
        bad.note(batch.bad)
        good = np.flatnonzero(~np.isin(batch.sampled.indices, list(batch.bad)))
        scores, losses, label_ranks = (values[good] for values in replica.evaluate(batch.images, batch.labels))
        if predictions:
            predictions.note(batch.sampled.indices[good], scores, label_ranks)
        finite = np.isfinite(losses)
        decoded += len(label_ranks)
        top1 += int((label_ranks < 1).sum())
        top5 += int((label_ranks < TOP_K).sum())
        scaled_loss += sum(round(loss * _LOSS_SCALE) for loss in losses[finite].tolist())
        not_finite += int((~finite).sum())
    everyone = comm.allgather((decoded, top1, top5, scaled_loss, not_finite))
    decoded, top1, top5, scaled_loss, not_finite = map(sum, zip(*everyone, strict=True))
    bad.share(comm)
    if predictions:
        predictions.gather(comm)
    if not decoded:
        raise JobError(f"{split.source}: none of its {len(split):,} validation images can be read", BAD_INPUT)
    if len(split) - decoded > max_tolerated(len(split), share := replica.recipe.max_bad_share):
        raise JobError(
            f"{split.source}: {len(split) - decoded:,} of its {len(split):,} validation images are bad, which is past "
            f"max_bad_share ({share:g}) and would falsify the score. Repair or remove them; `kilonet data check` "
            "lists them all",
            BAD_INPUT,
        )
    loss = math.nan if not_finite else scaled_loss / _LOSS_SCALE / decoded
    return Accuracy(len(split), loss, 100 * top1 / len(split), 100 * top5 / len(split))
