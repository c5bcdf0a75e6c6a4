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
    """A part that stands for a MaxPoolBackward: the op's dy is the pooled gradient."""

    writes = ()
    argmax: Tensor
    window: Window


@dataclass(frozen=True, eq=False)
class AvgPool(Op):
    """Positions outside x count as zeros."""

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
    """Each channel under the filter (1, 2, 1) / 4 both ways, with zeros outside. This op is its own backward."""

    x: Tensor
    y: Tensor


def blur_weights(channels: int) -> HostArray:
    """Of the depthwise convolution that does the same."""
    return np.tile(np.outer([1, 2, 1], [1, 2, 1]) / 16, (channels, 1, 1, 1))
