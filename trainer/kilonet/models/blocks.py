"""The parts that several families of models share."""

import math
from collections.abc import Callable
from typing import Any

from kilonet import nn

# Whatever nn.make_activation takes.
Activation = str | Callable[..., Any]


class SqueezeExcite(nn.Sequential):
    """Scales each channel by a gate, which its members compute from the channels' means (Hu et al. 2018)."""

    def forward(self, x: nn.Value) -> Any:
        return x * super().forward(nn.mean(x, dim=(1, 2)))


def he_conv(channels: int, filters: int, size: int, stride: int = 1, groups: int = 1, bias: bool = False) -> nn.Module:
    """A padded convolution with He's initialisation by fan-out. Unlike PyTorch's, that counts only one group."""
    conv = nn.Conv2d(channels, filters, size, stride, padding=size // 2, groups=groups, bias=bias)
    nn.init.normal_(conv.weight, std=math.sqrt(2 * groups / (size * size * filters)))
    return without_initial_bias(conv)


def without_initial_bias(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def small_weights(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    """The initialisation of transformers and ConvNeXts."""
    nn.init.trunc_normal_(layer.weight, std=0.02)
    return without_initial_bias(layer)


def layer_norm(channels: int) -> nn.Module:
    return nn.LayerNorm(channels, eps=1e-6)


def last_norm(channels: int) -> nn.Module:
    """With its branch's last scale at zero, a block starts as the identity (Goyal et al. 2017)."""
    norm = nn.BatchNorm2d(channels)
    assert norm.weight is not None
    nn.init.zeros_(norm.weight)
    return norm


def optional_dropout(probability: float) -> nn.Module:
    return nn.Dropout(probability) if probability else nn.Identity()
