"""Mixup and cutmix. Each image of a micro-batch is mixed with the one before it, and the first with the last."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kilonet.graph.operation import Op
from kilonet.graph.tensor import HostArray, Tensor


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


def mix(x: HostArray, blends: HostArray, y: HostArray, images: slice = slice(None)) -> None:
    """That op on the host, for some of the images."""
    for image in range(len(x))[images]:
        (share, *box), partner = blends[image, 1:], x[image - 1]
        y[image] = x[image] if share == 1 else np.rint(share * x[image] + (1 - share) * partner)
        top, left, bottom, right = map(int, box)
        y[image, top:bottom, left:right] = partner[top:bottom, left:right]
