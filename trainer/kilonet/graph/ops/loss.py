"""The losses, and the top-1 and top-5 metrics."""

from dataclasses import dataclass

import numpy as np

from kilonet.graph.ops.base import STATISTIC_SCALE, AccumulatingOp, Op
from kilonet.graph.tensor import HostArray, Tensor

TOP_K = 5


@dataclass(frozen=True, eq=False)
class Loss(Op):
    """The base of the losses: each image's scores and loss, and in training dx = gradient_scale * d loss / dx.

    The target is the one-hot label with label `smoothing`. With `mixup_params`, part of it goes to the label of the
    image before.
    """

    writes = ("scores", "losses", "dx")
    x: Tensor
    labels: Tensor
    scores: Tensor
    losses: Tensor
    smoothing: float
    mixup_params: Tensor | None = None
    dx: Tensor | None = None
    gradient_scale: float = 1.0


@dataclass(frozen=True, eq=False)
class SoftmaxCrossEntropy(Loss):
    """Cross-entropy of the scores, which are softmax(x / temperature) within each of `groups` runs of classes."""

    groups: int = 1
    temperature: float = 1.0


@dataclass(frozen=True, eq=False)
class BinaryCrossEntropy(Loss):
    """The mean over classes of the binary cross-entropy of the scores, which are sigmoid(x).

    With a `threshold`, targets above it become 1 and the others 0.
    """

    threshold: float | None = None


@dataclass(frozen=True, eq=False)
class SquaredError(Loss):
    """The sum over classes of (x - target)^2. The scores are x itself."""


@dataclass(frozen=True, eq=False)
class LabelRank(Op):
    """The rank of each image's label: how many classes score higher. Top-k is a hit where it is below k.

    Ties go to the lower class index, and a label that scores NaN comes last.
    """

    writes = ("label_ranks",)
    x: Tensor
    labels: Tensor
    label_ranks: Tensor


def rank_labels(scores: HostArray, labels: HostArray) -> HostArray:
    """Computes the `LabelRank` op in NumPy, from (N, classes) scores."""
    label_scores = scores[np.arange(len(scores)), labels][:, None]
    earlier = np.arange(scores.shape[1]) < labels[:, None]
    beaten_by = ((scores > label_scores) | ((scores == label_scores) & earlier)).sum(axis=1)
    return np.where(np.isnan(label_scores[:, 0]), max(scores.shape[1], TOP_K), beaten_by)


@dataclass(frozen=True, eq=False)
class AccumulateMetrics(AccumulatingOp):
    """totals += scale * (sum of losses, top-1 hits, top-5 hits)."""

    writes = ("totals", "overflow")
    fixed_scale = STATISTIC_SCALE
    losses: Tensor
    label_ranks: Tensor
    totals: Tensor
    scale: float
