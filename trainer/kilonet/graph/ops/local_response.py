"""Local response normalisation (Krizhevsky et al. 2012)."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field

from kilonet.config.section import Count, NonNegative, Positive
from kilonet.graph.function import Function
from kilonet.graph.graph import Graph
from kilonet.graph.onnx import OnnxBuilder, to_onnx
from kilonet.graph.ops.base import Op, Tape, backward
from kilonet.graph.tensor import Tensor

ResponseSize = Annotated[Count, Field(le=255)]


class ResponseNorm(NamedTuple):
    """y[c] = x[c] * (kappa + alpha * S)^-beta, where S sums x² over channels c - before to c + after."""

    before: int
    after: int
    alpha: float
    beta: float
    kappa: float


@dataclass(frozen=True, eq=False)
class LocalResponse(Op):
    x: Tensor
    y: Tensor
    norm: ResponseNorm


@dataclass(frozen=True, eq=False)
class LocalResponseBackward(Op):
    writes = ("dx",)
    x: Tensor
    dy: Tensor
    dx: Tensor
    norm: ResponseNorm


class LocalResponseFunction(Function):
    kind: ClassVar[str] = "local_response"
    size: ResponseSize
    alpha: NonNegative
    beta: NonNegative
    kappa: Positive

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        y, norm = (
            graph.tensor(x.shape),
            ResponseNorm((self.size - 1) // 2, self.size // 2, self.alpha, self.beta, self.kappa),
        )
        graph.ops.append(LocalResponse(x, y, norm))
        return y


@backward.register
def _response_backward(op: LocalResponse, tape: Tape, dy: Tensor) -> None:
    tape.append(LocalResponseBackward(op.x, dy, tape.output_for(op.x), op.norm))


@to_onnx.register
def _response_to_onnx(op: LocalResponse, node: OnnxBuilder) -> None:
    """Builds the norm from a pool, because onnxruntime takes ONNX's LRN only with an odd size."""
    (before, after, alpha, beta, kappa), (_, height, width, channels) = op.norm, op.x.shape
    squares = node.padded(node.reshape(node("Mul", op.x, op.x), 1, channels, height * width), 2, before, after)
    size = before + 1 + after
    means = node.reshape(node("AveragePool", squares, kernel_shape=[size, 1]), channels, height, width)
    node.values[op.y] = node("Mul", op.x, node("Pow", node("Add", node.scaled(means, alpha * size), kappa), -beta))
