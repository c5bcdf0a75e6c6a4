"""The ops of an optimiser step. All work in place on the flat buffers, in chunks that each belong to one tensor.

`counts` is written by `RecordTotals`: once an update has diverged, no op changes the weights or the optimiser's state.
`settings` holds the fields of a `StepSettings`. `fixed_scale` is the gradients' scale, if their buffer is fixed point.
"""

from dataclasses import dataclass
from typing import NamedTuple

from kilonet.graph.ops.base import GRADIENT_SCALE, Op
from kilonet.graph.tensor import DType, MemorySpace, Tensor


class StepSettings(NamedTuple):
    """The scalars that change from one update to the next."""

    lr: float
    mean_scale: float  # 1 / the number of micro-batches
    first_correction: float = 1.0  # Adam's 1 / (1 - beta1^t)
    second_correction: float = 1.0
    ema_weight: float = 1.0  # 1 - the EMA's decay
    momentum_lr: float = 1.0  # the learning rate, for a rule that applies it before the momentum; `lr` is then 1


@dataclass(frozen=True, eq=False)
class RecordTotals(Op):
    """Moves an update's loss, top-1 and top-5 from the gradient buffer to `latest`, and clears them and `overflow`.

    The loss becomes NaN if `overflow` was set. `counts` is (all updates, updates before the first loss that was not
    finite). The device counts, so that the host can name the update that diverged without waiting for every one.
    """

    writes = ("totals", "overflow", "latest", "counts")
    totals: Tensor
    overflow: Tensor | None
    latest: Tensor
    counts: Tensor


@dataclass(frozen=True, eq=False)
class ChunkSquares(Op):
    """y = each chunk's sum of squares of the weights, and of x, which is the gradient buffer or Adam's direction."""

    weights: Tensor
    x: Tensor
    y: Tensor
    fixed_scale: float = GRADIENT_SCALE


@dataclass(frozen=True, eq=False)
class TensorSquares(Op):
    """y = each tensor's two sums of squares, added up from the chunks between its two `bounds`."""

    x: Tensor
    bounds: Tensor
    y: Tensor


@dataclass(frozen=True, eq=False)
class ClipFactor(Op):
    """y = the factor that brings the gradients' norm within `max_norm`, as in PyTorch's clip_grad_norm_."""

    squares: Tensor
    y: Tensor
    max_norm: float


@dataclass(frozen=True, eq=False)
class TrustRatio(Op):
    """y = each tensor's trust ratio, for LARS and LAMB.

    That is coefficient * |w| / (clip * |x| + weight_decay * |w| + epsilon), or 1 if either norm is 0.
    """

    squares: Tensor
    clip: Tensor | None
    y: Tensor
    coefficient: float
    weight_decay: float
    epsilon: float


@dataclass(frozen=True, eq=False)
class RmsPropMomentum(Op):
    """Updates the mean `squares` of the gradient, and then the velocity, which is the step that `Update` takes.

    velocity = momentum * velocity + momentum_lr * gradient / sqrt(squares + epsilon). `l2` times the weights is added
    to the gradient beforehand.
    """

    writes = ("velocity", "squares")
    weights: Tensor
    velocity: Tensor
    squares: Tensor
    gradients: Tensor
    roles: Tensor
    settings: Tensor
    counts: Tensor
    clip: Tensor | None
    momentum: float
    alpha: float
    epsilon: float
    l2: float
    fixed_scale: float = GRADIENT_SCALE


@dataclass(frozen=True, eq=False)
class AdamDirection(Op):
    """Updates Adam's moments, and sets direction = first / (sqrt(second) + epsilon) + weight_decay * weights.

    The moments in that formula are bias-corrected. `l2` times the weights is added to the gradient beforehand.
    """

    writes = ("first", "second", "direction")
    weights: Tensor
    first: Tensor
    second: Tensor
    direction: Tensor
    gradients: Tensor
    roles: Tensor
    settings: Tensor
    counts: Tensor
    clip: Tensor | None
    betas: tuple[float, float]
    epsilon: float
    weight_decay: float
    l2: float
    fixed_scale: float = GRADIENT_SCALE


@dataclass(frozen=True, eq=False)
class Update(Op):
    """Updates the weights as PyTorch's SGD does, or else along `direction`, and zeroes the gradient buffer.

    Running statistics move toward their mean over the micro-batches. `operands` is the bf16 copy of the weights, if
    there is one, and is refreshed. `roles`, `lr_scales` and `owners` have a value for each chunk. In a chunk with
    weight decay, the gradient with its decay, or the direction, is multiplied by trust_ratios[owners[chunk]].
    """

    writes = ("weights", "operands", "velocity", "gradients")
    weights: Tensor
    operands: Tensor | None
    velocity: Tensor
    gradients: Tensor
    roles: Tensor
    settings: Tensor
    counts: Tensor
    momentum: float
    nesterov: bool
    weight_decay: float
    statistics_momentum: float
    lr_scales: Tensor | None = None
    clip: Tensor | None = None
    direction: Tensor | None = None
    trust_ratios: Tensor | None = None
    owners: Tensor | None = None
    fixed_scale: float = GRADIENT_SCALE
    statistics_size: int = 0  # how many of the values are running statistics, whose velocity is never touched


@dataclass(frozen=True, eq=False)
class UpdateEma(Op):
    """Updates the EMA of the weights and running statistics: average += ema_weight * (weights - average)."""

    writes = ("average",)
    weights: Tensor
    average: Tensor
    settings: Tensor
    counts: Tensor


@dataclass(frozen=True, eq=False)
class SwapEma(Op):
    """Exchanges the weights and their EMA, so that the network can be evaluated with the EMA."""

    writes = ("weights", "operands", "average")
    weights: Tensor
    operands: Tensor | None
    average: Tensor


@dataclass(frozen=True, eq=False)
class Convert(Op):
    """y = x, between a flat float buffer and a bf16 one, in either direction. Ties round to even."""

    x: Tensor
    y: Tensor


def flat_buffer(name: str, size: int, dtype: DType = DType.FLOAT, space: MemorySpace = MemorySpace.WEIGHTS) -> Tensor:
    """Describes a one-dimensional buffer without padding."""
    return Tensor(name, (size,), dtype, space, channel_axes=())
