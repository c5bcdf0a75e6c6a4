"""RegNetX, and RegNetY, which adds squeeze-and-excitation (Radosavovic et al. 2020), as timm has them."""

import math
from collections import Counter
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from kilonet import nn
from kilonet.config.section import Count, Fraction, NonNegative, Number
from kilonet.models.blocks import Activation, SqueezeExcite, he_conv, last_norm, optional_dropout, without_initial_bias

_STEM_WIDTH = 32


class Block(nn.Module):
    def __init__(
        self, channels: int, width: int, stride: int, groups: int, se_ratio: float, activation: Activation
    ) -> None:
        self.conv1 = _normalised(he_conv(channels, width, 1), width, activation)
        self.conv2 = _normalised(he_conv(width, width, 3, stride, groups), width, activation)
        self.se = _squeeze_excite(width, round(se_ratio * channels), activation) if se_ratio else nn.Identity()
        self.conv3 = nn.Sequential({"conv": he_conv(width, width, 1), "bn": last_norm(width)})
        self.downsample = _normalised(he_conv(channels, width, 1, stride), width) if stride > 1 else nn.Identity()
        self.drop_path, self.act3 = nn.DropPath(), nn.make_activation(activation)

    def forward(self, x: nn.Value) -> Any:
        branch = self.conv3(self.se(self.conv2(self.conv1(x))))
        return self.act3(self.drop_path(branch) + self.downsample(x))


def regnet(
    classes: int,
    depth: Count,
    w0: Count,
    wa: NonNegative,
    wm: Annotated[Number, Field(gt=1)],
    group_size: Count,
    se_ratio: NonNegative = 0.0,
    activation: Activation = "relu",
    dropout: Fraction = 0.0,
    in_chans: int = 3,
) -> nn.Module:
    """Block j is about w0 + wa * j wide, rounded to w0 times a power of wm. The blocks of one width are a stage."""
    powers = (round(math.log(1 + wa * block / w0, wm)) for block in range(depth))
    stage_depths = Counter(8 * max(round(w0 * wm**power / 8), 1) for power in powers)
    modules = {"stem": _normalised(he_conv(in_chans, _STEM_WIDTH, 3, stride=2), _STEM_WIDTH, activation)}
    channels = _STEM_WIDTH
    for stage, (planned_width, count) in enumerate(stage_depths.items(), 1):
        group_width = min(group_size, planned_width)
        groups, blocks = round(planned_width / group_width), {}
        for index in range(1, count + 1):
            stride, width = 2 if index == 1 else 1, groups * group_width
            blocks[f"b{index}"], channels = Block(channels, width, stride, groups, se_ratio, activation), width
        modules[f"s{stage}"] = nn.Sequential(blocks)
    fc = nn.Linear(channels, classes)
    nn.init.normal_(fc.weight, std=0.01)
    head = {"global_pool": nn.GlobalAvgPool(), "drop": optional_dropout(dropout), "fc": without_initial_bias(fc)}
    return nn.Sequential(modules | {"head": nn.Sequential(head)})


def _normalised(conv: nn.Module, width: int, activation: Activation = nn.Identity) -> nn.Module:
    return nn.Sequential({"conv": conv, "bn": nn.BatchNorm2d(width), "act": nn.make_activation(activation)})


def _squeeze_excite(width: int, squeezed: int, activation: Activation) -> nn.Module:
    down, up = he_conv(width, squeezed, 1, bias=True), he_conv(squeezed, width, 1, bias=True)
    return SqueezeExcite({"fc1": down, "act": nn.make_activation(activation), "fc2": up, "gate": nn.Sigmoid()})


# depth, w0, wa, wm and group_size. A name gives the FLOPs in hundreds of millions.
_DESIGNS = {
    "regnetx_002": (13, 24, 36.44, 2.49, 8),
    "regnetx_004": (22, 24, 24.48, 2.54, 16),
    "regnetx_006": (16, 48, 36.97, 2.24, 24),
    "regnetx_008": (16, 56, 35.73, 2.28, 16),
    "regnetx_016": (18, 80, 34.01, 2.25, 24),
    "regnetx_032": (25, 88, 26.31, 2.25, 48),
    "regnetx_040": (23, 96, 38.65, 2.43, 40),
    "regnety_002": (13, 24, 36.44, 2.49, 8),
    "regnety_004": (16, 48, 27.89, 2.09, 8),
    "regnety_006": (15, 48, 32.54, 2.32, 16),
    "regnety_008": (14, 56, 38.84, 2.4, 16),
    "regnety_016": (27, 48, 20.71, 2.65, 24),
    "regnety_032": (21, 80, 42.63, 2.66, 24),
    "regnety_040": (22, 96, 31.41, 2.24, 64),
}

REGNETS = {
    name: partial(regnet, depth=depth, w0=w0, wa=wa, wm=wm, group_size=group, se_ratio=0.25 * ("regnety" in name))
    for name, (depth, w0, wa, wm, group) in _DESIGNS.items()
}
