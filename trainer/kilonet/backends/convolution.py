"""A convolution's sizes, as both backends need them."""

import math
from typing import NamedTuple

from kilonet.graph.ops import Conv, ConvBackwardInput, ConvBackwardWeights, ConvShape, Op


class ConvGeometry(NamedTuple):
    images: int
    height: int
    width: int
    channels: int
    rows: int  # of the output
    columns: int
    filters: int
    kernel_rows: int
    kernel_columns: int
    stride: int
    pad: int
    groups: int
    group_channels: int
    group_filters: int

    @staticmethod
    def of(x: tuple[int, ...], weight: tuple[int, ...], y: tuple[int, ...], shape: ConvShape) -> "ConvGeometry":
        """From the stored shapes of the input, weight and output."""
        images, height, width, channels = x
        weight_filters, kernel_rows, kernel_columns, group_channels = weight
        _, rows, columns, filters = y
        stride, pad, groups = shape
        if (kernel_rows, kernel_columns, pad, groups) == (height, width, 0, 1):
            # One window covers the input, as in a connected layer: the same memory is a 1x1 convolution's.
            channels = group_channels = height * width * channels
            height = width = kernel_rows = kernel_columns = stride = 1
        return ConvGeometry(
            *(images, height, width, channels, rows, columns, filters),
            *(kernel_rows, kernel_columns, stride, pad, groups, group_channels, weight_filters // groups),
        )

    @property
    def pixels(self) -> int:
        """Output pixels in all images."""
        return self.images * self.rows * self.columns

    @property
    def patch_size(self) -> int:
        """The inputs that feed one output."""
        return self.kernel_rows * self.kernel_columns * self.group_channels


def product_flops(op: Op) -> int:
    """Two for each multiply-add, without the padding of channels and tiles. Other ops count as none."""
    match op:
        case (
            Conv(y=y, weight=weight)
            | ConvBackwardInput(dy=y, weight=weight)
            | ConvBackwardWeights(dy=y, dweight=weight)
        ):
            return 2 * y.pixels * math.prod(weight.shape)
    return 0
