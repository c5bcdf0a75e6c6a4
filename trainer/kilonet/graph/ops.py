"""The ops of a pass, with curves.py and moves.py. A backend implements all but the fields of fusions that it lacks.

An op overwrites its outputs in the arena and adds to those in the buffer of sums. No output shares memory with an
input. `x`, `y` are an op's input and output going forward, and `dx`, `dy` the loss's gradients with respect to them.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kilonet.graph.operation import STATISTIC_SCALE, Op, Summing
from kilonet.graph.tensor import HostArray, Tensor

TOP_K = 5


class Slopes(NamedTuple):
    """The activation y = x * (above if x > 0 else below). Both are >= 0, so y's sign tells which one applied."""

    above: float
    below: float


LINEAR = Slopes(1.0, 1.0)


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


class ConvShape(NamedTuple):
    """What a convolution needs beyond its tensors' shapes."""

    stride: int
    pad: int
    groups: int


@dataclass(frozen=True, eq=False)
class Normalization(Op):
    """A part that stands for a BatchNorm whose output is not stored. It gives the very bits that would have been."""

    writes = ()
    moments: Tensor
    scale: Tensor
    bias: Tensor
    slopes: Slopes


@dataclass(frozen=True, eq=False)
class Gate(Op):
    """A part that takes dy back through the slopes. It finds y's signs in y, in bits, or by normalising x again."""

    writes = ()
    slopes: Slopes
    y: Tensor | None = None
    signs: Tensor | None = None
    norm: Normalization | None = None


OPEN = Gate(LINEAR)


@dataclass(frozen=True, eq=False)
class Unpooling(Op):
    """A part that stands for a MaxPoolBackward: the op's dy is the pooled gradient."""

    writes = ()
    winners: Tensor
    window: Window


@dataclass(frozen=True, eq=False)
class NormalizeImages(Op):
    """y = x * scale + shift by channel, from bytes or reals.

    With a `fold`, each square of that side becomes one pixel, in row, column, colour order. The squares start `pad`
    before the image, and hold zeros outside it.
    """

    x: Tensor
    y: Tensor
    scale: tuple[float, ...]
    shift: tuple[float, ...]
    fold: int = 1
    pad: int = 0


@dataclass(frozen=True, eq=False)
class FoldWeights(Op):
    """y = the weights x, folded as NormalizeImages folds."""

    x: Tensor
    y: Tensor
    fold: int


