"""PyTorch's initialisers. Each sets the distribution from which a parameter is drawn when a run starts.

The values depend only on the recipe's seed and the tensor's name.
"""

import math

from kilonet.errors import InputError, suggestion
from kilonet.graph.initializers import Constant, Fans, HeNormal, Initializer, Normal, TruncatedNormal, Uniform
from kilonet.nn.parameter import Parameter

_GAINS = {"linear": 1.0, "conv2d": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def constant_(tensor: Parameter, val: float) -> Parameter:
    return _set(tensor, Constant(value=val))


def zeros_(tensor: Parameter) -> Parameter:
    return constant_(tensor, 0)


def ones_(tensor: Parameter) -> Parameter:
    return constant_(tensor, 1)


def uniform_(tensor: Parameter, a: float = 0.0, b: float = 1.0) -> Parameter:
    return _set(tensor, Uniform(scale=(b - a) / 2, mean=(a + b) / 2))


def normal_(tensor: Parameter, mean: float = 0.0, std: float = 1.0) -> Parameter:
    return _set(tensor, Normal(mean=mean, std=std))


def trunc_normal_(tensor: Parameter, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Parameter:
    """As in PyTorch, `a` and `b` are values, and not multiples of `std`."""
    if a >= b:
        raise InputError(f"a ({a}) must be less than b ({b})")
    return _set(tensor, TruncatedNormal(mean=mean, std=std, low=a, high=b))


def xavier_uniform_(tensor: Parameter, gain: float = 1.0) -> Parameter:
    return _set(tensor, Uniform(scale=gain * math.sqrt(6 / sum(_fans(tensor)))))


def xavier_normal_(tensor: Parameter, gain: float = 1.0) -> Parameter:
    return normal_(tensor, std=gain * math.sqrt(2 / sum(_fans(tensor))))


def kaiming_uniform_(
    tensor: Parameter, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Parameter:
    return _set(tensor, Uniform(scale=calculate_gain(nonlinearity, a) * math.sqrt(3 / _fan(tensor, mode))))


def kaiming_normal_(
    tensor: Parameter, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Parameter:
    gain, fan = calculate_gain(nonlinearity, a), _fan(tensor, mode)
    if gain == _GAINS["relu"]:
        return _set(tensor, HeNormal(fan="in" if mode == "fan_in" else "out"))
    return normal_(tensor, std=gain / math.sqrt(fan))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    gains = _GAINS | {"leaky_relu": math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))}
    if nonlinearity not in gains:
        raise InputError(f"nonlinearity: '{nonlinearity}' is not known; {suggestion(nonlinearity, gains)}")
    return gains[nonlinearity]


def _set(tensor: Parameter, init: Initializer) -> Parameter:
    _checked(tensor).init = init
    return tensor


def _checked(tensor: object) -> Parameter:
    if not isinstance(tensor, Parameter):
        hint = ", as a module without a bias has" if tensor is None else ""
        raise InputError(f"nn.init takes an nn.Parameter, but gets {type(tensor).__name__.removesuffix('Type')}{hint}")
    return tensor


def _fans(tensor: Parameter) -> Fans:
    if _checked(tensor).ndim < 2:
        raise InputError(f"a parameter of shape {tensor.shape} has no fan-in and fan-out")
    return Fans.of(tensor.shape)


def _fan(tensor: Parameter, mode: str) -> int:
    if mode not in Fans._fields:
        raise InputError(f"mode should be 'fan_in' or 'fan_out', not {mode!r}")
    return _fans(tensor)[Fans._fields.index(mode)]
