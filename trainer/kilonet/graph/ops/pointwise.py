"""The pointwise op, which computes an expression for each element, and sums of such an expression.

Operands broadcast as in NumPy: each has up to four dimensions, the last of which is channels, and each extent is 1 or
the whole. An operand is an activation, a float32 value in the arena, or a parameter. Arithmetic is in float32 or
float64, and padded channels come out as zero whatever the expression gives at zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PlainSerializer, PlainValidator

from kilonet.config.section import Fraction, Integer
from kilonet.errors import InputError
from kilonet.graph import expressions
from kilonet.graph.activations import LINEAR, Activation, X, split_activation
from kilonet.graph.expressions import Expression, Step, derivative, keep, variable
from kilonet.graph.function import Function
from kilonet.graph.graph import Graph
from kilonet.graph.onnx import OnnxBuilder, to_onnx
from kilonet.graph.ops.base import AccumulatingOp, Op, Tape, backward
from kilonet.graph.tensor import DType, MemorySpace, Tensor

# A longer formula is cut into several ops, as each operand's gradient is a kernel that reads all the others.
MAX_STEPS, MAX_OPERANDS = 48, 6

Salt = Annotated[Integer, Field(ge=0, lt=2**31)]


@dataclass(frozen=True, eq=False)
class Pointwise(Op):
    """y = expression(*operands), broadcast to y's shape. A random expression needs the images' RNG `keys`."""

    expression: Expression
    operands: tuple[Tensor, ...]
    y: Tensor
    keys: Tensor | None = None

    @classmethod
    def of(cls, expression: Expression, operands: Sequence[Tensor], y: Tensor, keys: Tensor | None = None) -> Self:
        expression, used = compacted(expression, operands)
        return cls(expression, used, y, keys if expression.is_random else None)


@dataclass(frozen=True, eq=False)
class PointwiseSum(AccumulatingOp):
    """y = expression(*operands), summed over each axis on which y's extent is 1, in an order that the shapes fix.

    If y is in the gradient buffer, the op accumulates.
    """

    writes = ("y", "overflow")
    expression: Expression
    operands: tuple[Tensor, ...]
    y: Tensor
    keys: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The N,H,W,C shape of the values before they are summed."""
        return broadcast_shape([*self.operands, self.y])


def compacted(expression: Expression, operands: Sequence[Tensor]) -> tuple[Expression, tuple[Tensor, ...]]:
    """The same computation over only the tensors that it reads, each once, in the order of their first use."""
    used = tuple(dict.fromkeys(operands[index] for index in expression.inputs))
    renamed = {variable(index): variable(used.index(operands[index])) for index in expression.inputs}
    return expression.replacing(renamed), used