@dataclass(frozen=True, eq=False)
class Conv(Op):
    """y = slopes(prologue(x) ⋆ weight + bias). A connected layer is a convolution as large as its input.

    The padding round x is zero after the prologue.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    y: Tensor
    shape: ConvShape
    slopes: Slopes = LINEAR
    prologue: Normalization | None = None
    statistics: "BatchMoments | None" = None  # of y


@dataclass(frozen=True, eq=False)
class ConvBackwardInput(Op):
    """dx = gate(the convolution's input gradient + addend), where `addend` is what other readers of x sent back.

    The addend has one pixel for every `addend_stride` of dx's, each way. Both sums have dx as their dy.
    """

    writes = ("dx",)
    dy: Tensor
    weight: Tensor
    addend: Tensor | None
    dx: Tensor
    shape: ConvShape
    addend_stride: int = 1
    gate: Gate = OPEN
    sums: "BatchNormBackwardSums | None" = None
    shortcut_sums: "BatchNormBackwardSums | None" = None


@dataclass(frozen=True, eq=False)
class ConvBackwardWeights(Summing):
    """With a `fold`, x and `shape` are the folded convolution's, and dweight is not folded."""

    writes = ("dweight", "overflow")
    x: Tensor
    dy: Tensor
    dweight: Tensor
    shape: ConvShape
    prologue: Normalization | None = None
    fold: int = 1


@dataclass(frozen=True, eq=False)
class BiasBackward(Summing):
    writes = ("dbias", "overflow")
    dy: Tensor
    dbias: Tensor


@dataclass(frozen=True, eq=False)
class BatchMoments(Summing):
    """moments = (mean, 1 / sqrt(variance + epsilon)) of x by channel. The sums get the mean and unbiased variance."""

    writes = ("moments", "mean_sum", "variance_sum", "overflow")
    fixed_scale = STATISTIC_SCALE
    x: Tensor
    moments: Tensor
    mean_sum: Tensor
    variance_sum: Tensor
    epsilon: float


@dataclass(frozen=True, eq=False)
class RunningMoments(Op):
    """The same moments from the running statistics."""

    writes = ("moments",)
    mean: Tensor
    variance: Tensor
    moments: Tensor
    epsilon: float


@dataclass(frozen=True, eq=False)
class BatchNorm(Op):
    """y = slopes(xhat * scale + bias + residual), where xhat = (x - moments[0]) * moments[1].

    Bit i of a byte of `signs` is set where the byte's channel i is positive.
    """

    writes = ("y", "signs")
    x: Tensor
    moments: Tensor
    scale: Tensor
    bias: Tensor
    y: Tensor
    residual: Tensor | None = None
    slopes: Slopes = LINEAR
    residual_prologue: Normalization | None = None
    signs: Tensor | None = None

    def normalization(self) -> Normalization:
        return Normalization(self.moments, self.scale, self.bias, self.slopes)


@dataclass(frozen=True, eq=False)
class BatchNormBackwardSums(Summing):
    """With g = gate(dy): dbias += sum(g), dscale += sum(g * xhat), and `means` holds both as means."""

    writes = ("means", "dscale", "dbias", "overflow")
    x: Tensor
    dy: Tensor
    gate: Gate
    moments: Tensor
    means: Tensor
    dscale: Tensor
    dbias: Tensor
    unpooling: Unpooling | None = None
    has_batch_moments: bool = True

    @property
    def divisor(self) -> float:
        """Of `means`. They are the gradient's path through the moments, which running statistics do not give it."""
        return float(self.x.pixels) if self.has_batch_moments else math.inf


@dataclass(frozen=True, eq=False)
class BatchNormBackwardInput(Op):
    """dx = scale * moments[1] * (g - means[0] - xhat * means[1]), and dresidual = g."""

    writes = ("dx", "dresidual")
    x: Tensor
    dy: Tensor
    gate: Gate
    moments: Tensor
    means: Tensor
    scale: Tensor
    dx: Tensor
    dresidual: Tensor | None
    unpooling: Unpooling | None = None
    shortcut: "BatchNormBackwardInput | None" = None  # another with the same g


NormBackward = BatchNormBackwardSums | BatchNormBackwardInput


@dataclass(frozen=True, eq=False)
class Add(Op):
    """y = slopes(x + other)."""

    x: Tensor
    other: Tensor
    y: Tensor
    slopes: Slopes = LINEAR


@dataclass(frozen=True, eq=False)
class Activate(Op):
    x: Tensor
    y: Tensor
    slopes: Slopes


@dataclass(frozen=True, eq=False)
class ActivateBackward(Op):
    writes = ("dx",)
    y: Tensor
    dy: Tensor
    dx: Tensor
    slopes: Slopes


@dataclass(frozen=True, eq=False)
class ScaleChannels(Op):
    """y = x * factors, which have one value for each image and channel."""

    x: Tensor
    factors: Tensor
    y: Tensor


@dataclass(frozen=True, eq=False)
class ChannelProducts(Op):
    """y = the sum of x * other over each image's pixels."""

    x: Tensor
    other: Tensor
    y: Tensor


@dataclass(frozen=True, eq=False)
class MaxPool(Op):
    """`winners` holds row * span + column of each window's first maximum. Positions outside x are ignored."""

    writes = ("y", "winners")
    x: Tensor
    y: Tensor
    winners: Tensor
    window: Window
    prologue: Normalization | None = None


@dataclass(frozen=True, eq=False)
class MaxPoolBackward(Op):
    writes = ("dx",)
    dy: Tensor
    winners: Tensor
    dx: Tensor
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


class ResponseNorm(NamedTuple):
    """y[c] = x[c] * (kappa + alpha * S)^-beta, where S sums x² over channels c - before to c + after."""

    before: int
    after: int
    alpha: float
    beta: float
    kappa: float


@dataclass(frozen=True, eq=False)
class LocalResponse(Op):
    x: Tensor
    y: Tensor
    norm: ResponseNorm


@dataclass(frozen=True, eq=False)
class LocalResponseBackward(Op):
    writes = ("dx",)
    x: Tensor
    dy: Tensor
    dx: Tensor
    norm: ResponseNorm


@dataclass(frozen=True, eq=False)
class Dropout(Op):
    """Zeroes element i of an image if the top 32 bits of derive(derive(key, salt), i) are under the threshold.

    The rest are scaled up to keep the mean. The mask depends on nothing else, so this op is its own backward.
    With `by_image`, i is 0 for all elements.
    """

    x: Tensor
    keys: Tensor
    y: Tensor
    probability: float
    salt: int
    by_image: bool = False

    @property
    def threshold(self) -> int:
        return int(self.probability * 2**32)


@dataclass(frozen=True, eq=False)
class Loss(Op):
    """Each image's scores and loss against its smoothed one-hot label, and dx = gradient_scale * d loss / dx.

    With `softmax` the scores are softmax(x / temperature) within each group, and the loss is cross-entropy. Without,
    they are x and the squared error. `blends` gives part of each label to the image before. With `binary`, the loss is
    the mean binary cross-entropy of x, against targets that are 0 or 1 by the `threshold` if there is one.
    """

    writes = ("scores", "losses", "dx")
    x: Tensor
    labels: Tensor
    scores: Tensor
    losses: Tensor
    softmax: bool
    smoothing: float
    dx: Tensor | None = None
    gradient_scale: float = 1.0
    groups: int = 1
    temperature: float = 1.0
    blends: Tensor | None = None
    binary: bool = False
    threshold: float | None = None


@dataclass(frozen=True, eq=False)
class LabelPlace(Op):
    """How many classes beat each image's label: top-k is a hit where this is under k.

    Ties go to the lower class index, and a label that scores NaN comes last.
    """

    writes = ("places",)
    x: Tensor
    labels: Tensor
    places: Tensor


def label_places(scores: HostArray, labels: HostArray) -> HostArray:
    """The same on the host."""
    own = scores[np.arange(len(scores)), labels][:, None]
    earlier = np.arange(scores.shape[1]) < labels[:, None]
    beaten_by = ((scores > own) | ((scores == own) & earlier)).sum(axis=1)
    return np.where(np.isnan(own[:, 0]), max(scores.shape[1], TOP_K), beaten_by)


@dataclass(frozen=True, eq=False)
class Tally(Summing):
    """totals += scale * (sum of losses, top-1 hits, top-5 hits)."""

    writes = ("totals", "overflow")
    fixed_scale = STATISTIC_SCALE
    losses: Tensor
    places: Tensor
    totals: Tensor
    scale: float


@dataclass(frozen=True, eq=False)
class Convert(Op):
    """y = x, between flat buffers of reals and of bf16. Ties round to even."""

    x: Tensor
    y: Tensor
