"""VGG-16 (Simonyan and Zisserman 2014), with torchvision's shapes, initial distributions and tensor names."""

from kilonet import nn

# Each stage's width, and its number of convolutions.
_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))


def vgg16(classes: int, dropout: float = 0.5, in_chans: int = 3) -> nn.Module:
    features, channels = nn.Sequential(), in_chans
    for width, depth in _STAGES:
        for _ in range(depth):
            features.extend([nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()])
            channels = width
        features.append(nn.MaxPool2d(2))
    classifier = nn.Sequential(
        *(nn.Linear(512 * 7 * 7, 4096), nn.ReLU(), nn.Dropout(dropout)),
        *(nn.Linear(4096, 4096), nn.ReLU(), nn.Dropout(dropout)),
        nn.Linear(4096, classes),
    )
    modules = {
        "features": features,
        "avgpool": nn.AdaptiveAvgPool2d(7),
        "flatten": nn.Flatten(),
        "classifier": classifier,
    }
    return nn.Sequential(modules).apply(_initialize)


def _initialize(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d):
        nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    elif isinstance(module, nn.Linear):
        nn.init.normal_(module.weight, std=0.01)
    if isinstance(module, nn.Conv2d | nn.Linear) and module.bias is not None:
        nn.init.zeros_(module.bias)
