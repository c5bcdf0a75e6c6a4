"""Batch norm and local response norm."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from kilonet.graph.ops.activation import LINEAR, Slopes
from kilonet.graph.ops.base import STATISTIC_SCALE, AccumulatingOp, Op
from kilonet.graph.ops.parts import Gate, Normalization
from kilonet.graph.ops.pooling import Unpooling
from kilonet.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class BatchMoments(AccumulatingOp):
    """moments = (mean, 1 / sqrt(variance + epsilon)) of each channel of x.

    For the running statistics, it also accumulates the mean and the unbiased variance into the gradient buffer.
    """

    writes = ("moments", "mean_sum", "variance_sum", "overflow")
    fixed_scale = STATISTIC_SCALE
    x: Tensor
    moments: Tensor
    mean_sum: Tensor
    variance_sum: Tensor
    epsilon: float


@dataclass(frozen=True, eq=False)
class RunningMoments(Op):
    """moments = (mean, 1 / sqrt(variance + epsilon)) from the running statistics, as in eval mode."""

    writes = ("moments",)
    mean: Tensor
    variance: Tensor
    moments: Tensor
    epsilon: float


@dataclass(frozen=True, eq=False)
class BatchNorm(Op):
    """y = activation(xhat * scale + bias + residual), where xhat = (x - moments[0]) * moments[1].

    `signs` is the activation mask for backward: one bit for each value of y, set where that is positive. A byte holds
    eight channels, from its lowest bit up.
    """

    writes = ("y", "signs")
    x: Tensor
    moments: Tensor
    scale: Tensor
    bias: Tensor
    y: Tensor
    residual: Tensor | None = None
    slopes: Slopes = LINEAR
    residual_prologue: Normalization | None = None
    signs: Tensor | None = None

    def normalization(self) -> Normalization:
        return Normalization(self.moments, self.scale, self.bias, self.slopes)


@dataclass(frozen=True, eq=False)
class BatchNormBackwardSums(AccumulatingOp):
    """The reduction of batch norm's backward: dbias += sum(g) and dscale += sum(g * xhat), where g = gate(dy).

    `means` gets the same two sums over `divisor`, for `BatchNormBackwardInput`.
    """

    writes = ("means", "dscale", "dbias", "overflow")
    x: Tensor
    dy: Tensor
    gate: Gate
    moments: Tensor
    means: Tensor
    dscale: Tensor
    dbias: Tensor
    unpooling: Unpooling | None = None
    has_batch_moments: bool = True

    @property
    def divisor(self) -> float:
        """The number of pixels, or infinity with running statistics, since no gradient flows through those."""
        return float(self.x.pixels) if self.has_batch_moments else math.inf


@dataclass(frozen=True, eq=False)
class BatchNormBackwardInput(Op):
    """dx = scale * moments[1] * (g - means[0] - xhat * means[1]) and dresidual = g, where g = gate(dy)."""

    writes = ("dx", "dresidual")
    x: Tensor
    dy: Tensor
    gate: Gate
    moments: Tensor
    means: Tensor
    scale: Tensor
    dx: Tensor
    dresidual: Tensor | None
    unpooling: Unpooling | None = None
    shortcut: "BatchNormBackwardInput | None" = None  # the shortcut's batch norm, which has the same g


NormBackward = BatchNormBackwardSums | BatchNormBackwardInput


class ResponseNorm(NamedTuple):
    """y[c] = x[c] * (kappa + alpha * S)^-beta, where S sums x² over channels c - before to c + after."""

    before: int
    after: int
    alpha: float
    beta: float
    kappa: float


@dataclass(frozen=True, eq=False)
class LocalResponse(Op):
    x: Tensor
    y: Tensor
    norm: ResponseNorm


@dataclass(frozen=True, eq=False)
class LocalResponseBackward(Op):
    writes = ("dx",)
    x: Tensor
    dy: Tensor
    dx: Tensor
    norm: ResponseNorm
