"""The shares and boxes of mixup and cutmix."""

import math

from kilonet.graph.ops import MixupParams


def centred_box(share: float, down: float, across: float, height: int, width: int) -> MixupParams:
    """Its centre lies anywhere in the image, so an edge may cut it (Yun et al. 2019)."""
    (top, bottom), (left, right) = (
        (max(int(place * extent) - reach, 0), min(int(place * extent) + reach, extent))
        for place, extent in ((down, height), (across, width))
        for reach in [int(math.sqrt(1 - share) / 2 * extent)]
    )
    return box(top, left, bottom, right, height * width)


def box(top: int, left: int, bottom: int, right: int, pixels: int) -> MixupParams:
    return MixupParams(1 - (bottom - top) * (right - left) / pixels, 1.0, top, left, bottom, right)


def beta(alpha: float, draw: float) -> float:
    from scipy.special import betaincinv  # a quarter of a second, which most runs need not spend

    return float(betaincinv(alpha, alpha, draw))
