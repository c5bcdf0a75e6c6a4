"""Layout ops, which copy values to other positions. The backward of each is another op of the same type."""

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
        """The span that copies from y back to x."""
        return Span(self.length, self.y_start, self.x_start, self.y_step, self.x_step)

    def within_y(self) -> "Span":
        """The span that copies y's positions onto themselves."""
        return self._replace(x_start=self.y_start, x_step=self.y_step)

    @property
    def in_x(self) -> slice:
        return self.reverse().in_y

    @property
    def in_y(self) -> slice:
        return slice(self.y_start, self.y_start + (self.length - 1) * self.y_step + 1, self.y_step)


class Region(NamedTuple):
    """The part of x that a `CopySlice` copies and where it goes in y, as a span along each axis."""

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
    """y = scale * a window of x + shift. With `reverse`, x is the window, and y is zero outside it.

    Without keys the window is the central one. With them it is random: for i = 0, 1, 2, the top 32 bits of
    derive(derive(key, salt), i), as a fraction of 2^32, choose each image's top, left and horizontal flip.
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
    """y = each image of x flattened to one pixel, in C,H,W order. With `reverse`, x is the flat one."""

    x: Tensor
    y: Tensor
    reverse: bool = False
