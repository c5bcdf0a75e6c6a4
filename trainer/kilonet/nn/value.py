"""Traced values: what a module's `forward` gets and returns in place of arrays."""

import operator
from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn, Union

import numpy as np

from kilonet.errors import InputError
from kilonet.graph import expressions
from kilonet.graph.activations import X
from kilonet.graph.expressions import Expression, constant, variable
from kilonet.graph.function import Function
from kilonet.graph.ops.layout import FlattenFunction, SliceFunction
from kilonet.graph.ops.loss_inputs import PerClassFunction
from kilonet.graph.ops.pointwise import MAX_OPERANDS, MAX_STEPS, PointwiseFunction, SumFunction, broadcast_shape
from kilonet.graph.tensor import Tensor
from kilonet.nn.recorder import Recorder

Operand = Union["Traced", float]
Dims = int | tuple[int, ...] | list[int]

_NO_NUMBERS = "forward() runs once, before there are any images, so a traced value has no numbers"
_NO_RESHAPING = (
    "values stay (N, H, W, C), on whose channels Linear and LayerNorm act with no permute. "
    "Use nn.Flatten, nn.GlobalAvgPool or nn.to_tokens"
)
_ATTRIBUTE_HINTS = {
    **dict.fromkeys(("view", "reshape", "permute", "transpose", "squeeze", "unsqueeze", "contiguous"), _NO_RESHAPING),
    **dict.fromkeys(("item", "numpy", "tolist", "data"), f"{_NO_NUMBERS}. For initial values, use nn.init"),
    **dict.fromkeys(("clamp", "clip"), "use nn.minimum and nn.maximum"),
    **dict.fromkeys(("gather", "argmax"), "in a loss, (x * targets).sum(-1) gives the label's value"),
    **dict.fromkeys(("chunk", "split"), "use nn.split"),
    "size": "its number of channels is x.shape[-1]",
}
# NumPy's scalars reach a traced value's operators as these.
_OPERATORS = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.true_divide: operator.truediv,
    np.power: operator.pow,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.less: operator.lt,
    np.less_equal: operator.le,
}


def _binary(
    formula: Callable[[Expression, Expression], Expression], *, reflected: bool = False
) -> Callable[..., "Value"]:
    return lambda self, other: pointwise(formula, other, self) if reflected else pointwise(formula, self, other)


