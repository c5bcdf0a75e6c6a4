"""Layer lists: the front end that YAML files, `layers()` and Darknet's cfgs share. It builds the same graph as `nn`."""

from kilonet.graph.initializers import Constant, HeNormal, Normal, Uniform
from kilonet.layers.base import Layer
from kilonet.layers.elementwise import Activation, Crop, Dropout
from kilonet.layers.joins import Route, ScaleChannels, Shortcut
from kilonet.layers.losses import Cost, Softmax, SquaredError
from kilonet.layers.normalization import BatchNorm, LocalResponseNorm
from kilonet.layers.pooling import AvgPool, MaxPool, Upsample
from kilonet.layers.weighted import Connected, Convolution

LAYER_TYPES: dict[str, type[Layer]] = {
    layer.type: layer
    for layer in (
        Activation,
        AvgPool,
        BatchNorm,
        Connected,
        Convolution,
        Cost,
        Crop,
        Dropout,
        LocalResponseNorm,
        MaxPool,
        Route,
        ScaleChannels,
        Shortcut,
        Softmax,
        SquaredError,
        Upsample,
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
    "Cost",
    "Crop",
    "Dropout",
    "HeNormal",
    "Layer",
    "LocalResponseNorm",
    "MaxPool",
    "Normal",
    "Route",
    "ScaleChannels",
    "Shortcut",
    "Softmax",
    "SquaredError",
    "Uniform",
    "Upsample",
]
