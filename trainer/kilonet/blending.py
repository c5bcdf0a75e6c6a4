"""Draws how a micro-batch is mixed, from its images' keys."""

import math

import numpy as np

from kilonet.config.sections import Augment
from kilonet.draws import Purpose, derive, uniforms
from kilonet.graph.mixing import Blend
from kilonet.graph.tensor import HostArray

# Of the box's sides, in AlexeyAB's Darknet.
_DARKNET_SIDES = 0.3, 0.8


def draw_blends(augment: Augment, keys: HostArray, height: int, width: int) -> HostArray:
    """As in torchvision and timm, one draw serves all the images. Darknet has a box for each."""
    own_keys = derive(~keys, Purpose.MIX).tolist()
    whether, which, *draws = uniforms(own_keys[0], 5)
    cuts = augment.cutmix > 0 and (not augment.mixup or which < 0.5)
    if whether >= augment.mix_probability or not (augment.mixup or augment.cutmix):
        blends = [Blend()]
    elif augment.name == "darknet":
        blends = [_darknet_box(uniforms(key, 6)[2:], height, width) if cuts else Blend(0.5, 0.5) for key in own_keys]
    else:
        share = _beta(augment.cutmix if cuts else augment.mixup, draws[0])
        blends = [centred_box(share, draws[1], draws[2], height, width) if cuts else Blend(share, share)]
    return np.broadcast_to(np.array(blends, np.float32), (len(keys), len(Blend._fields)))


def centred_box(share: float, down: float, across: float, height: int, width: int) -> Blend:
    """Its centre lies anywhere in the image, so an edge may cut it (Yun et al. 2019)."""
    (top, bottom), (left, right) = (
        (max(int(place * extent) - reach, 0), min(int(place * extent) + reach, extent))
        for place, extent in ((down, height), (across, width))
        for reach in [int(math.sqrt(1 - share) / 2 * extent)]
    )
    return _box(top, left, bottom, right, height * width)


def _darknet_box(draws: list[float], height: int, width: int) -> Blend:
    least, most = _DARKNET_SIDES
    rows, columns = (
        int(extent * (least + (most - least) * draw)) for extent, draw in zip((height, width), draws[:2], strict=True)
    )
    top, left = int(draws[2] * (height - rows)), int(draws[3] * (width - columns))
    return _box(top, left, top + rows, left + columns, height * width)


def _box(top: int, left: int, bottom: int, right: int, pixels: int) -> Blend:
    return Blend(1 - (bottom - top) * (right - left) / pixels, 1.0, top, left, bottom, right)


def _beta(alpha: float, draw: float) -> float:
    from scipy.special import betaincinv  # a quarter of a second, which most runs need not spend

    return float(betaincinv(alpha, alpha, draw))
