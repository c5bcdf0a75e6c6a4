"""Batch norm."""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from kilonet.config.section import NonNegative, Probability
from kilonet.errors import InputError
from kilonet.graph.activations import LINEAR, Activation, X
from kilonet.graph.expressions import constant
from kilonet.graph.function import Function
from kilonet.graph.graph import Graph, ParameterSpec
from kilonet.graph.initializers import Constant, Fans
from kilonet.graph.onnx import OnnxBuilder, to_onnx
from kilonet.graph.ops.base import AccumulatingOp, Op, StatisticsOp, Tape, backward
from kilonet.graph.ops.parts import NO_ACTIVATION, ActivationGradient, Normalization
from kilonet.graph.ops.pointwise import Pointwise, activation_backward
from kilonet.graph.ops.pooling import Unpooling
from kilonet.graph.parameters import Parameter, Role
from kilonet.graph.tensor import DType, MemorySpace, Tensor

EPSILON = 1e-5


@dataclass(frozen=True, eq=False)
class BatchMoments(StatisticsOp):
    """moments = (mean, 1 / sqrt(variance + epsilon)) of each channel of x.

    For the running statistics, it also accumulates the mean and the unbiased variance into the gradient buffer.
    """

    writes = ("moments", "mean_sum", "variance_sum", "overflow")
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
    """y = activation(z), with z = (xhat * scale + bias) * image_scale + residual and xhat = (x - mean) * inverse_std.

    `image_scale` is drop path's factor: float32, of shape N,1,1,1. For backward, `pre_activation` gets z, or `signs`
    gets one bit for each value, set where z is positive. A byte holds eight channels, from its lowest bit up.
    """

    writes = ("y", "pre_activation", "signs")
    x: Tensor
    moments: Tensor
    scale: Tensor
    bias: Tensor
    y: Tensor
    has_batch_moments: bool = True  # if not, they are the running statistics, through which no gradient flows
    image_scale: Tensor | None = None
    residual: Tensor | None = None
    activation: Activation = LINEAR
    residual_prologue: Normalization | None = None
    pre_activation: Tensor | None = None
    signs: Tensor | None = None

    def normalization(self) -> Normalization:
        return Normalization(self.moments, self.scale, self.bias, self.activation)

    @property
    def is_plain(self) -> bool:
        """Whether y is a function of x alone, so that `normalization` can recompute it."""
        return not (self.residual or self.image_scale)


@dataclass(frozen=True, eq=False)
class BatchNormBackwardSums(AccumulatingOp):
    """The reduction of batch norm's backward: dbias += sum(g) and dscale += sum(g * xhat), for those that it has.

    g = activation_gradient(dy) * image_scale. `means` gets the same sums over `divisor`, for `BatchNormBackwardInput`.
    """

    writes = ("means", "dscale", "dbias", "overflow")
    x: Tensor
    dy: Tensor
    activation_gradient: ActivationGradient
    moments: Tensor
    means: Tensor
    dscale: Tensor | None
    dbias: Tensor | None
    image_scale: Tensor | None = None
    unpooling: Unpooling | None = None
    has_batch_moments: bool = True

    @property
    def divisor(self) -> float:
        """The number of pixels, or infinity with running statistics, since no gradient flows through those."""
        return float(self.x.pixels) if self.has_batch_moments else math.inf


@dataclass(frozen=True, eq=False)
class BatchNormBackwardInput(Op):
    """dx = scale * moments[1] * (g - means[0] - xhat * means[1]).

    dresidual = activation_gradient(dy), and g is that times `image_scale`.
    """

    writes = ("dx", "dresidual")
    x: Tensor
    dy: Tensor
    activation_gradient: ActivationGradient
    moments: Tensor
    means: Tensor
    scale: Tensor
    dx: Tensor
    dresidual: Tensor | None
    image_scale: Tensor | None = None
    unpooling: Unpooling | None = None
    shortcut: "BatchNormBackwardInput | None" = None  # the shortcut's batch norm, which has the same g


NormBackward = BatchNormBackwardSums | BatchNormBackwardInput


