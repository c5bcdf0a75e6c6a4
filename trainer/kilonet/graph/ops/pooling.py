"""Max pooling, average pooling and blurring."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kilonet.graph.ops.base import Op
from kilonet.graph.ops.parts import Normalization
from kilonet.graph.tensor import HostArray, Tensor


class Window(NamedTuple):
    """Along one padded axis, output i pools from i * step // divisor up to (i * step + span) // divisor."""

    step: int
    span: int
    divisor: int
    pad: int

    @staticmethod
    def sliding(size: int, stride: int, pad: int) -> "Window":
        return Window(stride, size, 1, pad)

    @staticmethod
    def adaptive(inputs: int, outputs: int) -> "Window":
        return Window(inputs, inputs + outputs - 1, outputs, 0)


@dataclass(frozen=True, eq=False)
class MaxPool(Op):
    """`argmax` holds row * span + column of each window's first maximum. Positions outside x are ignored."""

    writes = ("y", "argmax")
    x: Tensor
    y: Tensor
    argmax: Tensor
    window: Window
    prologue: Normalization | None = None


@dataclass(frozen=True, eq=False)
class MaxPoolBackward(Op):
    writes = ("dx",)
    dy: Tensor
    argmax: Tensor
    dx: Tensor
    window: Window


@dataclass(frozen=True, eq=False)
class Unpooling(Op):
    """A prologue that replaces a MaxPoolBackward. The op that has it takes the pooled gradient as its dy."""

    writes = ()
    argmax: Tensor
    window: Window


@dataclass(frozen=True, eq=False)
class AvgPool(Op):
    """y = the mean of each window. Positions outside x count as zeros, as with PyTorch's count_include_pad."""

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
