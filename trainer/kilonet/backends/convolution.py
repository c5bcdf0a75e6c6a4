"""A convolution's sizes, as both backends need them."""

import math
from typing import NamedTuple

from kilonet.graph.ops import Attention, AttentionBackward, Conv, ConvBackwardInput, ConvBackwardWeights, ConvShape, Op


class ConvGeometry(NamedTuple):
    """All the sizes of a convolution. `height` and `width` are the input's, and `rows` and `columns` the output's."""

    images: int
    height: int
    width: int
    channels: int
    rows: int
    columns: int
    filters: int
    kernel_rows: int
    kernel_columns: int
    row_stride: int
    column_stride: int
    row_pad: int
    column_pad: int
    row_dilation: int
    column_dilation: int
    groups: int
    group_channels: int
    group_filters: int

    @staticmethod
    def of(x: tuple[int, ...], weight: tuple[int, ...], y: tuple[int, ...], shape: ConvShape) -> "ConvGeometry":
        """Derives the geometry from the stored shapes of the input, weight and output."""
        images, height, width, channels = x
        weight_filters, kernel_rows, kernel_columns, group_channels = weight
        _, rows, columns, filters = y
        stride, pad, dilation, groups = shape
        if shape.is_fully_connected(x, weight):
            # One window covers the input, as in a fully connected layer: the same memory is a 1x1 convolution's.
            channels = group_channels = height * width * channels
            height = width = kernel_rows = kernel_columns = 1
            stride = 1, 1
        return ConvGeometry(
            images=images,
            height=height,
            width=width,
            channels=channels,
            rows=rows,
            columns=columns,
            filters=filters,
            kernel_rows=kernel_rows,
            kernel_columns=kernel_columns,
            row_stride=stride[0],
            column_stride=stride[1],
            row_pad=pad[0],
            column_pad=pad[1],
            row_dilation=dilation[0],
            column_dilation=dilation[1],
            groups=groups,
            group_channels=group_channels,
            group_filters=weight_filters // groups,
        )

    @property
    def pixels(self) -> int:
        """The number of output pixels in all images: the M of the forward GEMM."""
        return self.images * self.rows * self.columns

    @property
    def patch_size(self) -> int:
        """The number of inputs of one output: the K of the forward GEMM."""
        return self.kernel_rows * self.kernel_columns * self.group_channels


def gemm_flops(op: Op) -> int:
    """The FLOPs of an op's GEMMs: two for each multiply-add, without padding or what attention computes again."""
    match op:
        case (
            Conv(y=y, weight=weight)
            | ConvBackwardInput(dy=y, weight=weight)
            | ConvBackwardWeights(dy=y, dweight=weight)
        ):
            return 2 * y.pixels * math.prod(weight.shape)
        case Attention():
            return 2 * op.product_flops
        case AttentionBackward():
            return 4 * op.product_flops
    return 0
