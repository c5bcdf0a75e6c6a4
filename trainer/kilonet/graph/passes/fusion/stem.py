"""Space-to-depth for a strided first convolution, whose three channels would otherwise be padded with five of zeros."""

from dataclasses import replace

from kilonet.graph import ops
from kilonet.graph.passes.fusion.sequence import OpSequence
from kilonet.graph.tensor import Tensor, ceil_div, round_up

_STORED_MULTIPLE = 8
_COLOURS = 3


def space_to_depth(sequence: OpSequence) -> None:
    for normalize in sequence.each(ops.NormalizeImages):
        match sequence.readers(normalize.y):
            case [ops.Conv() as conv]:
                _fold(sequence, normalize, conv, None)
            case [ops.Conv() as conv, ops.ConvBackwardWeights() as gradient]:
                _fold(sequence, normalize, conv, gradient)


def _fold(
    sequence: OpSequence, normalize: ops.NormalizeImages, conv: ops.Conv, gradient: ops.ConvBackwardWeights | None
) -> None:
    (side, _), (pad, _), *_ = conv.shape
    filters, kernel_rows, kernel_columns, colours = conv.weight.shape
    down, across, channels = ceil_div(kernel_rows, side), ceil_div(kernel_columns, side), side * side * colours
    folded_k = down * across * round_up(channels, _STORED_MULTIPLE)
    is_plain = conv.shape == ops.ConvShape((side, side), (pad, pad))
    if not is_plain or colours != _COLOURS or folded_k >= kernel_rows * kernel_columns * _STORED_MULTIPLE:
        return
    images, rows, columns, _ = conv.y.shape
    x = Tensor(conv.x.name, (images, rows + down - 1, columns + across - 1, channels))
    weight = Tensor(f"folded({conv.weight.name})", (filters, down, across, channels), channel_axes=(0, 3))
    shape = ops.ConvShape()
    sequence.replace(normalize, replace(normalize, y=x, fold=side, pad=pad))
    sequence.replace(conv, ops.FoldWeights(conv.weight, weight, side), replace(conv, x=x, weight=weight, shape=shape))
    if gradient:
        sequence.replace(gradient, replace(gradient, x=x, shape=shape, fold=side))
