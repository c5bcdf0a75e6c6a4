"""MobileNetV3 (Howard et al. 2019), as timm has it."""

from collections.abc import Sequence
from functools import partial

from kilonet import nn
from kilonet.config.section import Fraction, Positive
from kilonet.models.blocks import he_conv, optional_dropout
from kilonet.models.mbconv import MBConv, classifier, mbconv_stages, norm_and_activation, round_channels, squeeze_excite


def _gate(channels: int, hidden: int) -> nn.Module:
    return squeeze_excite(hidden, round_channels(hidden / 4), "relu", "hard_sigmoid")


_RE, _HS = "relu", "hard_swish"
_LARGE = (
    [MBConv(3, 1, 1, 16, _RE)],
    [MBConv(3, 2, 4, 24, _RE), MBConv(3, 1, 3, 24, _RE)],
    MBConv(5, 2, 3, 40, _RE, _gate).repeated(3),
    [MBConv(3, 2, 6, 80, _HS), MBConv(3, 1, 2.5, 80, _HS), *MBConv(3, 1, 2.3, 80, _HS).repeated(2)],
    MBConv(3, 1, 6, 112, _HS, _gate).repeated(2),
    MBConv(5, 2, 6, 160, _HS, _gate).repeated(3),
)
_SMALL = (
    [MBConv(3, 2, 1, 16, _RE, _gate)],
    [MBConv(3, 2, 4.5, 24, _RE), MBConv(3, 1, 3.67, 24, _RE)],
    [MBConv(5, 2, 4, 40, _HS, _gate), *MBConv(5, 1, 6, 40, _HS, _gate).repeated(2)],
    MBConv(5, 1, 3, 48, _HS, _gate).repeated(2),
    MBConv(5, 2, 6, 96, _HS, _gate).repeated(3),
)


def mobilenet_v3(
    table: Sequence[Sequence[MBConv]],
    features: int,
    classes: int,
    channel_multiplier: Positive = 1.0,
    dropout: Fraction = 0.0,
    stochastic_depth: float = 0.0,
    in_chans: int = 3,
) -> nn.Module:
    stem = round_channels(16 * max(channel_multiplier, 1))
    # timm counts the convolution after the last block as one more.
    blocks, channels = mbconv_stages(stem, table, channel_multiplier, stochastic_depth / (sum(map(len, table)) + 1))
    last = round_channels(6 * table[-1][-1].width * channel_multiplier)
    expansion = nn.Sequential({"conv": he_conv(channels, last, 1), **norm_and_activation(1, last, _HS)})
    return nn.Sequential(
        {
            "conv_stem": he_conv(in_chans, stem, 3, stride=2),
            **norm_and_activation(1, stem, _HS),
            "blocks": blocks.append(nn.Sequential(expansion)),
            "global_pool": nn.GlobalAvgPool(),
            "conv_head": he_conv(last, features, 1, bias=True),
            "act2": nn.Hardswish(),
            "drop": optional_dropout(dropout),
            "classifier": classifier(features, classes),
        }
    )


MOBILENETS_V3 = {
    "mobilenetv3_small_100": partial(mobilenet_v3, _SMALL, 1024),
    "mobilenetv3_large_100": partial(mobilenet_v3, _LARGE, 1280),
}
