"""Max pooling, average pooling and upsampling."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from kilonet.config.section import Count, Number
from kilonet.graph.ops.pooling import (
    MAX_POOL_SIZE,
    AdaptiveAvgPoolFunction,
    AvgPoolFunction,
    MaxPoolFunction,
    Padding,
    UpsampleFactor,
    UpsampleFunction,
    check_pool_padding,
)
from kilonet.layers.base import Layer, LayerScope


class MaxPool(Layer):
    """Max pooling. `ceil` is PyTorch's ceil_mode, and `extra_padding` is added at the bottom and right only."""

    type: ClassVar[str] = "maxpool"
    size: Annotated[Count, Field(le=MAX_POOL_SIZE)] = 2
    stride: Count | None = None
    padding: Padding = 0
    extra_padding: Annotated[Padding, Field(le=1)] = 0
    ceil: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_pool_padding(self.padding, self.size, self.extra_padding, ceil=self.ceil)
        return self

    def build(self, scope: LayerScope, x: int) -> int:
        size, stride, padding = ((value, value) for value in (self.size, self.stride or self.size, self.padding))
        pool = MaxPoolFunction(
            size=size, stride=stride, padding=padding, extra_padding=self.extra_padding, ceil=self.ceil
        )
        return scope.add(pool, x)


class AvgPool(Layer):
    """Average pooling over windows of `size`, or without one adaptive pooling to `output_size`, by default 1."""

    type: ClassVar[str] = "avgpool"
    size: Count | None = None
    stride: Count | None = None
    padding: Padding = 0
    output_size: Count | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.size is None and (self.stride or self.padding):
            raise ValueError("stride and padding need a size")
        if self.size and self.output_size:
            raise ValueError("give size or output_size, not both")
        check_pool_padding(self.padding, self.size or 0)
        return self

    def build(self, scope: LayerScope, x: int) -> int:
        if self.size is None:
            side = self.output_size or 1
            return scope.add(AdaptiveAvgPoolFunction(output_size=(side, side)), x)
        size, stride, padding = ((value, value) for value in (self.size, self.stride or self.size, self.padding))
        return scope.add(AvgPoolFunction(size=size, stride=stride, padding=padding), x)


class Upsample(Layer):
    """Nearest-neighbour upsampling by the factor `stride`, with the values multiplied by `scale`."""

    type: ClassVar[str] = "upsample"
    stride: UpsampleFactor = 2
    scale: Number = 1.0

    def build(self, scope: LayerScope, x: int) -> int:
        return scope.add(UpsampleFunction(factor=self.stride, scale=self.scale), x)