def broadcast_shape(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes((1, 1, 1, 1), *(tensor.shape for tensor in tensors))
    except ValueError:
        shapes = " and ".join(dict.fromkeys(tensor.describe() for tensor in tensors))
        raise InputError(f"the shapes {shapes} do not broadcast; values are channels-last, (N, H, W, C)") from None


def emit_pointwise(graph: Graph, expression: Expression, *operands: Tensor) -> Tensor:
    """Appends a pointwise op and returns its output, which is float32 unless it reads a model's activation."""
    is_activation = not graph.loss_inputs and any(operand.dtype is DType.OPERAND for operand in operands)
    y = graph.tensor(broadcast_shape(operands), DType.OPERAND if is_activation else DType.FLOAT)
    graph.ops.append(Pointwise.of(expression, operands, y, graph.keys))
    return y


def as_activation(graph: Graph, x: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """x as an N,H,W,C activation of that shape, by default its own. It is copied only if it is not one already."""
    shape = shape or x.nhwc
    if (x.shape, x.dtype, x.space) == (shape, DType.OPERAND, MemorySpace.ARENA):
        return x
    y = graph.tensor(shape)
    graph.ops.append(Pointwise(X, (x,), y))
    return y


def _stored(expression: Expression) -> list[list[Any]]:
    """Each step as [primitive, its operands or attributes...]. A constant is text, as JSON has no infinity."""
    return [
        [primitive, *operands, *(map(repr, attributes) if primitive == "constant" else attributes)]
        for primitive, operands, attributes in expression.steps
    ]


def _parsed(stored: Any) -> Expression:
    if isinstance(stored, Expression):
        return stored
    if not isinstance(stored, list) or not 0 < len(stored) <= 2 * MAX_STEPS:
        raise ValueError(f"should be a list of up to {2 * MAX_STEPS} steps")
    parts: list[Expression] = []
    for step in stored:
        match step:
            case ["input", int(index)] if 0 <= index < MAX_OPERANDS:
                parts.append(variable(index))
            case ["constant", str(text)]:
                parts.append(expressions.constant(float(text)))
            case [str(name), *earlier] if _is_valid_step(name, earlier, len(parts)):
                parts.append(expressions.apply(name, *(parts[index] for index in earlier)))
            case _:
                raise ValueError(f"step {len(parts)} is not one that this release knows")
    return parts[-1]


def _is_valid_step(name: str, earlier: list[Any], count: int) -> bool:
    primitive = expressions.PRIMITIVES.get(name)
    in_range = all(isinstance(index, int) and 0 <= index < count for index in earlier)
    return primitive is not None and primitive.arity == len(earlier) and in_range


StoredExpression = Annotated[Expression, PlainValidator(_parsed), PlainSerializer(_stored)]


class PointwiseFunction(Function):
    kind: ClassVar[str] = "pointwise"
    takes_any_tensor: ClassVar[bool] = True
    expression: StoredExpression

    def emit(self, graph: Graph, *operands: Tensor) -> Tensor:
        if max(self.expression.inputs, default=0) >= len(operands):
            raise InputError("its expression reads an input that it does not have")
        return emit_pointwise(graph, self.expression, *operands)


class SumFunction(Function):
    """The sum or mean of an expression of one input, over its channels or its pixels. The result is float32."""

    kind: ClassVar[str] = "sum"
    takes_any_tensor: ClassVar[bool] = True
    over: Literal["channels", "pixels"]
    mean: bool = False
    expression: StoredExpression = X

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        count, height, width, channels = x.nhwc
        is_over_pixels = self.over == "pixels"
        y = graph.tensor((count, 1, 1, channels) if is_over_pixels else (count, height, width, 1), DType.FLOAT)
        terms = height * width if is_over_pixels else channels
        graph.ops.append(PointwiseSum(self.expression * (1 / terms if self.mean else 1), (x,), y))
        return y


class DropoutFunction(Function):
    """In training, zeroes each value with that probability and scales up the rest. `salt` selects its masks.

    With `by_image` it zeroes whole images, as drop path does. `ends_branch` marks one for `stochastic_depth` to set.
    """

    kind: ClassVar[str] = "dropout"
    probability: Fraction
    salt: Salt
    by_image: bool = False
    ends_branch: bool = False

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        if not graph.training or self.probability == 0:
            return x
        count, factor = graph.images.shape[0], keep(self.salt, self.probability) * (1 / (1 - self.probability))
        y = graph.tensor((count, *x.shape[1:]))
        if self.by_image:
            factors = graph.tensor((count, 1, 1, 1), DType.FLOAT)
            graph.ops += Pointwise(factor, (), factors, graph.keys), Pointwise(X * variable(1), (x, factors), y)
        else:
            graph.ops.append(Pointwise(X * factor, (x,), y, graph.keys))
        return y


def activation_backward(tape: Tape, activation: Activation, saved: Tensor, dy: Tensor) -> Tensor:
    """The gradient of an activation's input. `saved` is that input, or for a leaky ReLU perhaps its output."""
    if activation == LINEAR:
        return dy
    dz = dy.like(f"d({saved.name})")
    tape.append(Pointwise.of(X * activation.slope(variable(1)), (dy, saved), dz))
    return dz


@backward.register
def _pointwise_backward(op: Pointwise, tape: Tape, dy: Tensor) -> None:
    activation, expression = split_activation(op.expression)
    if activation.slopes:  # the output gives the mask, so the inputs need not be kept for it
        dy = activation_backward(tape, activation, op.y, dy)
    else:
        expression = op.expression
    _contribute_partials(tape, expression, op.operands, dy, op.keys)


@backward.register
def _sum_backward(op: PointwiseSum, tape: Tape, dy: Tensor) -> None:
    _contribute_partials(tape, op.expression, op.operands, dy, op.keys)


def _contribute_partials(
    tape: Tape, expression: Expression, operands: tuple[Tensor, ...], dy: Tensor, keys: Tensor | None
) -> None:
    for index, operand in enumerate(operands):
        if partial := derivative(expression, index):
            tape.contribute(operand, variable(len(operands)) * partial, (*operands, dy), keys)


_ONNX_NAMES = {
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
}
_ONNX_COMPARISONS = {"greater": "Greater", "greater_equal": "GreaterOrEqual", "equal": "Equal"}
_ONNX_FLOAT, _ONNX_BOOL = 1, 9


def _expression_to_onnx(expression: Expression, operands: tuple[Tensor, ...], node: OnnxBuilder) -> str:
    def translate(step: Step, inputs: list[str]) -> str:
        if step.primitive == "input":
            return node.name_of(operands[step.attributes[0]])
        if step.primitive == "constant":
            return node.name_of(step.attributes[0])
        if step.primitive == "where":
            return node("Where", node("Cast", inputs[0], to=_ONNX_BOOL), *inputs[1:])
        if step.primitive in _ONNX_COMPARISONS:
            return node("Cast", node(_ONNX_COMPARISONS[step.primitive], *inputs), to=_ONNX_FLOAT)
        return node(_ONNX_NAMES.get(step.primitive, step.primitive.capitalize()), *inputs)

    activation, inner = split_activation(expression)
    if activation == LINEAR or not activation.slopes:
        return expression.fold(translate)
    # Runtimes fuse these two into the convolution before them.
    (above, below), x = activation.slopes, inner.fold(translate)
    return node.scaled(node("LeakyRelu", x, alpha=below / above) if below else node("Relu", x), above)


@to_onnx.register
def _pointwise_to_onnx(op: Pointwise, node: OnnxBuilder) -> None:
    value = _expression_to_onnx(op.expression, op.operands, node)
    is_whole = op.operands and broadcast_shape(op.operands) == op.y.nhwc
    node.values[op.y] = value if is_whole else node.expanded(value, op.y)


@to_onnx.register
def _sum_to_onnx(op: PointwiseSum, node: OnnxBuilder) -> None:
    axes = [onnx_axis for axis, onnx_axis in ((1, 2), (2, 3), (3, 1)) if op.y.shape[axis] < op.shape[axis]]
    value = _expression_to_onnx(op.expression, op.operands, node)
    node.values[op.y] = node("ReduceSum", value, node.integers(axes), noop_with_empty_axes=1)
