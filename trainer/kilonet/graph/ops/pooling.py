"""Max pooling, average pooling and blurring."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from kilonet.config.section import Count, Integer, Number
from kilonet.errors import InputError
from kilonet.graph.activations import X
from kilonet.graph.function import Function
from kilonet.graph.graph import Graph
from kilonet.graph.onnx import OnnxBuilder, to_onnx
from kilonet.graph.ops.base import Op, Tape, backward
from kilonet.graph.ops.parts import Normalization
from kilonet.graph.ops.pointwise import emit_pointwise
from kilonet.graph.tensor import DType, HostArray, Tensor, ceil_div

# The argmax within a window is kept in one byte.
MAX_POOL_SIZE = 16

Padding = Annotated[Integer, Field(ge=0, le=2**20)]
UpsampleFactor = Annotated[Count, Field(le=64)]


class Window(NamedTuple):
    """Along one padded axis, output i pools from i * step // divisor up to (i * step + span) // divisor.

    An average counts the positions inside the input, and as zeros those up to `counted_pad` outside either end.
    """

    step: int
    span: int
    divisor: int
    pad: int
    counted_pad: int

    @staticmethod
    def sliding(size: int, stride: int, pad: int, *, counts_pad: bool = True) -> "Window":
        return Window(stride, size, 1, pad, pad if counts_pad else 0)

    @staticmethod
    def adaptive(inputs: int, outputs: int) -> "Window":
        return Window(inputs, inputs + outputs - 1, outputs, 0, 0)

    def bounds(self, inputs: int, outputs: int) -> HostArray:
        """A row for each output: its first input, the one past its last, and what its average divides by."""
        starts = np.arange(outputs) * self.step
        first, end = np.stack([starts, starts + self.span]) // self.divisor - self.pad
        counts = np.minimum(end, inputs + self.counted_pad) - np.maximum(first, -self.counted_pad)
        return np.column_stack([np.maximum(first, 0), np.minimum(end, inputs), counts])


@dataclass(frozen=True, eq=False)
class MaxPool(Op):
    """`argmax` holds row * columns.span + column of each window's first maximum. Positions outside x are ignored."""

    writes = ("y", "argmax")
    x: Tensor
    y: Tensor
    argmax: Tensor
    rows: Window
    columns: Window
    prologue: Normalization | None = None


@dataclass(frozen=True, eq=False)
class MaxPoolBackward(Op):
    writes = ("dx",)
    dy: Tensor
    argmax: Tensor
    dx: Tensor
    rows: Window
    columns: Window


@dataclass(frozen=True, eq=False)
class Unpooling(Op):
    """A prologue that replaces a MaxPoolBackward. The op that has it takes the pooled gradient as its dy."""

    writes = ()
    argmax: Tensor
    rows: Window
    columns: Window


@dataclass(frozen=True, eq=False)
class AvgPool(Op):
    """y = the mean of each window."""

    x: Tensor
    y: Tensor
    rows: Window
    columns: Window


@dataclass(frozen=True, eq=False)
class AvgPoolBackward(Op):
    writes = ("dx",)
    dy: Tensor
    dx: Tensor
    rows: Window
    columns: Window


@dataclass(frozen=True, eq=False)
class Blur(Op):
    """Filters each channel with (1, 2, 1) / 4 along both axes, with zero padding. This op is its own backward."""

    x: Tensor
    y: Tensor


def blur_weights(channels: int) -> HostArray:
    """The weights of the depthwise convolution that equals `Blur`, in PyTorch's layout."""
    return np.tile(np.outer([1, 2, 1], [1, 2, 1]) / 16, (channels, 1, 1, 1))


def window_count(extent: int, size: int, stride: int, padding: int, extra_padding: int = 0) -> int:
    """The output size of a convolution or pool along one axis: the number of whole windows that fit."""
    if extent + 2 * padding + extra_padding < size:
        raise InputError(
            f"a window of size {size} does not fit an input of side {extent} with padding {padding}; "
            "use larger images or fewer strides before it"
        )
    return (extent + 2 * padding + extra_padding - size) // stride + 1


def check_pool_padding(padding: int, size: int, extra_padding: int = 0, *, ceil: bool = False) -> None:
    if 2 * padding > size:
        raise ValueError(f"padding {padding} is more than half of size {size}")
    if extra_padding and (ceil or padding + 1 >= size):
        raise ValueError(f"with that padding a window of size {size} could lie wholly outside the input")


class _SlidingPool(Function):
    """`ceil` is PyTorch's ceil_mode, and `extra_padding` is added at the bottom and the right only."""

    size: tuple[Count, Count]
    stride: tuple[Count, Count]
    padding: tuple[Padding, Padding] = (0, 0)
    extra_padding: Annotated[Padding, Field(le=1)] = 0
    ceil: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        for padding, size in zip(self.padding, self.size, strict=True):
            check_pool_padding(padding, size, self.extra_padding, ceil=self.ceil)
        return self

    def _output(self, graph: Graph, x: Tensor) -> Tensor:
        return graph.tensor((x.shape[0], *(self._count(x.shape[1 + axis], axis) for axis in (0, 1)), x.channels))

    def _count(self, extent: int, axis: int) -> int:
        size, stride, padding = self.size[axis], self.stride[axis], self.padding[axis]
        if not self.ceil:
            return window_count(extent, size, stride, padding, self.extra_padding)
        starting_inside = ceil_div(extent + padding, stride)
        return min(ceil_div(max(extent + 2 * padding - size, 0), stride) + 1, starting_inside)

    def _window(self, axis: int, *, counts_pad: bool = True) -> Window:
        return Window.sliding(self.size[axis], self.stride[axis], self.padding[axis], counts_pad=counts_pad)


