"""EfficientNet (Tan and Le 2019) and MobileNetV2 (Sandler et al. 2018), whose outline it has, both as in timm."""

from collections.abc import Sequence
from functools import partial

from kilonet import nn
from kilonet.config.section import Fraction, Positive
from kilonet.models.blocks import Activation, he_conv, optional_dropout
from kilonet.models.mbconv import MBConv, classifier, mbconv_stages, norm_and_activation, round_channels, squeeze_excite

# Each stage's blocks, and their kernel size, stride, expansion and width.
_MOBILENET_V2 = (
    (1, 3, 1, 1, 16),
    (2, 3, 2, 6, 24),
    (3, 3, 2, 6, 32),
    (4, 3, 2, 6, 64),
    (3, 3, 1, 6, 96),
    (3, 3, 2, 6, 160),
    (1, 3, 1, 6, 320),
)
_B0 = (
    (1, 3, 1, 1, 16),
    (2, 3, 2, 6, 24),
    (2, 5, 2, 6, 40),
    (3, 3, 2, 6, 80),
    (3, 5, 1, 6, 112),
    (4, 5, 2, 6, 192),
    (1, 3, 1, 6, 320),
)


def efficientnet(
    stages: Sequence[tuple[int, int, int, int, int]],
    has_gates: bool,
    classes: int,
    channel_multiplier: Positive = 1.0,
    depth_multiplier: Positive = 1.0,
    activation: Activation = "silu",
    dropout: Fraction = 0.0,
    stochastic_depth: float = 0.0,
    in_chans: int = 3,
) -> nn.Module:
    def gate(channels: int, hidden: int) -> nn.Module:
        return squeeze_excite(hidden, channels // 4, activation, "sigmoid")

    table = [
        MBConv(size, stride, expansion, width, activation, gate if has_gates else None).repeated(depth_multiplier * n)
        for n, size, stride, expansion, width in stages
    ]
    stem = round_channels(32 * channel_multiplier)
    blocks, channels = mbconv_stages(stem, table, channel_multiplier, stochastic_depth / sum(map(len, table)))
    # A narrow MobileNetV2 keeps its last layer's full width.
    features = round_channels(1280 * (channel_multiplier if has_gates else max(channel_multiplier, 1)))
    return nn.Sequential(
        {
            "conv_stem": he_conv(in_chans, stem, 3, stride=2),
            **norm_and_activation(1, stem, activation),
            "blocks": blocks,
            "conv_head": he_conv(channels, features, 1),
            **norm_and_activation(2, features, activation),
            "global_pool": nn.GlobalAvgPool(),
            "drop": optional_dropout(dropout),
            "classifier": classifier(features, classes),
        }
    )


# Compound scaling: the multipliers of the width and of the depth, from B0 to B4.
_SCALES = (1.0, 1.0), (1.0, 1.1), (1.1, 1.2), (1.2, 1.4), (1.4, 1.8)

EFFICIENTNETS = {
    f"efficientnet_b{index}": partial(efficientnet, _B0, True, channel_multiplier=width, depth_multiplier=depth)
    for index, (width, depth) in enumerate(_SCALES)
} | {"mobilenetv2_100": partial(efficientnet, _MOBILENET_V2, False, activation="relu6")}
