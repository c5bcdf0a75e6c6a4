"""ResNets (He et al. 2015) with torchvision's shapes, initial distributions and tensor names."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kilonet import nn

Activation = str | Callable[..., nn.Value]


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, channels: int, width: int, stride: int, activation: Activation) -> None:
        self.conv1, self.bn1 = _conv(channels, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width, 3), _last_norm(width)
        self.act1, self.act2 = (nn.make_activation(activation) for _ in range(2))
        self.drop_path, self.downsample = nn.DropPath(), _shortcut(channels, width, stride)

    def forward(self, x: nn.Value) -> Any:
        branch = self.act1(self.bn1(self.conv1(x)))
        branch = self.bn2(self.conv2(branch))
        return self.act2(self.drop_path(branch) + self.downsample(x))


class Bottleneck(nn.Module):
    """It strides in its 3x3 convolution: "ResNet v1.5"."""

    expansion = 4

    def __init__(self, channels: int, width: int, stride: int, activation: Activation) -> None:
        outputs = self.expansion * width
        self.conv1, self.bn1 = _conv(channels, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = _conv(width, outputs, 1), _last_norm(outputs)
        self.act1, self.act2, self.act3 = (nn.make_activation(activation) for _ in range(3))
        self.drop_path, self.downsample = nn.DropPath(), _shortcut(channels, outputs, stride)

    def forward(self, x: nn.Value) -> Any:
        branch = self.act1(self.bn1(self.conv1(x)))
        branch = self.act2(self.bn2(self.conv2(branch)))
        branch = self.bn3(self.conv3(branch))
        return self.act3(self.drop_path(branch) + self.downsample(x))


def resnet(
    block: type[BasicBlock | Bottleneck],
    depths: Sequence[int],
    classes: int,
    activation: Activation = "relu",
    in_chans: int = 3,
) -> nn.Module:
    """`activation` is whatever nn.make_activation takes."""
    modules = {
        "conv1": _conv(in_chans, 64, 7, 2),
        "bn1": nn.BatchNorm2d(64),
        "act1": nn.make_activation(activation),
        "maxpool": nn.MaxPool2d(3, stride=2, padding=1),
    }
    channels = 64
    for stage, depth in enumerate(depths):
        width, blocks = 64 << stage, nn.Sequential()
        for index in range(depth):
            blocks.append(block(channels, width, 2 if stage > 0 and index == 0 else 1, activation))
            channels = block.expansion * width
        modules[f"layer{stage + 1}"] = blocks
    return nn.Sequential(modules | {"avgpool": nn.GlobalAvgPool(), "fc": nn.Linear(channels, classes)})


RESNETS = {
    "resnet18": partial(resnet, BasicBlock, (2, 2, 2, 2)),
    "resnet34": partial(resnet, BasicBlock, (3, 4, 6, 3)),
    "resnet50": partial(resnet, Bottleneck, (3, 4, 6, 3)),
    "resnet101": partial(resnet, Bottleneck, (3, 4, 23, 3)),
    "resnet152": partial(resnet, Bottleneck, (3, 8, 36, 3)),
}


def _conv(channels: int, filters: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(channels, filters, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


def _last_norm(channels: int) -> nn.Module:
    """With its branch's last scale at zero, a block starts as the identity (Goyal et al. 2017)."""
    norm = nn.BatchNorm2d(channels)
    assert norm.weight is not None
    nn.init.zeros_(norm.weight)
    return norm


def _shortcut(channels: int, outputs: int, stride: int) -> nn.Module:
    if stride == 1 and channels == outputs:
        return nn.Identity()
    return nn.Sequential(_conv(channels, outputs, 1, stride), nn.BatchNorm2d(outputs))
