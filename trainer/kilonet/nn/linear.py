"""Convolutions and linear layers."""

import math

from kilonet.errors import InputError
from kilonet.graph.initializers import Uniform
from kilonet.graph.ops.convolution import ConvFunction, LinearFunction
from kilonet.nn.arguments import Size, only, pair, whole, with_channels
from kilonet.nn.module import Module
from kilonet.nn.parameter import Parameter, spec_of
from kilonet.nn.value import Traced, Value, call, value_of


class Conv2d(Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        only("padding_mode", padding_mode, "zeros")
        self.in_channels, self.out_channels = whole("in_channels", in_channels), whole("out_channels", out_channels)
        self.kernel_size, self.stride = pair("kernel_size", kernel_size), pair("stride", stride)
        self.dilation, self.groups = pair("dilation", dilation), whole("groups", groups)
        self.padding = padding if padding in ("same", "valid") else pair("padding", padding, 0)  # type: ignore[arg-type]
        if self.padding == "same" and self.stride != (1, 1):
            raise InputError("padding='same' is for a stride of 1, as in PyTorch; give a number")
        if in_channels % groups or out_channels % groups:
            raise InputError(f"{groups} groups must divide the {in_channels} input and {out_channels} output channels")
        self.weight = Parameter.drawn(self._weight_shape, Uniform())
        self.bias = Parameter.drawn((self.out_channels,), Uniform()) if bias else None

    @property
    def _weight_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels // self.groups, *self.kernel_size

    def forward(self, x: Traced) -> Value:
        padding, extra = self.padding, (0, 0)
        if isinstance(padding, str):
            spans = [
                gap * (size - 1) * (padding == "same")
                for gap, size in zip(self.dilation, self.kernel_size, strict=True)
            ]
            padding, extra = (spans[0] // 2, spans[1] // 2), (spans[0] % 2, spans[1] % 2)
        function = ConvFunction(
            outputs=self.out_channels,
            weight=spec_of(self.weight, self._weight_shape),
            bias=spec_of(self.bias, (self.out_channels,)),
            kernel=self.kernel_size,
            stride=self.stride,
            padding=padding,
            extra_padding=extra,
            dilation=self.dilation,
            groups=self.groups,
        )
        return call(function, with_channels(x, self.in_channels))


class Linear(Module):
    """Acts on the channels of each pixel or token."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = whole("in_features", in_features), whole("out_features", out_features)
        self.weight = Parameter.drawn((self.out_features, self.in_features), Uniform())
        self.bias = Parameter.drawn((self.out_features,), Uniform()) if bias else None

    def forward(self, x: Traced) -> Value:
        is_meant_flat = math.prod(value_of(x).tensor.shape[1:]) == self.in_features
        value = with_channels(x, self.in_features, "; put nn.Flatten() before it" if is_meant_flat else "")
        weight = spec_of(self.weight, (self.out_features, self.in_features))
        bias = spec_of(self.bias, (self.out_features,))
        return call(LinearFunction(outputs=self.out_features, weight=weight, bias=bias), value)


class Flatten(Module):
    """Each image as one pixel, in PyTorch's C,H,W order."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Traced) -> Value:
        return value_of(x).flatten(self.start_dim, self.end_dim)