class MaxPoolFunction(_SlidingPool):
    kind: ClassVar[str] = "max_pool"

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        if max(self.size) > MAX_POOL_SIZE:
            raise InputError(f"a window of size {max(self.size)} is above the limit of {MAX_POOL_SIZE}")
        y = self._output(graph, x)
        argmax = Tensor(f"{y.name}.argmax", y.shape, DType.BYTE)
        graph.ops.append(MaxPool(x, y, argmax, self._window(0), self._window(1)))
        return y


class AvgPoolFunction(_SlidingPool):
    kind: ClassVar[str] = "avg_pool"
    counts_pad: bool = True  # PyTorch's count_include_pad

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        y = self._output(graph, x)
        graph.ops.append(AvgPool(x, y, *(self._window(axis, counts_pad=self.counts_pad) for axis in (0, 1))))
        return y


class AdaptiveAvgPoolFunction(Function):
    kind: ClassVar[str] = "adaptive_avg_pool"
    output_size: tuple[Count, Count] = (1, 1)

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        return x if x.shape[1:3] == self.output_size else _adaptive(graph, x, self.output_size)


class UpsampleFunction(Function):
    """Nearest-neighbour upsampling, with the values multiplied by `scale`."""

    kind: ClassVar[str] = "upsample"
    factor: UpsampleFactor
    scale: Number = 1.0

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        if self.scale != 1:
            x = emit_pointwise(graph, X * self.scale, x)
        # Adaptive pooling to a multiple of the size has one pixel in each window.
        return _adaptive(graph, x, (x.shape[1] * self.factor, x.shape[2] * self.factor))


def _adaptive(graph: Graph, x: Tensor, sides: tuple[int, int]) -> Tensor:
    y = graph.tensor((x.shape[0], *sides, x.channels))
    graph.ops.append(AvgPool(x, y, *map(Window.adaptive, x.shape[1:3], sides)))
    return y


@backward.register
def _max_backward(op: MaxPool, tape: Tape, dy: Tensor) -> None:
    tape.append(MaxPoolBackward(dy, op.argmax, tape.output_for(op.x), op.rows, op.columns))


@backward.register
def _average_backward(op: AvgPool, tape: Tape, dy: Tensor) -> None:
    tape.append(AvgPoolBackward(dy, tape.output_for(op.x), op.rows, op.columns))


@backward.register
def _blur_backward(op: Blur, tape: Tape, dy: Tensor) -> None:
    tape.append(Blur(dy, tape.output_for(op.x)))


def _onnx_window(op: MaxPool | AvgPool) -> dict[str, list[int]]:
    """The attributes of a sliding pool. The padding after each axis is as much as its last window needs."""
    windows = op.rows, op.columns
    after = [
        max((outputs - 1) * window.step + window.span - window.pad - inputs, 0)
        for window, inputs, outputs in zip(windows, op.x.shape[1:3], op.y.shape[1:3], strict=True)
    ]
    return {
        "kernel_shape": [window.span for window in windows],
        "strides": [window.step for window in windows],
        "pads": [*(window.pad for window in windows), *after],
    }


@to_onnx.register
def _max_to_onnx(op: MaxPool, node: OnnxBuilder) -> None:
    node.values[op.y] = node("MaxPool", op.x, **_onnx_window(op))


@to_onnx.register
def _average_to_onnx(op: AvgPool, node: OnnxBuilder) -> None:
    windows, attributes = (op.rows, op.columns), _onnx_window(op)
    counts_all = all(pad <= window.counted_pad for pad, window in zip(attributes["pads"], windows * 2, strict=True))
    is_sliding = op.rows.divisor == op.columns.divisor == 1
    if (
        is_sliding
        and (op.rows.span, op.columns.span) == op.x.shape[1:3]
        and op.y.shape[1:3] == (1, 1)
        and not any(attributes["pads"])
    ):
        node.values[op.y] = node("GlobalAveragePool", op.x)
    elif is_sliding and counts_all:
        node.values[op.y] = node("AveragePool", op.x, count_include_pad=1, **attributes)
    else:
        # ONNX has no adaptive pooling, but along each axis it is a multiplication by a matrix of weights.
        row_weights, column_weights = map(averaging_matrix, windows, op.x.shape[1:3], op.y.shape[1:3])
        node.values[op.y] = node("MatMul", node("MatMul", row_weights, op.x), column_weights.T)


def averaging_matrix(window: Window, inputs: int, outputs: int) -> HostArray:
    """The (outputs, inputs) matrix that averages each window along one axis."""
    (first, end, counts), positions = np.hsplit(window.bounds(inputs, outputs), 3), np.arange(inputs)
    return np.asarray(((positions >= first) & (positions < end)) / counts)


@to_onnx.register
def _blur_to_onnx(op: Blur, node: OnnxBuilder) -> None:
    node.values[op.y] = node("Conv", op.x, blur_weights(op.x.channels), group=op.x.channels, pads=[1] * 4)
