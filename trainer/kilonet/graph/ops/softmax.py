"""Softmax and log softmax over each pixel's channels."""

from dataclasses import dataclass
from typing import ClassVar

from kilonet.graph.function import Function
from kilonet.graph.graph import Graph
from kilonet.graph.onnx import OnnxBuilder, to_onnx
from kilonet.graph.ops.base import Op, Tape, backward
from kilonet.graph.ops.pointwise import as_activation
from kilonet.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Softmax(Op):
    """y = exp(x) / sum(exp(x)), or with `log` its logarithm."""

    x: Tensor
    y: Tensor
    log: bool


@dataclass(frozen=True, eq=False)
class SoftmaxBackward(Op):
    """dx = y * (dy - sum(dy * y)), or with `log`, dx = dy - exp(y) * sum(dy)."""

    writes = ("dx",)
    y: Tensor
    dy: Tensor
    dx: Tensor
    log: bool


class SoftmaxFunction(Function):
    kind: ClassVar[str] = "softmax"
    takes_any_tensor: ClassVar[bool] = True
    log: bool = False

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        x = x if graph.loss_inputs else as_activation(graph, x)  # a loss stays in float32
        y = graph.tensor(x.shape, x.dtype)
        graph.ops.append(Softmax(x, y, self.log))
        return y


@backward.register
def _softmax_backward(op: Softmax, tape: Tape, dy: Tensor) -> None:
    tape.append(SoftmaxBackward(op.y, dy, tape.output_for(op.x), op.log))


@to_onnx.register
def _softmax_to_onnx(op: Softmax, node: OnnxBuilder) -> None:
    node.values[op.y] = node("LogSoftmax" if op.log else "Softmax", op.x, axis=1)
