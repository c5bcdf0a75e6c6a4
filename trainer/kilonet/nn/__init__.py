"""Write a model as in PyTorch. Its `forward` runs once, on traced values, and what it does becomes a stored graph.

Values are channels-last, (N, H, W, C). docs/models.md is the manual.
"""

from typing import TYPE_CHECKING

from kilonet.errors import suggestion
from kilonet.nn import init
from kilonet.nn.activation import (
    ELU,
    GELU,
    SELU,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softplus,
    Tanh,
    make_activation,
)
from kilonet.nn.attention import Attention
from kilonet.nn.containers import Identity, ModuleDict, ModuleList, Sequential
from kilonet.nn.dropout import Dropout, DropPath
from kilonet.nn.functional import (
    abs,
    concat,
    erf,
    exp,
    gelu,
    log,
    log_softmax,
    logsigmoid,
    maximum,
    mean,
    minimum,
    pixel_norm,
    relu,
    sigmoid,
    silu,
    softmax,
    split,
    sqrt,
    sum,
    tanh,
    where,
)
from kilonet.nn.linear import Conv2d, Flatten, Linear
from kilonet.nn.module import Module
from kilonet.nn.normalization import BatchNorm2d, GroupNorm, LayerNorm
from kilonet.nn.parameter import Buffer, Parameter
from kilonet.nn.pooling import AdaptiveAvgPool2d, AvgPool2d, GlobalAvgPool, MaxPool2d
from kilonet.nn.tokens import prepend_token, resample_positions, take_token, to_pixels, to_tokens
from kilonet.nn.value import Value, call

__all__ = [
    "ELU",
    "GELU",
    "SELU",
    "AdaptiveAvgPool2d",
    "Attention",
    "AvgPool2d",
    "BatchNorm2d",
    "Buffer",
    "Conv2d",
    "DropPath",
    "Dropout",
    "Flatten",
    "GlobalAvgPool",
    "GroupNorm",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "Identity",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "MaxPool2d",
    "Mish",
    "Module",
    "ModuleDict",
    "ModuleList",
    "PReLU",
    "Parameter",
    "ReLU",
    "ReLU6",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softplus",
    "Tanh",
    "Value",
    "abs",
    "call",
    "concat",
    "erf",
    "exp",
    "gelu",
    "init",
    "log",
    "log_softmax",
    "logsigmoid",
    "make_activation",
    "maximum",
    "mean",
    "minimum",
    "pixel_norm",
    "prepend_token",
    "relu",
    "resample_positions",
    "sigmoid",
    "silu",
    "softmax",
    "split",
    "sqrt",
    "sum",
    "take_token",
    "tanh",
    "to_pixels",
    "to_tokens",
    "where",
]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> None:
        raise AttributeError(f"kilonet.nn has no '{name}'; {suggestion(name, __all__)}")
