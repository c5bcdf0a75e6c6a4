"""Functions of traced values: those of each element, which broadcast, and those over the channels."""

import builtins
from collections.abc import Sequence
from itertools import accumulate, pairwise

from kilonet.errors import InputError
from kilonet.graph import activations, expressions
from kilonet.graph.ops.layout import ConcatFunction
from kilonet.graph.ops.softmax import SoftmaxFunction
from kilonet.nn.arguments import whole
from kilonet.nn.value import Dims, Operand, Traced, Value, call, check_channel_dim, pointwise, value_of


def exp(x: Traced) -> Value:
    return pointwise(expressions.exp, x)


def log(x: Traced) -> Value:
    return pointwise(expressions.log, x)


def sqrt(x: Traced) -> Value:
    return pointwise(expressions.sqrt, x)


def abs(x: Traced) -> Value:
    return builtins.abs(value_of(x))


def tanh(x: Traced) -> Value:
    return pointwise(expressions.tanh, x)


def sigmoid(x: Traced) -> Value:
    return pointwise(expressions.sigmoid, x)


def logsigmoid(x: Traced) -> Value:
    """log(sigmoid(x)), which stays finite where the sigmoid would round to 0."""
    return pointwise(activations.log_sigmoid, x)


def erf(x: Traced) -> Value:
    return pointwise(expressions.erf, x)


def maximum(first: Operand, second: Operand) -> Value:
    return pointwise(expressions.maximum, first, second)


def minimum(first: Operand, second: Operand) -> Value:
    return pointwise(expressions.minimum, first, second)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    return pointwise(expressions.where, condition, if_true, if_false)


def relu(x: Traced) -> Value:
    return pointwise(activations.relu, x)


def silu(x: Traced) -> Value:
    return pointwise(activations.silu, x)


def gelu(x: Traced, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise InputError(f"approximate should be 'none' or 'tanh', not {approximate!r}")
    return pointwise(activations.tanh_gelu if approximate == "tanh" else activations.gelu, x)


def sum(x: Traced, dim: Dims = -1, keepdim: bool = True) -> Value:
    """The sum over the channels, or with dim=(1, 2) over the pixels or tokens. It keeps all four dimensions."""
    return value_of(x).sum(dim, keepdim)


def mean(x: Traced, dim: Dims = -1, keepdim: bool = True) -> Value:
    """As `sum`, divided by the number of terms."""
    return value_of(x).mean(dim, keepdim)


def pixel_norm(x: Traced) -> Value:
    """Each channel's L2 norm over an image's pixels. Where it is zero its gradient is too, as in PyTorch."""
    squares = sum(value_of(x) ** 2, dim=(1, 2))
    return where(squares <= 0, 0, sqrt(squares))


def softmax(x: Traced, dim: int = -1) -> Value:
    check_channel_dim(dim)
    return call(SoftmaxFunction(), x)


def log_softmax(x: Traced, dim: int = -1) -> Value:
    check_channel_dim(dim)
    return call(SoftmaxFunction(log=True), x)


def concat(values: Sequence[Traced], dim: int = -1) -> Value:
    """Joins a list of values along their channels."""
    if not isinstance(values, list | tuple) or not values or isinstance(dim, Traced):
        raise InputError("nn.concat takes one list of values, as in nn.concat([a, b])")
    check_channel_dim(dim)
    return call(ConcatFunction(), *values)


def split(x: Traced, split_size_or_sections: int | Sequence[int], dim: int = -1) -> tuple[Value, ...]:
    """As torch.split: parts with that many channels each, of which the last may have fewer, or with the listed ones."""
    check_channel_dim(dim)
    value, sizes = value_of(x), split_size_or_sections
    channels = value.tensor.channels
    if isinstance(sizes, Sequence):
        bounds = [0, *accumulate(whole("a part's size", size) for size in sizes)]
        if bounds[-1] != channels:
            raise InputError(
                f"the parts {list(sizes)} have {bounds[-1]} channels in all, but it gets {value.tensor.describe()}"
            )
    else:
        bounds = [*range(0, channels, whole("a part's size", sizes)), channels]
    return tuple(value[..., start:stop] for start, stop in pairwise(bounds))
