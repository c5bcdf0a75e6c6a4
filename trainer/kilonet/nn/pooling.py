"""Max pooling and average pooling."""

from typing import Any

from kilonet.graph.ops.pooling import AdaptiveAvgPoolFunction, AvgPoolFunction, MaxPoolFunction
from kilonet.nn.arguments import Size, only, pair
from kilonet.nn.module import Module
from kilonet.nn.value import Traced, Value, call


class _SlidingPool(Module):
    def __init__(self, kernel_size: Size, stride: Size | None, padding: Size, ceil_mode: bool) -> None:
        self.kernel_size = pair("kernel_size", kernel_size)
        self.stride = self.kernel_size if stride is None else pair("stride", stride)
        self.padding, self.ceil_mode = pair("padding", padding, 0), ceil_mode

    def _window(self) -> dict[str, Any]:
        return {"size": self.kernel_size, "stride": self.stride, "padding": self.padding, "ceil": self.ceil_mode}


class MaxPool2d(_SlidingPool):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        only("dilation", pair("dilation", dilation), (1, 1))
        only("return_indices", return_indices, False)
        super().__init__(kernel_size, stride, padding, ceil_mode)

    def forward(self, x: Traced) -> Value:
        return call(MaxPoolFunction(**self._window()), x)


class AvgPool2d(_SlidingPool):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        only("divisor_override", divisor_override, None)
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = count_include_pad

    def forward(self, x: Traced) -> Value:
        return call(AvgPoolFunction(**self._window(), counts_pad=self.count_include_pad), x)


class AdaptiveAvgPool2d(Module):
    def __init__(self, output_size: Size) -> None:
        self.output_size = pair("output_size", output_size)

    def forward(self, x: Traced) -> Value:
        return call(AdaptiveAvgPoolFunction(output_size=self.output_size), x)


class GlobalAvgPool(AdaptiveAvgPool2d):
    """The mean over an image's pixels or tokens, as (N, 1, 1, C)."""

    def __init__(self) -> None:
        super().__init__(1)
