"""Which convolutions can take on a batch norm's work."""

from kilonet.graph.ops import ConvShape
from kilonet.graph.tensor import Tensor, ceil_div

# A product reads each input once for each tap that reaches it and each tile of about this many filters.
_TILE_FILTERS = 128
# An estimate for an H100: past this many readings, normalising at each costs more than storing the result once.
_MOST_READINGS = 4


def reads_by_channel(x: Tensor, weight: Tensor, shape: ConvShape) -> bool:
    """Not where it has groups, nor where it takes a whole image as one row, as a connected layer does."""
    kernel = weight.shape[1:3]
    return shape.groups == 1 and (kernel == (1, 1) or kernel != x.shape[1:3] or shape.pad > 0)


def normalizes_cheaply(x: Tensor, weight: Tensor, shape: ConvShape) -> bool:
    filters, rows, columns, _ = weight.shape
    readings = rows * columns / shape.stride**2 * ceil_div(filters, _TILE_FILTERS)
    return reads_by_channel(x, weight, shape) and readings <= _MOST_READINGS
