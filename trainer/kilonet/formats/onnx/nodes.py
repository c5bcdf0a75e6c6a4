"""Translates each forward op into ONNX nodes, on N,C,H,W tensors."""

from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from kilonet.graph import ops
from kilonet.graph.ops import Curve, Op
from kilonet.graph.tensor import HostArray, Tensor

Operand = Tensor | str | float | HostArray


@dataclass
class Builder:
    """Collects the nodes and constants of an ONNX graph. `values` has the ONNX name of each translated tensor."""

    weights: dict[str, HostArray]
    values: dict[Tensor, str]
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: dict[str, onnx.TensorProto] = field(default_factory=dict)
    statistics: dict[Tensor, ops.RunningMoments] = field(default_factory=dict)

    def __call__(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        """Adds a node, and returns the name of its output."""
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, list(map(self._name_of, operands)), [name], name, **attributes))
        return name

    def integers(self, values: ArrayLike) -> str:
        return self._constant(np.array(values, np.int64))

    def reshape(self, x: Operand, *shape: int) -> str:
        """Reshapes each image to `shape`, and keeps the batch dimension."""
        return self("Reshape", x, self.integers([-1, *shape]))

    def scaled(self, x: Operand, factor: float) -> str:
        return self._name_of(x) if factor == 1 else self("Mul", x, factor)

    def padded(self, x: Operand, axis: int, before: int, after: int) -> str:
        pads = [0] * 8
        pads[axis], pads[4 + axis] = before, after
        return self("Pad", x, self.integers(pads)) if before or after else self._name_of(x)

    def sliced(self, x: Operand, axis: int, part: slice) -> str:
        return self("Slice", x, *(self.integers([value]) for value in (part.start, part.stop, axis, part.step or 1)))

    def _name_of(self, operand: Operand) -> str:
        if isinstance(operand, Tensor):
            return self.values.get(operand) or self._constant(np.float32(self.weights[operand.name]), operand.name)
        return operand if isinstance(operand, str) else self._constant(np.array(operand, np.float32))

    def _constant(self, values: Any, name: str = "") -> str:
        name = name or f"constant_{len(self.constants)}"
        self.constants[name] = numpy_helper.from_array(values, name)
        return name


@singledispatch
def translate(op: Op, node: Builder) -> None:
    """Adds the nodes that compute an op's output. Each type of op registers its own function."""
    raise TypeError(f"the ONNX export has no {type(op).__name__}")


@translate.register
def _input(op: ops.NormalizeImages, node: Builder) -> None:
    node.values[op.y] = node.values[op.x]


@translate.register
def _conv(op: ops.Conv, node: Builder) -> None:
    bias, (stride, pad, groups) = [op.bias] if op.bias else [], op.shape
    if node.weights[op.weight.name].ndim == 2:
        output = node("Gemm", node("Flatten", op.x), op.weight, *bias, transB=1)
        node.values[op.y] = node.reshape(output, op.y.channels, 1, 1)
    else:
        window = {"kernel_shape": op.weight.shape[1:3], "strides": [stride] * 2, "pads": [pad] * 4}
        node.values[op.y] = node("Conv", op.x, op.weight, *bias, group=groups, **window)


@translate.register
def _blur(op: ops.Blur, node: Builder) -> None:
    node.values[op.y] = node("Conv", op.x, ops.blur_weights(op.x.channels), group=op.x.channels, pads=[1] * 4)


@translate.register
def _moments(op: ops.RunningMoments, node: Builder) -> None:
    node.statistics[op.moments] = op


@translate.register
def _batch_norm(op: ops.BatchNorm, node: Builder) -> None:
    running = node.statistics[op.moments]
    node.values[op.y] = node(
        "BatchNormalization", op.x, op.scale, op.bias, running.mean, running.variance, epsilon=running.epsilon
    )


@translate.register
def _add(op: ops.Add, node: Builder) -> None:
    node.values[op.y] = node("Add", op.x, op.other)


@translate.register
def _scale_channels(op: ops.ScaleChannels, node: Builder) -> None:
    node.values[op.y] = node("Mul", op.x, op.factors)


@translate.register
def _activate(op: ops.Activate, node: Builder) -> None:
    above, below = op.slopes
    node.values[op.y] = node.scaled(
        node("LeakyRelu", op.x, alpha=below / above) if below else node("Relu", op.x), above
    )


@translate.register
def _bend(op: ops.Bend, node: Builder) -> None:
    node.values[op.y] = _curve(op.function, op.x, node)


def _curve(function: Curve | ops.Bends, x: Tensor, node: Builder) -> str:
    match function:
        case ops.Bends(low, high, inner, outer, offset):
            inside = node.scaled(node("Clip", x, low, high), inner - outer)
            y = node("Add", inside, node.scaled(x, outer)) if outer else inside
            return node("Add", y, offset) if offset else y
        case Curve.LOGISTIC:
            return node("Sigmoid", x)
        case Curve.TANH:
            return node("Tanh", x)
        case Curve.LOGGY:
            return node("Tanh", node.scaled(x, 0.5))
        case Curve.ELU:
            return node("Elu", x)
        case Curve.SELU:
            return node("Selu", x, alpha=ops.SELU_ALPHA, gamma=ops.SELU_SCALE)
        case Curve.STAIR:
            level = node("Floor", node.scaled(x, 0.5))
            return node("Add", level, node("Relu", node("Sub", node("Sub", x, node.scaled(level, 2)), 1)))
        case Curve.SWISH:
            return node("Mul", x, node("Sigmoid", x))
        case Curve.MISH:
            return node("Mul", x, node("Tanh", node("Softplus", x)))


