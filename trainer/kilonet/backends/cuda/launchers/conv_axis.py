"""A convolution along one axis: the struct of conv_axis.cuh, and how much of the input it reads."""

import math
from functools import lru_cache
from typing import NamedTuple

from kilonet.backends.convolution import ConvGeometry
from kilonet.backends.cuda.launchers.base import FastDivmod, Launcher
from kilonet.graph.tensor import Tensor


class ConvAxis(NamedTuple):
    kernel: int
    stride: int
    pad: int
    common: FastDivmod
    period: FastDivmod
    output_step: int
    inverse: int

    @staticmethod
    def of(kernel: int, stride: int, pad: int, dilation: int) -> "ConvAxis":
        common = math.gcd(stride, dilation)
        period, output_step = stride // common, dilation // common
        divisors = FastDivmod.of(common), FastDivmod.of(period)
        return ConvAxis(kernel, stride, pad, *divisors, output_step, pow(output_step, -1, period))


def conv_axes(g: ConvGeometry) -> tuple[ConvAxis, ConvAxis]:
    """Returns the axis of the rows, and that of the columns."""
    return (
        ConvAxis.of(g.kernel_rows, g.row_stride, g.row_pad, g.row_dilation),
        ConvAxis.of(g.kernel_columns, g.column_stride, g.column_pad, g.column_dilation),
    )


def input_moved(launcher: Launcher, x: Tensor, g: ConvGeometry) -> dict[Tensor, int]:
    """Returns the bytes of x that a convolution reads. A stride or a dilation may skip pixels."""
    rows, columns = conv_axes(g)
    pixels = _inputs_read(rows, g.height, g.rows) * _inputs_read(columns, g.width, g.columns)
    return {x: launcher.storage.nbytes(x) * pixels // (g.height * g.width)}


@lru_cache(maxsize=1024)
def _inputs_read(axis: ConvAxis, inputs: int, outputs: int) -> int:
    starts = (tap * axis.output_step * axis.common.value - axis.pad for tap in range(axis.kernel))
    read = set[int]().union(*(range(start, start + outputs * axis.stride, axis.stride) for start in starts))
    return len(read.intersection(range(inputs)))
