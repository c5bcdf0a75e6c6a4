"""ResNets (He et al. 2015) with torchvision's shapes, initial distributions and tensor names."""

from kilonet.layers import AvgPool, Connected, Convolution, HeNormal, Layer, MaxPool, Shortcut, Softmax, Uniform
from kilonet.layers.base import ActivationName

# name: (blocks in each stage, whether they are bottlenecks)
RESNETS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}


def resnet(name: str) -> list[Layer]:
    depths, bottleneck = RESNETS[name]
    layers = [_conv("conv1", "bn1", 64, 7, 2, "relu"), MaxPool(name="maxpool", size=3, stride=2, padding=1)]
    previous, channels = "maxpool", 64
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for index in range(depth):
            stride = 2 if stage > 0 and index == 0 else 1
            # (filters, size, stride). A bottleneck strides in its 3x3 convolution: "ResNet v1.5".
            convs = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            if not bottleneck:
                convs = [(width, 3, stride), (width, 3, 1)]
            block = f"layer{stage + 1}.{index}"
            layers += _block(block, previous, convs, stride, project=stride > 1 or channels != convs[-1][0])
            previous, channels = block, convs[-1][0]
    classifier = Connected(name="fc", outputs="classes", weight_init=Uniform(), bias_init=Uniform())
    return [*layers, AvgPool(name="avgpool"), classifier, Softmax()]


def _block(block: str, source: str, convs: list[tuple[int, int, int]], stride: int, project: bool) -> list[Layer]:
    layers = [
        _conv(f"{block}.conv{number}", f"{block}.bn{number}", *conv, "relu")
        for number, conv in enumerate(convs, start=1)
    ]
    # With its last scale at zero a block starts as the identity (Goyal et al. 2017).
    layers[-1] = layers[-1].model_copy(update={"activation": "linear", "scale_init": 0.0})
    if project:
        projection = _conv(f"{block}.downsample.0", f"{block}.downsample.1", convs[-1][0], 1, stride, "linear")
        layers.append(projection.model_copy(update={"input": source}))
        source = f"{block}.conv{len(convs)}"
    return [*layers, Shortcut(name=block, source=source, activation="relu")]


def _conv(name: str, norm_name: str, filters: int, size: int, stride: int, activation: ActivationName) -> Layer:
    return Convolution(
        name=name,
        norm_name=norm_name,
        filters=filters,
        size=size,
        stride=stride,
        padding="same",
        batch_norm=True,
        activation=activation,
        weight_init=HeNormal(fan="out"),
    )
