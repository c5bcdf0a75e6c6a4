"""Convolutional and fully connected layers."""

from typing import Any, ClassVar, Literal

from kilonet.config.section import Count, Number
from kilonet.graph.initializers import Constant, Fans, HeNormal, Initializer, Uniform
from kilonet.graph.ops.convolution import ConvFunction, LinearFunction, Stride, WeightedFunction
from kilonet.graph.ops.pooling import Padding
from kilonet.layers.activations import ActivationName
from kilonet.layers.base import Layer, LayerScope
from kilonet.layers.normalization import normalize

# "classes" stands for the number of classes in the data.
Width = Count | Literal["classes"]


class _Weighted(Layer):
    """A convolution or matrix multiplication, then a bias or a batch norm, then an activation."""

    activation: ActivationName = "linear"
    batch_norm: bool = False
    bias: bool = True
    norm_name: str | None = None
    weight_init: Initializer = HeNormal()
    bias_init: Initializer = Constant()
    scale_init: Number = 1.0

    def _build(self, scope: LayerScope, x: int, kind: type[WeightedFunction], width: Width, **fields: Any) -> int:
        weight = scope.parameter(f"{scope.name}.weight", self.weight_init, weight_decay=True)
        bias = scope.parameter(f"{scope.name}.bias", self.bias_init) if self.bias and not self.batch_norm else None
        y = scope.add(
            kind(outputs=scope.classes if width == "classes" else width, weight=weight, bias=bias, **fields), x
        )
        if self.batch_norm:
            file_shape = scope.builder.graph.parameters[weight.name].file_shape
            fans = None if isinstance(self.bias_init, Constant) else Fans.of(file_shape)
            y = normalize(scope, self.norm_name or f"{scope.name}.bn", y, self.scale_init, self.bias_init, fans)
        return scope.activate(y, self.activation)


class Convolution(_Weighted):
    """A 2-D convolution with a square kernel of side `size`, and `filters` output channels."""

    type: ClassVar[str] = "convolutional"
    filters: Width
    size: Count = 1
    stride: Stride = 1
    padding: Padding | Literal["same"] = 0
    groups: Count = 1
    blur: bool = False  # BlurPool: blur the input, so that the stride does not alias (Zhang 2019)

    def build(self, scope: LayerScope, x: int) -> int:
        padding = self.size // 2 if self.padding == "same" else self.padding
        window = {"kernel": (self.size,) * 2, "stride": (self.stride,) * 2, "padding": (padding,) * 2}
        return self._build(scope, x, ConvFunction, self.filters, **window, groups=self.groups, blur=self.blur)


class Connected(_Weighted):
    """A fully connected layer, as nn.Linear. Files hold its weights for an input flattened in C,H,W order."""

    type: ClassVar[str] = "connected"
    outputs: Width
    weight_init: Initializer = Uniform()

    def build(self, scope: LayerScope, x: int) -> int:
        return self._build(scope, x, LinearFunction, self.outputs, flattens=True)
