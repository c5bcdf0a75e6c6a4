"""Ops that prepare a micro-batch for the first layer: mixup and cutmix, and normalising."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kilonet.graph.ops.base import Op
from kilonet.graph.tensor import HostArray, Tensor


class MixupParams(NamedTuple):
    """One image's row of the graph's `mixup_params`. In the box, its pixels are its partner's."""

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
    mixup_params: Tensor
    y: Tensor


def mix(x: HostArray, mixup_params: HostArray, y: HostArray, images: slice = slice(None)) -> None:
    """That op on the host, for some of the images."""
    for image in range(len(x))[images]:
        (share, *box), partner = mixup_params[image, 1:], x[image - 1]
        y[image] = x[image] if share == 1 else np.rint(share * x[image] + (1 - share) * partner)
        top, left, bottom, right = map(int, box)
        y[image, top:bottom, left:right] = partner[top:bottom, left:right]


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
