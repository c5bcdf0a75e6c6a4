"""Bundles of narrow groups, which run as one group with block-diagonal weights. See bundles.cuh."""

import math
from typing import NamedTuple

from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cuda.launchers.base import VEC_SIZE, FastDivmod
from kilonet.graph.tensor import ceil_div, round_up

# The columns of the narrowest tile.
_WIDTH = 64


class Bundles(NamedTuple):
    filters: int
    taps: FastDivmod
    bundle_channels: FastDivmod
    bundle_filters: FastDivmod
    group_filters: FastDivmod
    group_channels: int


def bundled(g: ConvGeometry) -> tuple[ConvGeometry, Bundles | None]:
    """Returns the geometry whose groups are the bundles, and their layout unless each is just one group.

    A bundle has as many groups as fit in a tile, but always enough to be a whole number of Vecs wide.
    """
    fewest = VEC_SIZE // math.gcd(VEC_SIZE, g.group_channels, g.group_filters)
    fitting = _WIDTH // (fewest * max(g.group_channels, g.group_filters)) * fewest
    groups = min(max(fitting, fewest), round_up(g.groups, fewest))
    if groups == 1:
        return g, None
    channels, filters = groups * g.group_channels, groups * g.group_filters
    divisors = map(FastDivmod.of, (g.kernel_rows * g.kernel_columns, channels, filters, g.group_filters))
    layout = Bundles._make((g.groups * g.group_filters, *divisors, g.group_channels))
    return g._replace(groups=ceil_div(g.groups, groups), group_channels=channels, group_filters=filters), layout