class Traced:
    """The operators of values and parameters. Those that would need numbers explain why they cannot work."""

    __slots__ = ()

    def as_value(self) -> "Value":
        raise NotImplementedError

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, reflected=True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, reflected=True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, reflected=True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, reflected=True)
    __gt__, __ge__, __lt__, __le__ = (
        _binary(operator.gt),
        _binary(operator.ge),
        _binary(operator.lt),
        _binary(operator.le),
    )
    __eq__, __ne__ = _binary(expressions.equal), _binary(lambda a, b: 1 - expressions.equal(a, b))  # type: ignore[assignment]
    __and__, __or__ = _binary(operator.mul), _binary(expressions.maximum)
    __hash__ = object.__hash__

    def __neg__(self) -> "Value":
        return pointwise(operator.neg, self)

    def __pos__(self) -> "Value":
        return self.as_value()

    def __invert__(self) -> "Value":
        return pointwise(lambda x: expressions.equal(x, 0), self)

    def __abs__(self) -> "Value":
        return pointwise(lambda x: expressions.apply("abs", x), self)

    def __getitem__(self, index: Any) -> "Value":
        match index:
            case [first, slice(start=start, stop=stop, step=None | 1)] if first is Ellipsis:
                return call(SliceFunction(start=start or 0, stop=stop), self)
        raise InputError("a traced value can be sliced only as x[..., start:stop]. For a token, use nn.take_token")

    def sum(self, dim: Dims = -1, keepdim: bool = True) -> "Value":
        """The sum over the channels, or with dim=(1, 2) over the pixels or tokens. It keeps all four dimensions."""
        return self.as_value().reduced(dim, keepdim, mean=False)

    def mean(self, dim: Dims = -1, keepdim: bool = True) -> "Value":
        """As `sum`, divided by the number of terms."""
        return self.as_value().reduced(dim, keepdim, mean=True)

    def flatten(self, start_dim: int = 1, end_dim: int = -1) -> "Value":
        """Each image as one pixel, in C,H,W order, so that a Linear after it has the weights that it has in PyTorch."""
        if start_dim != 1 or end_dim not in (-1, 3):
            raise InputError("only whole images can be flattened, from dimension 1. For tokens, use nn.to_tokens")
        return call(FlattenFunction(), self)

    def __bool__(self) -> NoReturn:
        raise InputError(
            f"`if`, `and`, `or`, max() and min() cannot decide by a traced value: {_NO_NUMBERS}. "
            "Choose for each element with nn.where(condition, a, b), nn.maximum or nn.minimum"
        )

    def __float__(self) -> NoReturn:
        raise InputError(f"{_NO_NUMBERS} for float() or the math module; use nn's functions, such as nn.exp")

    def __iter__(self) -> NoReturn:
        raise InputError("a traced value cannot be unpacked or looped over; for parts of its channels, use nn.split")

    def __matmul__(self, other: object) -> NoReturn:
        raise InputError("traced values have no @; use nn.Linear")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> "Value":
        if ufunc in _OPERATORS and method == "__call__" and not options:
            return pointwise(_OPERATORS[ufunc], *operands)
        raise _numpy_error(f"np.{ufunc.__name__}")

    def __array_function__(self, function: Callable[..., object], *unused: object) -> NoReturn:
        raise _numpy_error(f"np.{function.__name__}")

    def __array__(self, *unused: object, **options: object) -> NoReturn:
        raise _numpy_error("NumPy")

    def __getattr__(self, name: str) -> NoReturn:
        hint = _ATTRIBUTE_HINTS.get(name, "use nn's functions, such as nn.exp(x)")
        raise AttributeError(f"a traced value has no '{name}'; {hint}")


def _numpy_error(what: str) -> InputError:
    return InputError(
        f"{what} cannot take a traced value: {_NO_NUMBERS}. Use nn's functions, such as nn.exp, nn.where or nn.mean"
    )


class _FreeExtent:
    """The N, H or W in a value's shape. Computing with it would fix one size in a graph that is for all."""

    def __init__(self, sample: object) -> None:
        self._sample = sample

    def __repr__(self) -> str:
        return str(self._sample)

    def refuse(self, *unused: object) -> NoReturn:
        raise InputError(
            "the batch size, height and width are not fixed, as one graph serves every size; only x.shape[-1] is. "
            "For an average over the pixels, use nn.mean(x, dim=(1, 2))"
        )

    __index__ = __float__ = __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = refuse
    __hash__ = object.__hash__


class Value(Traced):
    """An (N, H, W, C) tensor while a model is traced.

    Arithmetic only extends an expression over earlier nodes. That becomes one node when something else needs the value,
    so a formula such as an activation is one kernel.
    """

    __slots__ = ("_expression", "_inputs", "_recorder")

    def __init__(self, expression: Expression, inputs: tuple[int, ...]) -> None:
        self._expression, self._inputs, self._recorder = expression, inputs, Recorder.current()

    def as_value(self) -> "Value":
        if self._recorder is not Recorder.current():
            raise InputError(
                "this value is left over from an earlier trace; keep no value from one forward() to the next"
            )
        return self

    @property
    def tensor(self) -> Tensor:
        """Its description at the sample size."""
        return Tensor("value", broadcast_shape([self._recorder.builder.outputs[node] for node in self._inputs]))

    @property
    def shape(self) -> tuple[Any, Any, Any, int]:
        """(N, H, W, C), of which only C is a number to compute with."""
        _, height, width, channels = self.tensor.shape
        return _FreeExtent("N"), _FreeExtent(height), _FreeExtent(width), channels

    def __repr__(self) -> str:
        return f"<traced value of shape {self.tensor.describe()}>"

    def node(self) -> int:
        """The node that computes it, which is added if there is none yet."""
        if self._expression != X or len(self._inputs) > 1:
            node = self._recorder.add(PointwiseFunction(expression=self._expression), *self._inputs)
            self._expression, self._inputs = X, (node,)
        return self._inputs[0]

    def reduced(self, dim: Dims, keepdim: bool, *, mean: bool) -> "Value":
        is_over_pixels = isinstance(dim, tuple | list) and sorted(dim) in ([1, 2], [-3, -2])
        if not is_over_pixels:
            check_channel_dim(dim, ", and dim=(1, 2) for the pixels")
        if not keepdim:
            raise InputError("every value has four dimensions, so keepdim=False cannot be followed; leave it out")
        expression, inputs = (self._expression, self._inputs) if len(self._inputs) == 1 else (X, (self.node(),))
        function = SumFunction(over="pixels" if is_over_pixels else "channels", mean=mean, expression=expression)
        return Value(X, (self._recorder.add(function, *inputs),))


