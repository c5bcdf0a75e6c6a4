"""A user's file: a model, losses, an augmentation and callbacks."""

import numpy as np
from PIL import ImageFilter

from kilonet import nn


class Net(nn.Module):
    def __init__(self, classes, width):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, stride=2, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.fc = nn.Linear(width, classes)

    def forward(self, x):
        x = nn.relu(self.norm(self.stem(x)))
        return self.fc((x + nn.silu(self.conv(x))).mean((1, 2)))


def model(classes, width=8):
    return Net(classes, width)


def focal(logits, targets):
    log_p = nn.log_softmax(logits)
    return -(targets * (1 - nn.exp(log_p)) ** 2 * log_p).sum(-1)


def sigmoid_focal(logits, targets):
    alpha, p = np.linspace(0.2, 0.8, logits.shape[-1]), nn.sigmoid(logits)
    present, absent = (1 - p) ** 1.5 * nn.logsigmoid(logits), p**1.5 * nn.logsigmoid(-logits)
    return -(alpha * targets * present + (1 - alpha) * (1 - targets) * absent).mean(-1)


def first_three(logits, targets):
    return -(targets[..., :3] * nn.log_softmax(logits[..., :3])).sum(-1) + 0.1 * (logits**2).mean(-1)


def blur(image, rng):
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 2)))
