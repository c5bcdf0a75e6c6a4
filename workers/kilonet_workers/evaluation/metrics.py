"""Top-1, top-5 and loss over a split, shared between the ranks."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from kilonet.config.choices import validation_crop
from kilonet.graph.ops import TOP_K
from kilonet.graph.tensor import ceil_div
from kilonet.runtime.replica import Replica
from kilonet_workers.data.loading.bad_images import BadImages, max_tolerated
from kilonet_workers.data.loading.loader import Batch, Loader
from kilonet_workers.data.sampling import sample_validation_batches
from kilonet_workers.data.split import Split
from kilonet_workers.distributed.comm.base import Communicator
from kilonet_workers.distributed.job import JobInputError
from kilonet_workers.evaluation.predictions import SplitPredictions

# Ranks add up integers, so the result is the same on any number of them.
_LOSS_SCALE = 2**24


class Accuracy(NamedTuple):
    """A model's score on a split."""

    images: int
    loss: float  # without label smoothing
    top1: float  # in percent
    top5: float

    def __str__(self) -> str:
        return f"top-1 {self.top1:.2f}%  top-5 {self.top5:.2f}%  loss {self.loss:.4f}  on {self.images:,} images"


def validation_batches(comm: Communicator, replica: Replica, loader: Loader, split: Split) -> Iterator[Batch]:
    """This rank's share of the split, with the validation crop."""
    crop = validation_crop(replica.network.preprocessing)
    return loader.stream(split, crop, sample_validation_batches(len(split), loader.micro_batch, comm.rank, comm.size))


def evaluate(
    comm: Communicator,
    replica: Replica,
    loader: Loader,
    split: Split,
    bad: BadImages,
    before_batch: Callable[[], object] = lambda: None,
    predictions: SplitPredictions | None = None,
) -> Accuracy:
    """Scores the split, and fills in the `predictions` if there are any. All ranks call this together.

    An image that cannot be read counts as a miss, and has no loss. All ranks call `before_batch` equally often, so it
    may run a collective.
    """
    rounds = range(ceil_div(len(split), loader.micro_batch * comm.size))
    counts = Counter[str]()
    for _, batch in zip_longest(rounds, validation_batches(comm, replica, loader, split)):
        before_batch()
        if batch is None:
            continue
        bad.note(batch.bad)
        good = np.flatnonzero(~np.isin(batch.sampled.indices, list(batch.bad)))
        scores, losses, label_ranks = (values[good] for values in replica.evaluate(batch.images, batch.labels))
        if predictions:
            predictions.note(batch.sampled.indices[good], scores, label_ranks)
        finite = np.isfinite(losses)
        counts.update(
            decoded=len(label_ranks),
            top1=int((label_ranks < 1).sum()),
            top5=int((label_ranks < TOP_K).sum()),
            scaled_loss=sum(round(loss * _LOSS_SCALE) for loss in losses[finite].tolist()),
            not_finite=int((~finite).sum()),
        )
    totals = Counter[str]()
    for theirs in comm.allgather(counts):
        totals.update(theirs)
    decoded = totals["decoded"]
    bad.share(comm)
    if predictions:
        predictions.gather(comm)
    if not decoded:
        raise JobInputError(f"{split.source}: none of its {len(split):,} validation images can be read")
    if len(split) - decoded > max_tolerated(len(split), share := replica.recipe.max_bad_share):
        raise JobInputError(
            f"{split.source}: {len(split) - decoded:,} of its {len(split):,} validation images are bad, which is past "
            f"max_bad_share ({share:g}) and would falsify the score. Repair or remove them; `kilonet data check` "
            "lists them all"
        )
    loss = math.nan if totals["not_finite"] else totals["scaled_loss"] / _LOSS_SCALE / decoded
    return Accuracy(len(split), loss, 100 * totals["top1"] / len(split), 100 * totals["top5"] / len(split))
