"""Elementwise ops: addition, channel scale, dropout and dtype conversion."""

from dataclasses import dataclass

from kilonet.graph.ops.activation import LINEAR, Slopes
from kilonet.graph.ops.base import Op
from kilonet.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Add(Op):
    """y = slopes(x + other)."""

    x: Tensor
    other: Tensor
    y: Tensor
    slopes: Slopes = LINEAR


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
class Convert(Op):
    """y = x, between a flat float buffer and a bf16 one, in either direction. Ties round to even."""

    x: Tensor
    y: Tensor
