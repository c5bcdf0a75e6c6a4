"""Convolution, with the gradients of its input, weights and bias."""

from dataclasses import dataclass
from typing import NamedTuple

from kilonet.graph.ops.activation import LINEAR, Slopes
from kilonet.graph.ops.base import AccumulatingOp, Op
from kilonet.graph.ops.normalization import BatchMoments, BatchNormBackwardSums
from kilonet.graph.ops.parts import OPEN, Gate, Normalization
from kilonet.graph.tensor import Tensor


class ConvShape(NamedTuple):
    """What a convolution needs beyond its tensors' shapes."""

    stride: int
    pad: int
    groups: int


@dataclass(frozen=True, eq=False)
class Conv(Op):
    """y = activation(prologue(x) ⋆ weight + bias). A fully connected layer is a convolution as large as its input.

    The padding around x is zero after the prologue.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    y: Tensor
    shape: ConvShape
    slopes: Slopes = LINEAR
    prologue: Normalization | None = None
    statistics: BatchMoments | None = None  # of y


@dataclass(frozen=True, eq=False)
class ConvBackwardInput(Op):
    """dx = gate(the convolution's input gradient + addend), where `addend` is the gradient from x's other readers.

    The addend has one pixel for every `addend_stride` of dx's, in both directions. `sums` and `shortcut_sums` are the
    reductions of batch norms' backward, fused as an epilogue. Both have dx as their dy.
    """

    writes = ("dx",)
    dy: Tensor
    weight: Tensor
    addend: Tensor | None
    dx: Tensor
    shape: ConvShape
    addend_stride: int = 1
    gate: Gate = OPEN
    sums: BatchNormBackwardSums | None = None
    shortcut_sums: BatchNormBackwardSums | None = None


@dataclass(frozen=True, eq=False)
class ConvBackwardWeights(AccumulatingOp):
    """dweight += the convolution's weight gradient.

    With a space-to-depth `fold`, x and `shape` are the folded convolution's, while dweight has the original layout.
    """

    writes = ("dweight", "overflow")
    x: Tensor
    dy: Tensor
    dweight: Tensor
    shape: ConvShape
    prologue: Normalization | None = None
    fold: int = 1


@dataclass(frozen=True, eq=False)
class BiasBackward(AccumulatingOp):
    """dbias += the sum of dy over all pixels."""

    writes = ("dbias", "overflow")
    dy: Tensor
    dbias: Tensor
