"""Layout ops, which copy values to other positions. The backward of each is an op of its own kind."""

from dataclasses import dataclass
from typing import NamedTuple

from kilonet.graph.ops.base import Op
from kilonet.graph.tensor import Tensor


class Span(NamedTuple):
    """Along one axis, x[x_start + i * x_step] goes to y[y_start + i * y_step] for each i under `length`."""

    length: int
    x_start: int = 0
    y_start: int = 0
    x_step: int = 1
    y_step: int = 1

    def reverse(self) -> "Span":
        return Span(self.length, self.y_start, self.x_start, self.y_step, self.x_step)

    def within_y(self) -> "Span":
        return self._replace(x_start=self.y_start, x_step=self.y_step)

    @property
    def in_x(self) -> slice:
        return self.reverse().in_y

    @property
    def in_y(self) -> slice:
        return slice(self.y_start, self.y_start + (self.length - 1) * self.y_step + 1, self.y_step)


class Region(NamedTuple):
    rows: Span
    columns: Span
    channels: Span  # with steps of 1

    @staticmethod
    def of_channels(like: Tensor, channels: Span) -> "Region":
        return Region(Span(like.shape[1]), Span(like.shape[2]), channels)


@dataclass(frozen=True, eq=False)
class CopySlice(Op):
    """y = base, but in the region y = base_scale * base + scale * x.

    `base` has y's rows and columns. Where it has fewer channels, or is absent, it counts as zeros.
    """

    x: Tensor
    base: Tensor | None
    y: Tensor
    region: Region
    scale: float = 1.0
    base_scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Crop(Op):
    """y = scale * a window of x + shift. In reverse, x is the window, and y is zero outside it.

    Without keys the window is the central one. With them, the top 32 bits of derive(derive(key, salt), i) give each
    image's top, left and mirror, for i = 0, 1, 2: as shares of the choices that there are.
    """

    x: Tensor
    keys: Tensor | None
    y: Tensor
    scale: float
    shift: float
    flip: bool
    salt: int
    reverse: bool = False


@dataclass(frozen=True, eq=False)
class Flatten(Op):
    """y = each image of x as one pixel, in C,H,W order. In reverse, x is that pixel."""

    x: Tensor
    y: Tensor
    reverse: bool = False
