"""ResNets (He et al. 2015) and their variants, with torchvision's and timm's shapes, initialisation and names.

The variants are ResNet-D (He et al. 2019), ResNeXt (Xie et al. 2017), Wide ResNet (Zagoruyko and Komodakis 2016) and
SE-ResNet (Hu et al. 2018).
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from kilonet import nn
from kilonet.config.section import Count
from kilonet.errors import InputError
from kilonet.models.blocks import Activation, SqueezeExcite, last_norm


class Variant(NamedTuple):
    """What the blocks of a network have in common. See `resnet`."""

    activation: Activation = "relu"
    cardinality: int = 1
    base_width: int = 64
    avg_down: bool = False
    squeeze_excite: bool = False

    def gate(self, channels: int) -> nn.Module:
        if not self.squeeze_excite:
            return nn.Identity()
        squeezed = max(channels // 16, 8)
        down, up = _conv(channels, squeezed, 1, bias=True), _conv(squeezed, channels, 1, bias=True)
        return SqueezeExcite({"fc1": down, "act": nn.ReLU(), "fc2": up, "gate": nn.Sigmoid()})

    def shortcut(self, channels: int, outputs: int, stride: int) -> nn.Module:
        if stride == 1 and channels == outputs:
            return nn.Identity()
        if not self.avg_down:
            return nn.Sequential(_conv(channels, outputs, 1, stride), nn.BatchNorm2d(outputs))
        pool = nn.AvgPool2d(stride, ceil_mode=True, count_include_pad=False) if stride > 1 else nn.Identity()
        return nn.Sequential(pool, _conv(channels, outputs, 1), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, channels: int, width: int, stride: int, variant: Variant) -> None:
        if (variant.cardinality, variant.base_width) != (1, 64):
            raise InputError("cardinality and base_width are for bottleneck blocks, such as resnet50's")
        self.conv1, self.bn1 = _conv(channels, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2, self.se = _conv(width, width, 3), last_norm(width), variant.gate(width)
        self.act1, self.act2 = (nn.make_activation(variant.activation) for _ in range(2))
        self.drop_path, self.downsample = nn.DropPath(), variant.shortcut(channels, width, stride)

    def forward(self, x: nn.Value) -> Any:
        branch = self.act1(self.bn1(self.conv1(x)))
        branch = self.se(self.bn2(self.conv2(branch)))
        return self.act2(self.drop_path(branch) + self.downsample(x))


class Bottleneck(nn.Module):
    """It strides in its 3x3 convolution: "ResNet v1.5"."""

    expansion = 4

    def __init__(self, channels: int, width: int, stride: int, variant: Variant) -> None:
        inner, outputs = width * variant.base_width // 64 * variant.cardinality, self.expansion * width
        self.conv1, self.bn1 = _conv(channels, inner, 1), nn.BatchNorm2d(inner)
        self.conv2, self.bn2 = _conv(inner, inner, 3, stride, variant.cardinality), nn.BatchNorm2d(inner)
        self.conv3, self.bn3, self.se = _conv(inner, outputs, 1), last_norm(outputs), variant.gate(outputs)
        self.act1, self.act2, self.act3 = (nn.make_activation(variant.activation) for _ in range(3))
        self.drop_path, self.downsample = nn.DropPath(), variant.shortcut(channels, outputs, stride)

    def forward(self, x: nn.Value) -> Any:
        branch = self.act1(self.bn1(self.conv1(x)))
        branch = self.act2(self.bn2(self.conv2(branch)))
        branch = self.se(self.bn3(self.conv3(branch)))
        return self.act3(self.drop_path(branch) + self.downsample(x))


def resnet(
    block: type[BasicBlock | Bottleneck],
    depths: Sequence[int],
    classes: int,
    activation: Activation = "relu",
    in_chans: int = 3,
    cardinality: Count = 1,
    base_width: Count = 64,
    deep_stem: bool = False,
    avg_down: bool = False,
    squeeze_excite: bool = False,
) -> nn.Module:
    """A bottleneck's 3x3 convolution has `cardinality` groups, each of `base_width` channels in the first stage.

    ResNet-D has a `deep_stem` of three 3x3 convolutions, and with `avg_down` its shortcuts pool in place of striding.
    """
    variant = Variant(activation, cardinality, base_width, avg_down, squeeze_excite)
    modules = {
        "conv1": _deep_stem(in_chans, activation) if deep_stem else _conv(in_chans, 64, 7, 2),
        "bn1": nn.BatchNorm2d(64),
        "act1": nn.make_activation(activation),
        "maxpool": nn.MaxPool2d(3, stride=2, padding=1),
    }
    channels = 64
    for stage, depth in enumerate(depths):
        width, blocks = 64 << stage, nn.Sequential()
        for index in range(depth):
            blocks.append(block(channels, width, 2 if stage > 0 and index == 0 else 1, variant))
            channels = block.expansion * width
        modules[f"layer{stage + 1}"] = blocks
    return nn.Sequential(modules | {"avgpool": nn.GlobalAvgPool(), "fc": nn.Linear(channels, classes)})


_RESNET50 = partial(resnet, Bottleneck, (3, 4, 6, 3))

RESNETS = {
    "resnet18": partial(resnet, BasicBlock, (2, 2, 2, 2)),
    "resnet34": partial(resnet, BasicBlock, (3, 4, 6, 3)),
    "resnet50": _RESNET50,
    "resnet101": partial(resnet, Bottleneck, (3, 4, 23, 3)),
    "resnet152": partial(resnet, Bottleneck, (3, 8, 36, 3)),
    "resnet18d": partial(resnet, BasicBlock, (2, 2, 2, 2), deep_stem=True, avg_down=True),
    "resnet26d": partial(resnet, Bottleneck, (2, 2, 2, 2), deep_stem=True, avg_down=True),
    "resnet50d": partial(_RESNET50, deep_stem=True, avg_down=True),
    "resnext50_32x4d": partial(_RESNET50, cardinality=32, base_width=4),
    "wide_resnet50_2": partial(_RESNET50, base_width=128),
    "seresnet50": partial(_RESNET50, squeeze_excite=True),
}


def _deep_stem(channels: int, activation: Activation) -> nn.Module:
    return nn.Sequential(
        *(_conv(channels, 32, 3, 2), nn.BatchNorm2d(32), nn.make_activation(activation)),
        *(_conv(32, 32, 3), nn.BatchNorm2d(32), nn.make_activation(activation)),
        _conv(32, 64, 3),
    )


def _conv(channels: int, filters: int, size: int, stride: int = 1, groups: int = 1, bias: bool = False) -> nn.Module:
    conv = nn.Conv2d(channels, filters, size, stride, padding=size // 2, groups=groups, bias=bias)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv
