"""Convolutions and fully connected layers, with the gradients of their input, weights and bias."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field

from kilonet.config.section import Count
from kilonet.errors import InputError
from kilonet.graph.activations import LINEAR, Activation, X
from kilonet.graph.function import Function
from kilonet.graph.graph import Graph, ParameterSpec
from kilonet.graph.initializers import Fans
from kilonet.graph.onnx import OnnxBuilder, to_onnx
from kilonet.graph.ops.base import AccumulatingOp, Op, Tape, backward
from kilonet.graph.ops.batch_norm import BatchMoments, BatchNormBackwardSums
from kilonet.graph.ops.layout import CopySlice, Region, Span
from kilonet.graph.ops.parts import NO_ACTIVATION, ActivationGradient, Epilogue, Normalization
from kilonet.graph.ops.pointwise import activation_backward
from kilonet.graph.ops.pooling import Blur, Padding, window_count
from kilonet.graph.tensor import DType, Tensor

MAX_STRIDE = 64
MAX_DILATION = 1024

Stride = Annotated[Count, Field(le=MAX_STRIDE)]
Dilation = Annotated[Count, Field(le=MAX_DILATION)]


class ConvShape(NamedTuple):
    """What a convolution needs beyond its tensors' shapes. Each pair is for the rows and then the columns."""

    stride: tuple[int, int] = (1, 1)
    pad: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1

    def is_fully_connected(self, x: tuple[int, ...], weight: tuple[int, ...]) -> bool:
        """Whether one window covers the input, for an input and weights of those shapes."""
        return weight[1:3] == x[1:3] and (self.pad, self.dilation, self.groups) == ((0, 0), (1, 1), 1)


@dataclass(frozen=True, eq=False)
class Conv(Op):
    """y = activation(z), with z = prologue(x) ⋆ weight + bias. A fully connected layer is one as large as its input.

    The padding around x is zero after the prologue. `pre_activation` gets z, for backward.
    """

    writes = ("y", "pre_activation")
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    y: Tensor
    shape: ConvShape
    activation: Activation = LINEAR
    pre_activation: Tensor | None = None
    prologue: Normalization | None = None
    statistics: BatchMoments | None = None  # of y
    epilogue: Epilogue | None = None  # after the activation, and never with `statistics`


@dataclass(frozen=True, eq=False)
class ConvBackwardInput(Op):
    """dx = activation_gradient(the convolution's input gradient + addend). The addend is from x's other readers.

    The addend has one pixel for every `addend_stride` of dx's, in both directions. `sums` and `shortcut_sums` are the
    reductions of batch norms' backward, fused as an epilogue. Both have dx as their dy. With `shortcut_sums`, neither
    has an `image_scale`.
    """

    writes = ("dx",)
    dy: Tensor
    weight: Tensor
    addend: Tensor | None
    dx: Tensor
    shape: ConvShape
    addend_stride: int = 1
    activation_gradient: ActivationGradient = NO_ACTIVATION
    sums: BatchNormBackwardSums | None = None
    shortcut_sums: BatchNormBackwardSums | None = None
    epilogue: Epilogue | None = None  # after the addend, and never with an `activation_gradient` or `sums`


@dataclass(frozen=True, eq=False)
class ConvBackwardWeights(AccumulatingOp):
    """dweight += the convolution's weight gradient, and dbias += dy summed over the pixels.

    With a space-to-depth `fold`, x and `shape` are the folded convolution's, while dweight has the original layout.
    """

    writes = ("dweight", "dbias", "overflow")
    x: Tensor
    dy: Tensor
    dweight: Tensor
    shape: ConvShape
    prologue: Normalization | None = None
    fold: int = 1
    dbias: Tensor | None = None


class WeightedFunction(Function):
    """The base of convolutions and fully connected layers. A network's last one is its classifier."""

    outputs: Count
    weight: ParameterSpec
    bias: ParameterSpec | None = None

    def _emit_conv(
        self, graph: Graph, x: Tensor, sides: tuple[int, ...], kernel: tuple[int, ...], shape: ConvShape, *, flat: bool
    ) -> Tensor:
        """`sides` are the output's, and `flat` says whether files hold the weights as a matrix."""
        channels = x.channels // shape.groups
        file_shape = (self.outputs, channels * kernel[0] * kernel[1]) if flat else (self.outputs, channels, *kernel)
        weight = graph.declare(
            self.weight,
            (self.outputs, *kernel, channels),
            file_shape=file_shape,
            dtype=DType.OPERAND,
            # Padding inside a grouped weight would shift the groups against their channels.
            channel_axes=(0, 3) if shape.groups == 1 else (),
            is_channels_first=True,
        )
        bias = graph.declare(self.bias, (self.outputs,), fans=Fans.of(file_shape)) if self.bias else None
        y = graph.tensor((x.shape[0], *sides, self.outputs))
        graph.ops.append(Conv(x, weight, bias, y, shape))
        return y


class ConvFunction(WeightedFunction):
    kind: ClassVar[str] = "conv"
    kernel: tuple[Count, Count]
    stride: tuple[Stride, Stride] = (1, 1)
    padding: tuple[Padding, Padding] = (0, 0)
    extra_padding: tuple[Padding, Padding] = (0, 0)  # at the bottom and the right only
    dilation: tuple[Dilation, Dilation] = (1, 1)
    groups: Count = 1
    blur: bool = False  # BlurPool: blur the input, so that the stride does not alias (Zhang 2019)

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        if x.channels % self.groups or self.outputs % self.groups:
            widths = f"{x.channels} input channels and {self.outputs} filters"
            raise InputError(f"{self.groups} groups must divide its {widths}")
        if self.blur:
            sharp, x = x, graph.tensor(x.shape)
            graph.ops.append(Blur(sharp, x))
        if any(self.extra_padding):
            (count, height, width, channels), (below, right), unpadded = x.shape, self.extra_padding, x
            x = graph.tensor((count, height + below, width + right, channels))
            graph.ops.append(CopySlice(unpadded, None, x, Region.of_channels(unpadded, Span(channels))))
        axes = zip(x.shape[1:3], self.kernel, self.dilation, self.stride, self.padding, strict=True)
        sides = tuple(window_count(side, (size - 1) * gap + 1, stride, pad) for side, size, gap, stride, pad in axes)
        down, across = (gap if size > 1 else 1 for gap, size in zip(self.dilation, self.kernel, strict=True))
        shape = ConvShape(self.stride, self.padding, (down, across), self.groups)
        return self._emit_conv(graph, x, sides, self.kernel, shape, flat=False)


class LinearFunction(WeightedFunction):
    """A linear map of each pixel's channels, or with `flattens` of the whole image in C,H,W order."""

    kind: ClassVar[str] = "linear"
    flattens: bool = False

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        sides, kernel = ((1, 1), x.shape[1:3]) if self.flattens else (x.shape[1:3], (1, 1))
        return self._emit_conv(graph, x, sides, kernel, ConvShape(), flat=True)


@backward.register
def _conv_backward(op: Conv, tape: Tape, dy: Tensor) -> None:
    dy = activation_backward(tape, op.activation, op.pre_activation or op.y, dy)
    if op.bias:
        tape.contribute(op.bias, X, [dy])
    if dweight := tape.optional_output_for(op.weight):
        tape.append(ConvBackwardWeights(op.x, dy, dweight, op.shape))
    if tape.needs_gradient(op.x):
        addend = tape.gradient_so_far(op.x)
        tape.append(ConvBackwardInput(dy, op.weight, addend, tape.output_for(op.x, absorbs=True), op.shape))


@to_onnx.register
def _conv_to_onnx(op: Conv, node: OnnxBuilder) -> None:
    bias, (stride, pad, dilation, groups) = [node.vector(op.bias)] if op.bias else [], op.shape
    if op.shape.is_fully_connected(op.x.shape, op.weight.shape):
        output = node("Gemm", node("Flatten", op.x), node("Flatten", op.weight), *bias, transB=1)
        node.values[op.y] = node.reshape(output, op.y.channels, 1, 1)
    else:
        window = {"kernel_shape": op.weight.shape[1:3], "strides": stride, "pads": pad * 2, "dilations": dilation}
        node.values[op.y] = node("Conv", op.x, op.weight, *bias, group=groups, **window)
