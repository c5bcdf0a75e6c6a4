"""Which convolutions a batch norm can be fused into."""

import math

from kilonet.graph.ops import ConvShape
from kilonet.graph.tensor import Tensor, ceil_div

# A GEMM reads each input once for each tap that reaches it and each tile of about this many filters.
_TILE_FILTERS = 128
# An estimate for an H100: past this many reads, normalising at each one costs more than storing the result once.
_MAX_READS = 5


def has_channel_columns(x: Tensor, weight: Tensor, shape: ConvShape) -> bool:
    """Whether the convolution's GEMM sees x as pixels by channels, as per-channel prologues and epilogues need.

    It does not if it takes a whole image as one row, as a fully connected layer does.
    """
    return weight.shape[1:3] == (1, 1) or not shape.is_fully_connected(x.shape, weight.shape)


def is_prologue_cheap(x: Tensor, weight: Tensor, shape: ConvShape) -> bool:
    """Whether normalising x each time that the convolution reads it costs less than storing the result."""
    filters, rows, columns, channels = weight.shape
    if shape.groups == filters > 1 and channels == 1:  # a depthwise kernel normalises a tile once for all its taps
        return True
    reads = rows * columns / math.prod(shape.stride) * ceil_div(filters // shape.groups, _TILE_FILTERS)
    return has_channel_columns(x, weight, shape) and reads <= _MAX_READS
