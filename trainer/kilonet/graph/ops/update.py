"""The ops that end an update. All work in place on the flat buffers, in chunks that each belong to one tensor.

`counts` is RecordTotals's: from the update that diverged on, no op changes the state. `settings` is a Settings.
"""

from dataclasses import dataclass
from typing import NamedTuple

from kilonet.graph.ops.base import Op
from kilonet.graph.tensor import DType, MemorySpace, Tensor


class Settings(NamedTuple):
    """What changes from one update to the next."""

    lr: float
    mean_scale: float  # 1 / the number of micro-batches
    first_correction: float = 1.0  # Adam's 1 / (1 - beta1^t)
    second_correction: float = 1.0
    average_share: float = 1.0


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
class ChunkSquares(Op):
    """y = for each chunk, the sums of the squares of the weights and of x, which is the sums or a direction."""

    weights: Tensor
    x: Tensor
    y: Tensor


@dataclass(frozen=True, eq=False)
class TensorSquares(Op):
    """y = the same for each tensor, from the chunks between its two `bounds`."""

    x: Tensor
    bounds: Tensor
    y: Tensor


@dataclass(frozen=True, eq=False)
class Clip(Op):
    """y = what the gradients are multiplied by to bring their norm within `max_norm`, as in PyTorch."""

    squares: Tensor
    y: Tensor
    max_norm: float


@dataclass(frozen=True, eq=False)
class Trust(Op):
    """y = for each tensor, coefficient * |w| / (clip * |x| + weight_decay * |w| + epsilon), or 1 if a norm is 0."""

    squares: Tensor
    clip: Tensor | None
    y: Tensor
    coefficient: float
    weight_decay: float
    epsilon: float


@dataclass(frozen=True, eq=False)
class AdamDirection(Op):
    """Moves both moments, and sets direction = the first / (the root of the second + epsilon) + decay * weights.

    `l2` times the weights is added to the gradient before that.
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


@dataclass(frozen=True, eq=False)
class Update(Op):
    """Moves the weights as PyTorch's SGD does, or else along `direction`. It leaves the sums at zero.

    Running statistics move toward their mean over the micro-batches. `operands`, where there are any, get the new
    weights in the operands' number format. `roles`, `lr_scales` and `owners` have a value for each chunk. A decayed
    chunk's gradient with its decay, or its direction, is multiplied by its owner's entry in `trusts`.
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
    trusts: Tensor | None = None
    owners: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Average(Op):
    """Moves the average of the weights and running statistics by the settings' share toward them."""

    writes = ("average",)
    weights: Tensor
    average: Tensor
    settings: Tensor
    counts: Tensor


@dataclass(frozen=True, eq=False)
class Swap(Op):
    """Exchanges the weights and their average, so that passes use the other."""

    writes = ("weights", "operands", "average")
    weights: Tensor
    operands: Tensor | None
    average: Tensor


def flat_buffer(name: str, size: int, dtype: DType = DType.REAL, space: MemorySpace = MemorySpace.WEIGHTS) -> Tensor:
    return Tensor(name, (size,), dtype, space, channel_axes=())
