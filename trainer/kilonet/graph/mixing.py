"""Mixup and cutmix. Each image of a micro-batch is mixed with the one before it, and the first with the last."""

from dataclasses import dataclass
from typing import NamedTuple

from kilonet.graph.operation import Op
from kilonet.graph.tensor import Tensor


class Blend(NamedTuple):
    """One image's row of the graph's `blends`. In the box, its pixels are its partner's."""

    label_share: float = 1.0
    pixel_share: float = 1.0  # outside the box
    top: int = 0
    left: int = 0
    bottom: int = 0
    right: int = 0


@dataclass(frozen=True, eq=False)
class Mix(Op):
    """Of bytes, to the nearest byte."""

    x: Tensor
    blends: Tensor
    y: Tensor