def check_channel_dim(dim: Dims, alternatives: str = "") -> None:
    if dim not in (-1, 3, (-1,), [-1]):
        raise InputError(
            f"dim={dim}: values are channels-last, (N, H, W, C); write dim=-1 for the channels{alternatives}"
        )


def value_of(x: object) -> Value:
    """x as a traced value. Raises InputError for anything that is not one, or a parameter."""
    if isinstance(x, Traced):
        return x.as_value()
    if isinstance(x, _FreeExtent):
        x.refuse()
    if isinstance(x, np.ndarray) and Recorder.current().is_for_loss:
        if x.size != x.shape[-1] or not np.isfinite(x).all():
            raise InputError(f"an array in a loss needs a finite number for each class; this has the shape {x.shape}")
        return call(PerClassFunction(values=tuple(map(float, x.flat))))
    if isinstance(x, np.ndarray):
        raise InputError(
            f"a NumPy array, here of shape {x.shape}, cannot meet a traced value. "
            "In __init__, keep it as self.NAME = nn.Buffer(array), or as an nn.Parameter if it should learn"
        )
    hint = "; does a forward() lack its return?" if x is None else ""
    raise InputError(f"needs a traced value, but gets {'None' if x is None else f'a {type(x).__name__}'}{hint}")


def call(function: Function, *inputs: Traced) -> Value:
    """Applies one of the graph's functions to traced values. A model can use a new op this way."""
    nodes = [value_of(x).node() for x in inputs]
    return Value(X, (Recorder.current().add(function, *nodes),))


def pointwise(formula: Callable[..., Expression], *operands: Operand) -> Value:
    """Applies a formula over expressions to each element of traced values and numbers, which broadcast."""
    given = [float(x) if _is_number(x) else value_of(x) for x in operands]
    values = [x for x in given if isinstance(x, Value)]
    if not values:
        raise InputError("nn's functions are for traced values; for plain numbers, use the math module")
    shape = broadcast_shape([value.tensor for value in values])
    for value in values:
        if value.tensor.shape != shape:  # or it would be computed again for each element that it is broadcast to
            value.node()
    result = _combined(formula, given)
    if len(result._expression.steps) > MAX_STEPS or len(result._inputs) > MAX_OPERANDS:
        for value in values:
            value.node()
        result = _combined(formula, given)
    return result


def _is_number(x: object) -> bool:
    return isinstance(x, Real) or (isinstance(x, np.ndarray | np.bool_) and x.ndim == 0)


def _combined(formula: Callable[..., Expression], operands: list[Value | float]) -> Value:
    nodes = list(dict.fromkeys(node for x in operands if isinstance(x, Value) for node in x._inputs))

    def over_nodes(x: Value | float) -> Expression:
        return (
            x._expression(*(variable(nodes.index(node)) for node in x._inputs)) if isinstance(x, Value) else constant(x)
        )

    expression = formula(*map(over_nodes, operands))
    if not expression.inputs:
        raise InputError("this is a constant, whatever the traced value is; write the number itself")
    # As with where(True, a, b), an input may have dropped out.
    renamed = {variable(old): variable(new) for new, old in enumerate(expression.inputs)}
    return Value(expression.replacing(renamed), tuple(nodes[old] for old in expression.inputs))
