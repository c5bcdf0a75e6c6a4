"""The activations as modules. `inplace` changes nothing, as the plan decides which memory is reused."""

from collections.abc import Callable

from kilonet.errors import InputError, suggestion
from kilonet.graph import activations, expressions
from kilonet.graph.expressions import Expression
from kilonet.graph.initializers import Constant
from kilonet.nn.arguments import whole
from kilonet.nn.functional import gelu, where
from kilonet.nn.module import Module
from kilonet.nn.parameter import Parameter
from kilonet.nn.value import Traced, Value, pointwise, value_of

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


class _Activation(Module):
    formula: Callable[[Expression], Expression]

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, x: Traced) -> Value:
        return pointwise(self.formula, x)


class ReLU(_Activation):
    formula = staticmethod(activations.relu)


class ReLU6(_Activation):
    formula = staticmethod(lambda x: activations.hardtanh(x, 0, 6))


class SiLU(_Activation):
    formula = staticmethod(activations.silu)


class Mish(_Activation):
    formula = staticmethod(activations.mish)


class Sigmoid(_Activation):
    formula = staticmethod(expressions.sigmoid)


class Tanh(_Activation):
    formula = staticmethod(expressions.tanh)


class Hardsigmoid(_Activation):
    formula = staticmethod(activations.hardsigmoid)


class Hardswish(_Activation):
    formula = staticmethod(activations.hardswish)


class SELU(_Activation):
    formula = staticmethod(lambda x: _SELU_SCALE * activations.elu(x, _SELU_ALPHA))


class LeakyReLU(Module):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Traced) -> Value:
        return pointwise(lambda z: activations.leaky_relu(z, self.negative_slope), x)


class ELU(Module):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: Traced) -> Value:
        return pointwise(lambda z: activations.elu(z, self.alpha), x)


class Hardtanh(Module):
    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        if min_val >= max_val:
            raise InputError(f"min_val ({min_val}) must be less than max_val ({max_val})")
        self.min_val, self.max_val = min_val, max_val

    def forward(self, x: Traced) -> Value:
        return pointwise(lambda z: activations.hardtanh(z, self.min_val, self.max_val), x)


class Softplus(Module):
    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Traced) -> Value:
        return pointwise(lambda z: activations.softplus(z, self.beta, self.threshold), x)


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Traced) -> Value:
        return gelu(x, self.approximate)


class PReLU(Module):
    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.weight = Parameter.drawn((whole("num_parameters", num_parameters),), Constant(value=init))

    def forward(self, x: Traced) -> Value:
        value = value_of(x)
        return where(value > 0, value, self.weight * value)


_BY_NAME: dict[str, Callable[[], Module]] = {
    "relu": ReLU,
    "relu6": ReLU6,
    "leaky_relu": LeakyReLU,
    "prelu": PReLU,
    "gelu": GELU,
    "gelu_tanh": lambda: GELU("tanh"),
    "silu": SiLU,
    "swish": SiLU,
    "mish": Mish,
    "elu": ELU,
    "selu": SELU,
    "softplus": Softplus,
    "sigmoid": Sigmoid,
    "tanh": Tanh,
    "hard_tanh": Hardtanh,
    "hard_sigmoid": Hardsigmoid,
    "hard_swish": Hardswish,
}


class _Function(Module):
    """Gives a plain function a module's name."""

    def __init__(self, function: Callable[[Value], Value]) -> None:
        self.function = function

    def forward(self, x: Value) -> Value:
        return self.function(x)


def make_activation(activation: str | type[Module] | Callable[[Value], Value]) -> Module:
    """A new module for an activation, from timm's name for it, a module's class, or a function of one traced value."""
    if isinstance(activation, type):
        module: Module = activation()
        return module
    if isinstance(activation, Module):
        return activation
    if callable(activation):
        return _Function(activation)
    spelling = str(activation).lower().replace("_", "").replace("-", "")
    for name, make in _BY_NAME.items():
        if name.replace("_", "") == spelling:
            return make()
    raise InputError(f"activation: '{activation}' is not known; {suggestion(str(activation), _BY_NAME)}")
