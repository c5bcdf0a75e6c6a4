"""The losses, and the top-1 and top-5 metrics."""

from dataclasses import dataclass

import numpy as np

from kilonet.graph.ops.base import STATISTIC_SCALE, AccumulatingOp, Op
from kilonet.graph.tensor import HostArray, Tensor

TOP_K = 5


@dataclass(frozen=True, eq=False)
class Loss(Op):
    """Each image's scores and loss against its smoothed one-hot label, and dx = gradient_scale * d loss / dx.

    With `softmax` the scores are softmax(x / temperature) within each group, and the loss is cross-entropy. Without,
    they are x and the squared error. `mixup_params` gives part of each label to the image before.
    With `binary`, the loss is the mean binary cross-entropy of x,
    against targets that are 0 or 1 by the `threshold` if there is one.
    """

    writes = ("scores", "losses", "dx")
    x: Tensor
    labels: Tensor
    scores: Tensor
    losses: Tensor
    softmax: bool
    smoothing: float
    dx: Tensor | None = None
    gradient_scale: float = 1.0
    groups: int = 1
    temperature: float = 1.0
    mixup_params: Tensor | None = None
    binary: bool = False
    threshold: float | None = None


@dataclass(frozen=True, eq=False)
class LabelRank(Op):
    """How many classes beat each image's label: top-k is a hit where this is under k.

    Ties go to the lower class index, and a label that scores NaN comes last.
    """

    writes = ("label_ranks",)
    x: Tensor
    labels: Tensor
    label_ranks: Tensor


def rank_labels(scores: HostArray, labels: HostArray) -> HostArray:
    """The same on the host."""
    own = scores[np.arange(len(scores)), labels][:, None]
    earlier = np.arange(scores.shape[1]) < labels[:, None]
    beaten_by = ((scores > own) | ((scores == own) & earlier)).sum(axis=1)
    return np.where(np.isnan(own[:, 0]), max(scores.shape[1], TOP_K), beaten_by)


@dataclass(frozen=True, eq=False)
class AccumulateMetrics(AccumulatingOp):
    """totals += scale * (sum of losses, top-1 hits, top-5 hits)."""

    writes = ("totals", "overflow")
    fixed_scale = STATISTIC_SCALE
    losses: Tensor
    label_ranks: Tensor
    totals: Tensor
    scale: float
