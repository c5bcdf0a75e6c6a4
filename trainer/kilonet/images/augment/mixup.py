"""Samples the mixing weight and the box of mixup and cutmix."""

import math

from kilonet.graph.ops import MixupParams


def centred_box(lam: float, centre_y: float, centre_x: float, height: int, width: int) -> MixupParams:
    """Cutmix's box of area 1 - `lam`, clipped to the image (Yun et al. 2019). Its centre is given from 0 to 1."""

    def bounds(centre: float, extent: int) -> tuple[int, int]:
        middle, half = int(centre * extent), int(math.sqrt(1 - lam) / 2 * extent)
        return max(middle - half, 0), min(middle + half, extent)

    (top, bottom), (left, right) = bounds(centre_y, height), bounds(centre_x, width)
    return box(top, left, bottom, right, height * width)


def box(top: int, left: int, bottom: int, right: int, pixels: int) -> MixupParams:
    """Cutmix's parameters for a box in an image of that many pixels. The labels are mixed by area."""
    return MixupParams(1 - (bottom - top) * (right - left) / pixels, 1.0, top, left, bottom, right)


def beta(alpha: float, random: float) -> float:
    """Turns a uniform random number into a sample of Beta(alpha, alpha)."""
    from scipy.special import betaincinv  # a quarter of a second, which most runs need not spend

    return float(betaincinv(alpha, alpha, random))
