"""The activations that a layer list names, which are Darknet's."""

from typing import Literal

from kilonet.graph.activations import X, elu, hardtanh, leaky_relu, mish, relu, silu
from kilonet.graph.expressions import Expression, floor, sigmoid, tanh

ActivationName = Literal[
    "linear", "relu", "leaky", "relie", "ramp", "relu6", "hardtan", "lhtan", "plse",
    "logistic", "tanh", "loggy", "elu", "selu", "stair", "swish", "mish",
]  # fmt: skip


def _three_pieces(low: float, high: float, inner_slope: float, outer_slope: float) -> Expression:
    inside = hardtanh(X, low, high)
    return inner_slope * inside + outer_slope * (X - inside)


ACTIVATIONS: dict[str, Expression] = {
    "linear": X,
    "relu": relu(X),
    "leaky": leaky_relu(X, 0.1),
    "relie": leaky_relu(X, 0.01),
    "ramp": leaky_relu(X, 0.1, above=1.1),
    "relu6": hardtanh(X, 0, 6),
    "hardtan": hardtanh(X),
    "lhtan": _three_pieces(0, 1, 1, 0.001),
    "plse": 0.5 + _three_pieces(-4, 4, 0.125, 0.01),
    "logistic": sigmoid(X),
    "tanh": tanh(X),
    "loggy": tanh(0.5 * X),
    "elu": elu(X),
    "selu": 1.0507 * elu(X, 1.6732),  # Darknet's constants, which are PyTorch's rounded
    # Level from each even number to the next odd one, and then rising by 1.
    "stair": floor(0.5 * X) + (floor(X) - 2 * floor(0.5 * X)) * (X - floor(X)),
    "swish": silu(X),
    "mish": mish(X),
}
