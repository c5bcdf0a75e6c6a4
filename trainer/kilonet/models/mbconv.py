"""The inverted residual block (Sandler et al. 2018), from which MobileNets and EfficientNets are made."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kilonet import nn
from kilonet.models.blocks import Activation, SqueezeExcite, he_conv, without_initial_bias


class MBConv(NamedTuple):
    """A row of a paper's table."""

    size: int
    stride: int
    expansion: float
    width: int
    activation: Activation
    # Makes its squeeze-and-excitation, from the block's input channels and its expanded ones.
    gate: Callable[[int, int], nn.Module] | None = None

    def repeated(self, count: float) -> list["MBConv"]:
        """Only a stage's first block strides."""
        return [self, *[self._replace(stride=1)] * (math.ceil(count) - 1)]


class Residual(nn.Sequential):
    def forward(self, x: nn.Value) -> Any:
        return x + super().forward(x)


def mbconv_stages(
    channels: int, table: Sequence[Sequence[MBConv]], multiplier: float, drop_step: float
) -> tuple[nn.Sequential, int]:
    """The stages and their last width. The probability of drop path rises by `drop_step` with each block."""
    stages, earlier_blocks = nn.Sequential(), 0
    for rows in table:
        stages.append(stage := nn.Sequential())
        for row in rows:
            width = round_channels(multiplier * row.width)
            stage.append(_block(channels, width, row, drop_step * earlier_blocks))
            channels, earlier_blocks = width, earlier_blocks + 1
    return stages, channels


def _block(channels: int, width: int, row: MBConv, drop_path: float) -> nn.Module:
    hidden, layers = round_channels(row.expansion * channels), {}
    if row.expansion != 1:
        layers = {"conv_pw": he_conv(channels, hidden, 1), **norm_and_activation(1, hidden, row.activation)}
    # timm's names count the batch norms, and a block that does not expand has one fewer.
    number, projection = (2, "conv_pwl") if layers else (1, "conv_pw")
    layers |= {
        "conv_dw": he_conv(hidden, hidden, row.size, row.stride, groups=hidden),
        **norm_and_activation(number, hidden, row.activation),
        "se": row.gate(channels, hidden) if row.gate else nn.Identity(),
        projection: he_conv(hidden, width, 1),
        f"bn{number + 1}": nn.BatchNorm2d(width),
    }
    if row.stride == 1 and channels == width:
        return Residual(layers | {"drop_path": nn.DropPath(drop_path)})
    return nn.Sequential(layers)


def norm_and_activation(number: int, channels: int, activation: Activation) -> dict[str, nn.Module]:
    return {f"bn{number}": nn.BatchNorm2d(channels), f"act{number}": nn.make_activation(activation)}


def squeeze_excite(channels: int, squeezed: int, activation: Activation, gate: Activation) -> nn.Module:
    return SqueezeExcite(
        {
            "conv_reduce": he_conv(channels, squeezed, 1, bias=True),
            "act1": nn.make_activation(activation),
            "conv_expand": he_conv(squeezed, channels, 1, bias=True),
            "gate": nn.make_activation(gate),
        }
    )


def classifier(channels: int, classes: int) -> nn.Module:
    linear = nn.Linear(channels, classes)
    nn.init.uniform_(linear.weight, -(classes**-0.5), classes**-0.5)
    return without_initial_bias(linear)


def round_channels(channels: float) -> int:
    """The nearest multiple of 8, or the next one if that would lose more than a tenth."""
    nearest = 8 * math.floor(channels / 8 + 0.5)
    return nearest if nearest >= 0.9 * channels else nearest + 8
