"""Pixels to tokens and back. Tokens are the columns of an image with one row, so no value changes its place."""

from dataclasses import dataclass
from typing import ClassVar

from kilonet.errors import InputError
from kilonet.graph.function import Function
from kilonet.graph.graph import Graph
from kilonet.graph.onnx import OnnxBuilder, to_onnx
from kilonet.graph.ops.base import Op, Tape, backward
from kilonet.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Reshape(Op):
    """y = x, with another height and width. It is a copy, as no output shares memory with an input."""

    x: Tensor
    y: Tensor


def _reshaped(graph: Graph, x: Tensor, height: int, width: int) -> Tensor:
    shape = x.shape[0], height, width, x.channels
    if shape == x.shape:
        return x
    y = graph.tensor(shape)
    graph.ops.append(Reshape(x, y))
    return y


class ToTokensFunction(Function):
    """N,H,W,C to N,1,H*W,C."""

    kind: ClassVar[str] = "to_tokens"

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        return _reshaped(graph, x, 1, x.shape[1] * x.shape[2])


class ToPixelsFunction(Function):
    """Tokens to an image with the height and width of `like`."""

    kind: ClassVar[str] = "to_pixels"

    def emit(self, graph: Graph, tokens: Tensor, like: Tensor) -> Tensor:
        count, (_, height, width, _) = tokens.shape[1] * tokens.shape[2], like.shape
        if count != height * width:
            raise InputError(
                f"{tokens.describe()} has {count} tokens, but {like.describe()} has {height * width} pixels"
            )
        return _reshaped(graph, tokens, height, width)


@backward.register
def _reshape_backward(op: Reshape, tape: Tape, dy: Tensor) -> None:
    tape.append(Reshape(dy, tape.output_for(op.x)))


@to_onnx.register
def _reshape_to_onnx(op: Reshape, node: OnnxBuilder) -> None:
    _, height, width, channels = op.y.shape
    node.values[op.y] = node.reshape(op.x, channels, height, width)
