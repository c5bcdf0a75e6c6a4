"""The ops that every backend implements.

An op overwrites its outputs in the arena and adds to those in the buffer of sums. No output shares memory with an
input. `x`, `y` are an op's input and output going forward, and `dx`, `dy` the loss's gradients with respect to them.
"""

import math
from dataclasses import dataclass, fields
from typing import ClassVar, Literal, NamedTuple

from kilonet.graph.tensor import Element, Tensor

TOP_K = 5
# What fixed-point sums are multiplied by.
GRADIENT_SCALE = 2.0**40
STATISTIC_SCALE = 2.0**24


class Slopes(NamedTuple):
    """The activation y = x * (above if x > 0 else below). Both are >= 0, so y's sign tells which one applied."""

    above: float
    below: float


LINEAR = Slopes(1.0, 1.0)
Function = Slopes | Literal["logistic", "tanh"]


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
class Op:
    writes: ClassVar[tuple[str, ...]] = ("y",)

    def tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {role: value for role, value in values.items() if isinstance(value, Tensor)}

    def inputs(self) -> list[Tensor]:
        return [tensor for role, tensor in self.tensors().items() if role not in self.writes]

    def outputs(self) -> list[Tensor]:
        return [tensor for role, tensor in self.tensors().items() if role in self.writes]


@dataclass(frozen=True, eq=False, kw_only=True)
class Summing(Op):
    """An op that adds to the sums. With an `overflow` they are fixed point: each gets round(addend * fixed_scale).

    Where that is not finite or reaches `limit` in size, it counts as zero and `overflow` is set to 1.
    """

    fixed_scale: ClassVar[float] = GRADIENT_SCALE
    overflow: Tensor | None = None
    limit: float = math.inf


def sum_unit(sums: Tensor, fixed_scale: float) -> float:
    """What a sum of 1 stands for."""
    return 1 / fixed_scale if sums.element is Element.FIXED else 1.0


@dataclass(frozen=True, eq=False)
class NormalizeImages(Op):
    """y = x * scale + shift by channel, from bytes or reals."""

    x: Tensor
    y: Tensor
    scale: tuple[float, ...]
    shift: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Conv(Op):
    """y = slopes(x ⋆ weight + bias). A connected layer is a convolution as large as its input."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    y: Tensor
    shape: ConvShape
    slopes: Slopes = LINEAR


@dataclass(frozen=True, eq=False)
class ConvBackwardInput(Op):
    """dx = the convolution's input gradient, plus `addend`: what other readers of x sent back."""

    writes = ("dx",)
    dy: Tensor
    weight: Tensor
    addend: Tensor | None
    dx: Tensor
    shape: ConvShape


@dataclass(frozen=True, eq=False)
class ConvBackwardWeights(Summing):
    writes = ("dweight", "overflow")
    x: Tensor
    dy: Tensor
    dweight: Tensor
    shape: ConvShape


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
    """y = slopes(xhat * scale + bias + residual), where xhat = (x - moments[0]) * moments[1]."""

    x: Tensor
    moments: Tensor
    scale: Tensor
    bias: Tensor
    y: Tensor
    residual: Tensor | None = None
    slopes: Slopes = LINEAR


@dataclass(frozen=True, eq=False)
class BatchNormBackwardSums(Summing):
    """With g = dy through the slopes: dbias += sum(g), dscale += sum(g * xhat), and `means` holds both as means.

    `y` is given only where the slopes are not linear.
    """

    writes = ("means", "dscale", "dbias", "overflow")
    x: Tensor
    y: Tensor | None
    dy: Tensor
    moments: Tensor
    means: Tensor
    dscale: Tensor
    dbias: Tensor
    slopes: Slopes


@dataclass(frozen=True, eq=False)
class BatchNormBackwardInput(Op):
    """dx = scale * moments[1] * (g - means[0] - xhat * means[1]), and dresidual = g."""

    writes = ("dx", "dresidual")
    x: Tensor
    y: Tensor | None
    dy: Tensor
    moments: Tensor
    means: Tensor
    scale: Tensor
    dx: Tensor
    dresidual: Tensor | None
    slopes: Slopes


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
    function: Function


@dataclass(frozen=True, eq=False)
class ActivateBackward(Op):
    writes = ("dx",)
    y: Tensor
    dy: Tensor
    dx: Tensor
    function: Function


@dataclass(frozen=True, eq=False)
class MaxPool(Op):
    """`winners` holds row * span + column of each window's first maximum. Positions outside x are ignored."""

    writes = ("y", "winners")
    x: Tensor
    y: Tensor
    winners: Tensor
    window: Window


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
    """

    x: Tensor
    keys: Tensor
    y: Tensor
    probability: float
    salt: int

    @property
    def threshold(self) -> int:
        return int(self.probability * 2**32)


@dataclass(frozen=True, eq=False)
class Loss(Op):
    """Each image's scores and loss against its smoothed one-hot label, and dx = gradient_scale * d loss / dx.

    With `softmax` the scores are softmax(x) and the loss is cross-entropy. Without, they are x and the squared error.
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


@dataclass(frozen=True, eq=False)
class LabelPlace(Op):
    """How many classes beat each image's label: top-k is a hit where this is under k.

    Ties go to the lower class index, and a label that scores NaN comes last.
    """

    writes = ("places",)
    x: Tensor
    labels: Tensor
    places: Tensor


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
class SgdUpdate(Op):
    """One update of the flat buffers, in place, as PyTorch's SGD makes it. It leaves the sums at zero.

    `settings` holds the learning rate and 1 / the number of micro-batches. Running statistics move toward their mean
    over the micro-batches. `operands`, where there are any, get the new weights in the operands' number format.
    `counts` is RecordTotals's. From the update that diverged on, nothing changes but the sums.
    """

    writes = ("weights", "operands", "velocity", "sums")
    weights: Tensor
    operands: Tensor | None
    velocity: Tensor
    sums: Tensor
    roles: Tensor
    settings: Tensor
    counts: Tensor
    momentum: float
    nesterov: bool
    weight_decay: float
    statistics_momentum: float


@dataclass(frozen=True, eq=False)
class RecordTotals(Op):
    """Moves an update's totals to `latest`, with NaN for the loss if `overflow` was raised, and clears both.

    `counts` is (updates, updates before the first such loss or any other that was not finite). The device keeps count
    so that the host can name that update without waiting for every one.
    """

    writes = ("totals", "overflow", "latest", "counts")
    totals: Tensor
    overflow: Tensor | None
    latest: Tensor
    counts: Tensor


@dataclass(frozen=True, eq=False)
class Convert(Op):
    """y = x, between flat buffers of reals and of bf16. Ties round to even."""

    x: Tensor
    y: Tensor
