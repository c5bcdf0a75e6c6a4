"""Convolutional and fully connected layers."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from kilonet.config.section import Count, Integer, Number
from kilonet.errors import InputError
from kilonet.graph import ops
from kilonet.graph.graph import Graph
from kilonet.graph.parameters import Parameter, Role
from kilonet.graph.tensor import MemorySpace, Tensor
from kilonet.layers.base import ActivationName, Layer, activate, declare, declare_vector, window_count
from kilonet.layers.initializers import Constant, Fans, HeNormal, Initializer, Uniform
from kilonet.layers.normalization import normalize

# "classes" stands for the number of classes in the data.
Width = Count | Literal["classes"]

MAX_STRIDE = 64


class _Weighted(Layer):
    """A convolution or matrix multiplication, then a bias or a batch norm, then an activation."""

    activation: ActivationName = "linear"
    batch_norm: bool = False
    bias: bool = True
    norm_name: str | None = None
    weight_init: Initializer = HeNormal()
    bias_init: Initializer = Constant()
    scale_init: Number = 1.0

    def _emit_weighted(
        self,
        graph: Graph,
        x: Tensor,
        y: Tensor,
        file_shape: tuple[int, ...],
        kernel: tuple[int, int],
        shape: ops.ConvShape,
    ) -> Tensor:
        name, filters, channels = y.name, y.channels, x.channels // shape.groups
        kernel_area = kernel[0] * kernel[1]
        fans = Fans(channels * kernel_area, filters * kernel_area if len(file_shape) == 4 else filters)
        # Padding inside a grouped weight would shift the groups against their channels.
        channel_axes = (0, 3) if shape.groups == 1 else ()
        weight = Tensor(
            f"{name}.weight", (filters, *kernel, channels), space=MemorySpace.WEIGHTS, channel_axes=channel_axes
        )
        declare(graph, Parameter(weight, file_shape, Role.DECAYED, self.weight_init.sampler(fans)))
        sample_bias = self.bias_init.sampler(fans)
        has_bias = self.bias and not self.batch_norm
        bias = declare_vector(graph, f"{name}.bias", filters, Role.UNDECAYED, sample_bias) if has_bias else None
        graph.ops.append(ops.Conv(x, weight, bias, y, shape))
        if self.batch_norm:
            y = normalize(graph, self.norm_name or f"{name}.bn", y, self.scale_init, sample_bias)
        return activate(graph, y, self.activation)


class Convolution(_Weighted):
    """A 2-D convolution with a square kernel of side `size`, and `filters` output channels."""

    type: ClassVar[str] = "convolutional"
    filters: Width
    size: Count = 1
    stride: Annotated[Count, Field(le=MAX_STRIDE)] = 1
    padding: Annotated[Integer, Field(ge=0)] | Literal["same"] = 0
    groups: Count = 1
    blur: bool = False  # BlurPool: blur the input, so that the stride does not alias (Zhang 2019)

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        count, height, width, channels = x.shape
        filters = graph.classes if self.filters == "classes" else self.filters
        if channels % self.groups or filters % self.groups:
            raise InputError(f"{self.groups} groups must divide its {channels} input channels and {filters} filters")
        padding = self.size // 2 if self.padding == "same" else self.padding
        rows, columns = (window_count(extent, self.size, self.stride, padding) for extent in (height, width))
        y = Tensor(name, (count, rows, columns, filters))
        if self.blur:
            blurred = x.like(f"blur({x.name})")
            graph.ops.append(ops.Blur(x, blurred))
            x = blurred
        kernel = (self.size, self.size)
        file_shape = (filters, channels // self.groups, *kernel)
        return self._emit_weighted(graph, x, y, file_shape, kernel, ops.ConvShape(self.stride, padding, self.groups))


class Connected(_Weighted):
    """A fully connected layer, as nn.Linear. Files hold its weights for an input flattened in C,H,W order."""

    type: ClassVar[str] = "connected"
    outputs: Width
    weight_init: Initializer = Uniform()

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        count, height, width, channels = x.shape
        outputs = graph.classes if self.outputs == "classes" else self.outputs
        y = Tensor(name, (count, 1, 1, outputs))
        return self._emit_weighted(
            graph, x, y, (outputs, channels * height * width), (height, width), ops.ConvShape(1, 0, 1)
        )
