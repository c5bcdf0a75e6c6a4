"""`fit_classifier`: the ranks share out one pass over the training images, and rank 0 fits the classifier to it."""

from dataclasses import replace
from typing import Any

import numpy as np

from kilonet.backends.base import Backend
from kilonet.config.choices import validation_crop
from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.formats.snapshot import Snapshot
from kilonet.graph.tensor import HostArray
from kilonet.runtime.linear_probe import feature_network, fitted_classifier
from kilonet.runtime.replica import Replica
from kilonet_workers.data.loading.loader import Loader
from kilonet_workers.data.sampling import class_balanced_subset, sample_validation_batches
from kilonet_workers.data.split import Split
from kilonet_workers.distributed.job import Job

# Enough for a starting point. Training then sees all the images.
_MAX_IMAGES = 8192


def with_fitted_classifier(
    job: Job, start: Snapshot, backend: Backend[Any], loader: Loader, split: Split
) -> tuple[Snapshot, str]:
    """The snapshot with its classifier fitted, bitwise identical on any number of ranks, and a line for the log."""
    body = feature_network(start.network)
    replica = Replica(body, Recipe(model="features", fusion=start.recipe.fusion), backend)
    replica.load({name: start.weights[name] for name in body.parameters})
    chosen = class_balanced_subset(split.labels, _MAX_IMAGES, start.recipe.seed)
    own_batches = sample_validation_batches(len(chosen), loader.micro_batch, job.comm.rank, job.comm.size)
    sampler = (sampled._replace(indices=chosen[sampled.indices]) for sampled in own_batches)
    own: dict[int, HostArray] = {}
    for batch in loader.stream(split, validation_crop(body.preprocessing), sampler):
        rows = zip(batch.sampled.indices.tolist(), replica.infer(batch.images, batch.labels).scores, strict=False)
        own |= {index: row for index, row in rows if index not in batch.bad}  # training reports the bad ones
    features = dict(sorted(pair for theirs in job.comm.allgather(own) for pair in theirs.items()))

    def fit() -> dict[str, Any]:
        if not features:
            raise InputError(f"{split.source}: none of the training images that were tried can be read")
        if not np.isfinite(x := np.stack(list(features.values()))).all():
            raise InputError(f"--init: the weights give features that are not finite for {split.source}")
        indices = np.array(list(features))
        return fitted_classifier(
            start.network, x, split.multi_hot(indices) if split.is_multi_label else split.labels[indices]
        )

    note = f"init    fitted the classifier to the features of {len(features):,} images"
    return replace(start, weights=start.weights | job.on_first(fit)), note
