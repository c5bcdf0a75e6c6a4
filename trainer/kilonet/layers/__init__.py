"""Layers. Each checks its input's shape, declares its parameters and emits ops, once for all devices."""

from kilonet.layers.base import Layer
from kilonet.layers.elementwise import Activation, Dropout, Shortcut
from kilonet.layers.initializers import Constant, HeNormal, Normal, Uniform
from kilonet.layers.losses import Softmax, SquaredError
from kilonet.layers.normalization import BatchNorm, LocalResponseNorm
from kilonet.layers.pooling import AvgPool, MaxPool
from kilonet.layers.weighted import Connected, Convolution

LAYER_TYPES: dict[str, type[Layer]] = {
    layer.type: layer
    for layer in (
        Activation,
        AvgPool,
        BatchNorm,
        Connected,
        Convolution,
        Dropout,
        LocalResponseNorm,
        MaxPool,
        Shortcut,
        Softmax,
        SquaredError,
    )
}

__all__ = [
    "LAYER_TYPES",
    "Activation",
    "AvgPool",
    "BatchNorm",
    "Connected",
    "Constant",
    "Convolution",
    "Dropout",
    "HeNormal",
    "Layer",
    "LocalResponseNorm",
    "MaxPool",
    "Normal",
    "Shortcut",
    "Softmax",
    "SquaredError",
    "Uniform",
]
