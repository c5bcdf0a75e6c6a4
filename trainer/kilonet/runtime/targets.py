"""The targets as a matrix, for a loss that is not one of the fused kernels. Those make theirs from the labels."""

import numpy as np

from kilonet.graph.graph import Objective
from kilonet.graph.tensor import HostArray


def dense_targets(
    labels: HostArray, classes: int, objective: Objective, label_shares: HostArray | None, *, multi_label: bool
) -> HostArray:
    """The (N, classes) targets after mixup and label smoothing, from class indices or from a row for each image.

    `label_shares` is mixup's lambda for each image, whose partner is the image before it.
    """
    targets = (labels[:, None] == np.arange(classes) if labels.ndim == 1 else labels).astype(np.float32)
    if label_shares is not None:
        targets = label_shares[:, None] * targets + (1 - label_shares[:, None]) * np.roll(targets, 1, axis=0)
    if smoothing := objective.label_smoothing:
        # With several labels, each class is a choice between two.
        targets = (1 - smoothing) * targets + smoothing / (2 if multi_label else classes)
    return targets if objective.threshold is None else (targets > objective.threshold).astype(np.float32)