class BatchNormFunction(Function):
    kind: ClassVar[str] = "batch_norm"
    statistics: str  # the prefix of the names of its running mean and variance
    scale: ParameterSpec | None
    bias: ParameterSpec | None
    epsilon: NonNegative = EPSILON
    momentum: Probability | None = None  # by default the recipe's
    bias_fans: Fans | None = None  # for the bias's initialiser, where that is meant for the convolution before it

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        scale = graph.declare(self.scale, (x.channels,)) if self.scale else _filled(graph, x.channels, 1)
        bias = (
            graph.declare(self.bias, (x.channels,), fans=self.bias_fans) if self.bias else _filled(graph, x.channels, 0)
        )
        mean = self._statistic(graph, "running_mean", x.channels, 0)
        variance = self._statistic(graph, "running_var", x.channels, 1)
        moments = Tensor(f"{graph.module}.moments", (2, x.channels), DType.FLOAT)
        has_batch_moments = graph.training and not (graph.is_frozen or graph.objective.freezes_statistics)
        if not has_batch_moments:
            graph.ops.append(RunningMoments(mean, variance, moments, self.epsilon))
        elif x.pixels > 1:
            graph.ops.append(BatchMoments(x, moments, mean.gradient(), variance.gradient(), self.epsilon))
        else:
            raise InputError("batch norm cannot train on one value a channel; use a micro_batch of 2 or more")
        y = graph.tensor(x.shape)
        graph.ops.append(BatchNorm(x, moments, scale, bias, y, has_batch_moments))
        return y

    def _statistic(self, graph: Graph, name: str, channels: int, initial: float) -> Tensor:
        tensor = Tensor(f"{self.statistics}.{name}", (channels,), DType.FLOAT, MemorySpace.WEIGHTS)
        sample = partial(Constant(value=initial).sample, Fans(1, 1))
        lr_scale = 0 if graph.is_frozen else 1
        return graph.register(Parameter(tensor, (channels,), Role.STATISTIC, sample, lr_scale, self.momentum))


def _filled(graph: Graph, channels: int, value: float) -> Tensor:
    """Stands in for a scale or a bias that the batch norm does not have."""
    vector = graph.tensor((channels,), DType.FLOAT)
    graph.ops.append(Pointwise(constant(value), (), vector))
    return vector


@backward.register
def _batch_norm_backward(op: BatchNorm, tape: Tape, dy: Tensor) -> None:
    saved = op.pre_activation or op.y
    if not any(map(tape.needs_gradient, (op.x, op.scale, op.bias))):
        assert op.residual
        return tape.contribute(op.residual, X, [activation_backward(tape, op.activation, saved, dy)])
    has_activation = op.activation != LINEAR
    gradient = ActivationGradient(op.activation.slope, saved) if has_activation else NO_ACTIVATION
    shared = op.x, dy, gradient, op.moments, op.moments.like(f"d({op.moments.name})")
    dscale, dbias = map(tape.optional_output_for, (op.scale, op.bias))
    dresidual = dy.like(f"d({op.residual.name})") if op.residual and has_activation else None
    tape.append(
        BatchNormBackwardSums(*shared, dscale, dbias, op.image_scale, has_batch_moments=op.has_batch_moments),
        BatchNormBackwardInput(*shared, op.scale, tape.output_for(op.x), dresidual, op.image_scale),
    )
    if op.residual:
        tape.contribute(op.residual, X, [dresidual or dy])
    return None


@to_onnx.register
def _moments_to_onnx(op: RunningMoments, node: OnnxBuilder) -> None:
    """Adds nothing, as ONNX's batch norm takes the statistics themselves."""


@to_onnx.register
def _batch_norm_to_onnx(op: BatchNorm, node: OnnxBuilder) -> None:
    running = next(
        other for other in node.graph.ops if isinstance(other, RunningMoments) and other.moments is op.moments
    )
    vectors = map(node.vector, (op.scale, op.bias, running.mean, running.variance))
    node.values[op.y] = node("BatchNormalization", op.x, *vectors, epsilon=running.epsilon)
