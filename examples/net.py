"""A small residual network."""

from kilonet import nn


def conv(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, width, gated):
        super().__init__()
        self.first, self.second = conv(width, width), conv(width, width)
        self.gate = nn.Linear(width, width) if gated else None

    def forward(self, x):
        y = self.second(nn.relu(self.first(x)))
        if self.gate:
            y = y * nn.sigmoid(self.gate(y.mean((1, 2))))
        return nn.relu(x + y)


def model(classes, width=16, gated=False):
    stages, inputs = [], 3
    for outputs in (width, 2 * width, 4 * width):
        stages.append(nn.Sequential(conv(inputs, outputs, stride=2), nn.ReLU(), Block(outputs, gated)))
        inputs = outputs
    return nn.Sequential(*stages, nn.GlobalAvgPool(), nn.Linear(inputs, classes))
