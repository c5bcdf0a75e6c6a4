"""Max pooling, average pooling and upsampling."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from kilonet.config.section import Count, Integer, Number
from kilonet.graph import ops
from kilonet.graph.graph import Graph
from kilonet.graph.tensor import DType, Tensor, ceil_div
from kilonet.layers.base import Layer, window_count

# The argmax within a window is kept in one byte.
MAX_POOL_SIZE = 16
Padding = Annotated[Integer, Field(ge=0)]


def _check_padding(padding: int, size: int) -> None:
    if 2 * padding > size:
        raise ValueError(f"padding {padding} is more than half of size {size}")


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
        _check_padding(self.padding, self.size)
        if self.extra_padding and (self.ceil or self.padding + 1 >= self.size):
            raise ValueError(f"with that padding a window of size {self.size} could lie wholly outside the input")
        return self

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        count, height, width, channels = x.shape
        stride = self.stride or self.size
        y = Tensor(name, (count, self._windows(height, stride), self._windows(width, stride), channels))
        argmax = Tensor(f"{name}.argmax", y.shape, DType.BYTE)
        graph.ops.append(ops.MaxPool(x, y, argmax, ops.Window.sliding(self.size, stride, self.padding)))
        return y

    def _windows(self, extent: int, stride: int) -> int:
        if not self.ceil:
            return window_count(extent, self.size, stride, self.padding, self.extra_padding)
        starting_inside = ceil_div(extent + self.padding, stride)
        return min(ceil_div(max(extent + 2 * self.padding - self.size, 0), stride) + 1, starting_inside)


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
        _check_padding(self.padding, self.size or 0)
        return self

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        count, height, width, channels = x.shape
        (rows, row_window), (columns, column_window) = self._axis(height), self._axis(width)
        y = Tensor(name, (count, rows, columns, channels))
        if y.shape == x.shape and self.size is None:
            return x
        graph.ops.append(ops.AvgPool(x, y, row_window, column_window))
        return y

    def _axis(self, extent: int) -> tuple[int, ops.Window]:
        if self.size is None:
            outputs = self.output_size or 1
            return outputs, ops.Window.adaptive(extent, outputs)
        stride = self.stride or self.size
        window = ops.Window.sliding(self.size, stride, self.padding)
        return window_count(extent, self.size, stride, self.padding), window


class Upsample(Layer):
    """Nearest-neighbour upsampling by the factor `stride`, with the values multiplied by `scale`."""

    type: ClassVar[str] = "upsample"
    stride: Annotated[Count, Field(le=64)] = 2
    scale: Number = 1.0

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        count, height, width, channels = x.shape
        if self.scale != 1:
            scaled = x.like(f"scale({x.name})")
            graph.ops.append(ops.Crop(x, None, scaled, self.scale, 0.0, False, salt=0))
            x = scaled
        y = Tensor(name, (count, height * self.stride, width * self.stride, channels))
        # Adaptive pooling to a multiple of the size has one pixel in each window.
        windows = (ops.Window.adaptive(extent, extent * self.stride) for extent in (height, width))
        graph.ops.append(ops.AvgPool(x, y, *windows))
        return y
