"""Batch norm and local response normalisation."""

from typing import Annotated, ClassVar

from pydantic import Field

from kilonet.config.section import Count, NonNegative, Number, Positive
from kilonet.errors import InputError
from kilonet.graph import ops
from kilonet.graph.graph import Graph
from kilonet.graph.parameters import Role
from kilonet.graph.tensor import DType, Tensor
from kilonet.layers.base import ActivationName, Layer, Sampler, activate, declare_vector
from kilonet.layers.initializers import filled

EPSILON = 1e-5


def normalize(graph: Graph, name: str, x: Tensor, initial_scale: float, sample_bias: Sampler) -> Tensor:
    """Emits a batch norm, and declares its four tensors under `name` with PyTorch's names."""
    scale = declare_vector(graph, f"{name}.weight", x.channels, Role.UNDECAYED, filled(initial_scale))
    bias = declare_vector(graph, f"{name}.bias", x.channels, Role.UNDECAYED, sample_bias)
    mean = declare_vector(graph, f"{name}.running_mean", x.channels, Role.STATISTIC, filled(0))
    variance = declare_vector(graph, f"{name}.running_var", x.channels, Role.STATISTIC, filled(1))
    moments = Tensor(f"{name}.moments", (2, x.channels), DType.FLOAT)
    if not graph.training or graph.is_frozen or graph.objective.freezes_statistics:
        graph.ops.append(ops.RunningMoments(mean, variance, moments, EPSILON))
    elif x.pixels > 1:
        graph.ops.append(ops.BatchMoments(x, moments, mean.gradient(), variance.gradient(), EPSILON))
    else:
        raise InputError("batch norm cannot train on one value a channel; use a micro_batch of 2 or more")
    y = x.like(name)
    graph.ops.append(ops.BatchNorm(x, moments, scale, bias, y))
    return y


class BatchNorm(Layer):
    type: ClassVar[str] = "batchnorm"
    activation: ActivationName = "linear"
    scale_init: Number = 1.0

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        return activate(graph, normalize(graph, name, x, self.scale_init, filled(0)), self.activation)


class LocalResponseNorm(Layer):
    """Local response normalisation (Krizhevsky et al. 2012). Unlike PyTorch's, alpha is not divided by the size."""

    type: ClassVar[str] = "lrn"
    size: Annotated[Count, Field(le=255)] = 5
    alpha: NonNegative = 1e-4
    beta: NonNegative = 0.75
    kappa: Positive = 1.0

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        y = x.like(name)
        norm = ops.ResponseNorm((self.size - 1) // 2, self.size // 2, self.alpha, self.beta, self.kappa)
        graph.ops.append(ops.LocalResponse(x, y, norm))
        return y
