"""Activations. Those with two slopes fuse into other ops; the rest need their input for backward, and do not."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from kilonet.graph.ops.base import Op
from kilonet.graph.tensor import Tensor


class Slopes(NamedTuple):
    """The activation y = x * (above if x > 0 else below). Both are >= 0, so y's sign tells which one applied."""

    above: float
    below: float


LINEAR = Slopes(1.0, 1.0)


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


# Darknet's, which are PyTorch's rounded.
SELU_SCALE, SELU_ALPHA = 1.0507, 1.6732


class Curve(IntEnum):
    """As curves.cu numbers them. 0 is for Bends."""

    LOGISTIC = 1
    TANH = 2
    LOGGY = 3  # 2 * logistic(x) - 1
    ELU = 4
    SELU = 5
    STAIR = 6  # level from each even number to the next odd one, and then rising by 1
    SWISH = 7
    MISH = 8


class Bends(NamedTuple):
    """offset + inner * x between `low` and `high`, continued with the slope `outer`."""

    low: float
    high: float
    inner: float = 1.0
    outer: float = 0.0
    offset: float = 0.0


@dataclass(frozen=True, eq=False)
class Bend(Op):
    x: Tensor
    y: Tensor
    function: Curve | Bends


@dataclass(frozen=True, eq=False)
class BendBackward(Op):
    writes = ("dx",)
    x: Tensor
    dy: Tensor
    dx: Tensor
    function: Curve | Bends