@translate.register
def _max_pool(op: ops.MaxPool, node: Builder) -> None:
    stride, size, _, pad = op.window
    after = [max((op.y.shape[axis] - 1) * stride + size - pad - op.x.shape[axis], 0) for axis in (1, 2)]
    node.values[op.y] = node("MaxPool", op.x, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[pad, pad, *after])


@translate.register
def _average_pool(op: ops.AvgPool, node: Builder) -> None:
    if op.rows == op.columns and op.rows.divisor == 1 and (op.y.pixels > 1 or op.rows.pad):
        stride, size, _, pad = op.rows
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        node.values[op.y] = node("AveragePool", op.x, count_include_pad=1, **window)
    elif (op.rows.span, op.columns.span) == op.x.shape[1:3] and op.y.pixels == 1:
        node.values[op.y] = node("GlobalAveragePool", op.x)
    else:
        # ONNX has no adaptive pooling, but along each axis it is a multiplication by a matrix of weights.
        row_weights, column_weights = (
            _averaging_matrix(axis_window, op.x.shape[i], op.y.shape[i])
            for i, axis_window in ((1, op.rows), (2, op.columns))
        )
        node.values[op.y] = node("MatMul", node("MatMul", row_weights, op.x), column_weights.T)


def _averaging_matrix(window: ops.Window, inputs: int, outputs: int) -> HostArray:
    """The (outputs, inputs) matrix that averages each window along one axis."""
    starts, positions = np.arange(outputs)[:, None] * window.step, np.arange(inputs)
    first, end = starts // window.divisor, (starts + window.span) // window.divisor
    return np.asarray(((positions >= first) & (positions < end)) / (end - first))


@translate.register
def _local_response(op: ops.LocalResponse, node: Builder) -> None:
    """Builds the norm from a pool, because onnxruntime takes ONNX's LRN only with an odd size."""
    (before, after, alpha, beta, kappa), (_, height, width, channels) = op.norm, op.x.shape
    squares = node.padded(node.reshape(node("Mul", op.x, op.x), 1, channels, height * width), 2, before, after)
    size = before + 1 + after
    means = node.reshape(node("AveragePool", squares, kernel_shape=[size, 1]), channels, height, width)
    node.values[op.y] = node("Mul", op.x, node("Pow", node("Add", node.scaled(means, alpha * size), kappa), -beta))


@translate.register
def _copy_slice(op: ops.CopySlice, node: Builder) -> None:
    channels = op.region.channels
    if op.base is None or op.base.channels < op.y.channels:  # a route
        part = node.values[op.x] if channels.length == op.x.channels else node.sliced(op.x, 1, channels.in_x)
        node.values[op.y] = node("Concat", op.base, part, axis=1) if op.base else part
        return
    y = node("Add", op.base, node.scaled(_copied_region(op.x, op.y, op.region, node), op.scale))
    if op.base_scale != 1:
        region = ops.Region(*(span.within_y() for span in op.region))
        y = node("Add", y, node.scaled(_copied_region(op.base, op.y, region, node), op.base_scale - 1))
    node.values[op.y] = y


def _copied_region(x: Tensor, y: Tensor, region: ops.Region, node: Builder) -> str:
    """The region of x at its position in a tensor of y's shape, with zeros elsewhere."""
    value = node.values[x]
    for axis, span, x_extent, y_extent in zip((2, 3, 1), region, x.shape[1:], y.shape[1:], strict=True):
        if span.length < x_extent:
            value = node.sliced(value, axis, span.in_x)
        if span.y_step == 1:
            value = node.padded(value, axis, span.y_start, y_extent - span.y_start - span.length)
        else:
            sources = np.full(y_extent, span.length)
            sources[span.in_y] = np.arange(span.length)
            value = node("Gather", node.padded(value, axis, 0, 1), node.integers(sources), axis=axis)
    return value


@translate.register
def _crop(op: ops.Crop, node: Builder) -> None:
    value = node.values[op.x]
    for axis in (1, 2):
        start = (op.x.shape[axis] - op.y.shape[axis]) // 2
        value = node.sliced(value, axis + 1, slice(start, start + op.y.shape[axis]))
    node.values[op.y] = node("Add", node.scaled(value, op.scale), op.shift)


@translate.register
def _flatten(op: ops.Flatten, node: Builder) -> None:
    node.values[op.y] = node.reshape(op.x, op.y.channels, 1, 1)


@translate.register
def _softmax_scores(op: ops.SoftmaxCrossEntropy, node: Builder) -> None:
    logits = node.reshape(node.scaled(op.x, 1 / op.temperature), op.groups, op.x.channels // op.groups)
    node.values[op.scores] = node("Flatten", node("Softmax", logits, axis=-1))


@translate.register
def _raw_scores(op: ops.SquaredError, node: Builder) -> None:
    node.values[op.scores] = node("Flatten", op.x)


@translate.register
def _label_rank(op: ops.LabelRank, node: Builder) -> None:
    """Adds nothing, as an exported graph has no labels."""
