"""Batch norm and local response norm."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from kilonet.graph.ops.activation import (
    LINEAR,
    Slopes,
)
from kilonet.graph.ops.base import STATISTIC_SCALE, AccumulatingOp, Op
from kilonet.graph.ops.parts import Gate, Normalization
from kilonet.graph.ops.pooling import (
    Unpooling,
)
from kilonet.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class BatchMoments(AccumulatingOp):
    """moments = (mean, 1 / sqrt(variance + epsilon)) of x by channel. The sums get the mean and unbiased variance."""

    writes = ("moments", "mean_sum", "variance_sum", "overflow")
    fixed_scale = STATISTIC_SCALE
    x: Tensor
    moments: Tensor
    mean_sum: Tensor
    variance_sum: Tensor
    epsilon: float


@dataclass(frozen=True, eq=False)
class RunningMoments(Op):
    """The same moments from the running statistics."""

    writes = ("moments",)
    mean: Tensor
    variance: Tensor
    moments: Tensor
    epsilon: float


@dataclass(frozen=True, eq=False)
class BatchNorm(Op):
    """y = slopes(xhat * scale + bias + residual), where xhat = (x - moments[0]) * moments[1].

    Bit i of a byte of `signs` is set where the byte's channel i is positive.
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
    """With g = gate(dy): dbias += sum(g), dscale += sum(g * xhat), and `means` holds both as means."""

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
        """Of `means`. They are the gradient's path through the moments, which running statistics do not give it."""
        return float(self.x.pixels) if self.has_batch_moments else math.inf


@dataclass(frozen=True, eq=False)
class BatchNormBackwardInput(Op):
    """dx = scale * moments[1] * (g - means[0] - xhat * means[1]), and dresidual = g."""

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
    shortcut: "BatchNormBackwardInput | None" = None  # another with the same g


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
