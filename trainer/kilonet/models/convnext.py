"""ConvNeXt (Liu et al. 2022) and ConvNeXt V2 (Woo et al. 2023), as timm has them."""

from functools import partial
from typing import Any

import numpy as np

from kilonet import nn
from kilonet.config.section import Count, Fraction, Positive
from kilonet.errors import InputError
from kilonet.models.blocks import Activation, layer_norm, optional_dropout, small_weights


class GlobalResponseNorm(nn.Module):
    """Strengthens each channel by its norm over the pixels, relative to the mean of all channels' norms."""

    def __init__(self, width: int) -> None:
        self.weight, self.bias = nn.Parameter(np.zeros(width)), nn.Parameter(np.zeros(width))

    def forward(self, x: nn.Value) -> nn.Value:
        norms = nn.pixel_norm(x)
        # The paper's x + weight * x * ratio + bias, with one factor for all of an image's pixels.
        return x * (1 + self.weight * norms / (nn.mean(norms) + 1e-6)) + self.bias


class Block(nn.Module):
    """With `conv_mlp`, files hold the linear layers as 1x1 convolutions. They compute the same."""

    def __init__(
        self, width: int, size: int, layer_scale: float | None, use_grn: bool, conv_mlp: bool, activation: Activation
    ) -> None:
        linear = partial(nn.Conv2d, kernel_size=1) if conv_mlp else nn.Linear
        self.conv_dw = small_weights(nn.Conv2d(width, width, size, padding="same", groups=width))
        self.norm = layer_norm(width)
        self.mlp = nn.Sequential(
            {
                "fc1": small_weights(linear(width, 4 * width)),
                "act": nn.make_activation(activation),
                "grn": GlobalResponseNorm(4 * width) if use_grn else nn.Identity(),
                "fc2": small_weights(linear(4 * width, width)),
            }
        )
        self.gamma = nn.Parameter(np.full(width, layer_scale)) if layer_scale else None
        self.drop_path = nn.DropPath()

    def forward(self, x: nn.Value) -> Any:
        branch = self.mlp(self.norm(self.conv_dw(x)))
        return x + self.drop_path(branch if self.gamma is None else self.gamma * branch)


def convnext(
    classes: int,
    depths: tuple[Count, ...] = (3, 3, 9, 3),
    dims: tuple[Count, ...] = (96, 192, 384, 768),
    patch_size: Count = 4,
    kernel_sizes: Count = 7,
    ls_init_value: Positive | None = 1e-6,
    use_grn: bool = False,
    conv_mlp: bool = False,
    activation: Activation = "gelu",
    dropout: Fraction = 0.0,
    in_chans: int = 3,
) -> nn.Module:
    if not 0 < len(depths) == len(dims):
        raise InputError(f"depths and dims need one number for each stage, but are {list(depths)} and {list(dims)}")
    stem = nn.Sequential(_patchify(in_chans, dims[0], patch_size), layer_norm(dims[0]))
    stages = nn.Sequential()
    for index, (depth, width) in enumerate(zip(depths, dims, strict=True)):
        before = dims[index - 1]
        downsample = nn.Sequential(layer_norm(before), _patchify(before, width, 2)) if index else nn.Identity()
        blocks = (Block(width, kernel_sizes, ls_init_value, use_grn, conv_mlp, activation) for _ in range(depth))
        stages.append(nn.Sequential({"downsample": downsample, "blocks": nn.Sequential(*blocks)}))
    head = {
        "global_pool": nn.GlobalAvgPool(),
        "norm": layer_norm(dims[-1]),
        "drop": optional_dropout(dropout),
        "fc": small_weights(nn.Linear(dims[-1], classes)),
    }
    return nn.Sequential({"stem": stem, "stages": stages, "head": nn.Sequential(head)})


def _patchify(channels: int, filters: int, size: int) -> nn.Module:
    return small_weights(nn.Conv2d(channels, filters, size, stride=size))


def _sized(third_depth: int, width: int, is_small: bool) -> "partial[nn.Module]":
    depth = 2 if is_small else 3
    depths, dims = (depth, depth, third_depth, depth), tuple(width << stage for stage in range(4))
    return partial(convnext, depths=depths, dims=dims, conv_mlp=is_small)


_SIZES = {
    "atto": _sized(6, 40, is_small=True),
    "femto": _sized(6, 48, is_small=True),
    "pico": _sized(6, 64, is_small=True),
    "nano": _sized(8, 80, is_small=True),
    "tiny": _sized(9, 96, is_small=False),
    "small": _sized(27, 96, is_small=False),
    "base": _sized(27, 128, is_small=False),
}

CONVNEXTS = {f"convnext_{size}": model for size, model in _SIZES.items()} | {
    f"convnextv2_{size}": partial(_SIZES[size], use_grn=True, ls_init_value=None)
    for size in ("atto", "femto", "pico", "nano", "tiny")
}
