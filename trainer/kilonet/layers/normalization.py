"""Batch norm and local response normalisation."""

from typing import ClassVar

from kilonet.config.section import NonNegative, Number, Positive
from kilonet.graph.initializers import Constant, Fans, Initializer
from kilonet.graph.ops.batch_norm import BatchNormFunction
from kilonet.graph.ops.local_response import LocalResponseFunction, ResponseSize
from kilonet.layers.activations import ActivationName
from kilonet.layers.base import Layer, LayerScope


def normalize(
    scope: LayerScope, name: str, x: int, initial_scale: float, bias_init: Initializer, bias_fans: Fans | None = None
) -> int:
    """Adds a batch norm, whose four tensors have PyTorch's names under `name`."""
    scale = scope.parameter(f"{name}.weight", Constant(value=initial_scale))
    bias = scope.parameter(f"{name}.bias", bias_init)
    return scope.add(BatchNormFunction(statistics=name, scale=scale, bias=bias, bias_fans=bias_fans), x)


class BatchNorm(Layer):
    type: ClassVar[str] = "batchnorm"
    activation: ActivationName = "linear"
    scale_init: Number = 1.0

    def build(self, scope: LayerScope, x: int) -> int:
        return scope.activate(normalize(scope, scope.name, x, self.scale_init, Constant()), self.activation)


class LocalResponseNorm(Layer):
    """Local response normalisation (Krizhevsky et al. 2012). Unlike PyTorch's, alpha is not divided by the size."""

    type: ClassVar[str] = "lrn"
    size: ResponseSize = 5
    alpha: NonNegative = 1e-4
    beta: NonNegative = 0.75
    kappa: Positive = 1.0

    def build(self, scope: LayerScope, x: int) -> int:
        return scope.add(LocalResponseFunction(size=self.size, alpha=self.alpha, beta=self.beta, kappa=self.kappa), x)
