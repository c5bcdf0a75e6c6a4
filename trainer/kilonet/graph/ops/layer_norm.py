"""Layer norm over each pixel's channels (Ba et al. 2016)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kilonet.config.section import NonNegative
from kilonet.graph.function import Function
from kilonet.graph.graph import Graph, ParameterSpec
from kilonet.graph.onnx import OnnxBuilder, to_onnx
from kilonet.graph.ops.base import AccumulatingOp, Op, Tape, backward
from kilonet.graph.ops.parts import Epilogue
from kilonet.graph.ops.pointwise import Pointwise
from kilonet.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class LayerNorm(Op):
    """y = xhat * scale + bias, where xhat = (x - mean) / sqrt(variance + epsilon) over each pixel's channels.

    x may be float32. With a `residual`, the op first computes that, whose output is x. Its operands broadcast as an
    `Epilogue`'s do.
    """

    x: Tensor
    scale: Tensor | None
    bias: Tensor | None
    y: Tensor
    epsilon: float
    residual: Pointwise | None = None


@dataclass(frozen=True, eq=False)
class LayerNormBackward(AccumulatingOp):
    """dx = (g - mean(g) - xhat * mean(g * xhat)) / sqrt(variance + epsilon), with g = dy * scale.

    Over the pixels, dscale += sum(dy * xhat) and dbias += sum(dy). It computes the mean and the variance again, which
    costs little once a pixel has been read.
    """

    writes = ("dx", "dscale", "dbias", "overflow")
    x: Tensor
    dy: Tensor
    scale: Tensor | None
    dx: Tensor | None
    dscale: Tensor | None
    dbias: Tensor | None
    epsilon: float
    epilogue: Epilogue | None = None  # on dx


class LayerNormFunction(Function):
    kind: ClassVar[str] = "layer_norm"
    scale: ParameterSpec | None
    bias: ParameterSpec | None
    epsilon: NonNegative

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        scale, bias = (graph.declare(spec, (x.channels,)) if spec else None for spec in (self.scale, self.bias))
        y = graph.tensor(x.shape)
        graph.ops.append(LayerNorm(x, scale, bias, y, self.epsilon))
        return y


@backward.register
def _layer_norm_backward(op: LayerNorm, tape: Tape, dy: Tensor) -> None:
    dx, dscale, dbias = map(tape.optional_output_for, (op.x, op.scale, op.bias))
    tape.append(LayerNormBackward(op.x, dy, op.scale, dx, dscale, dbias, op.epsilon))


@to_onnx.register
def _layer_norm_to_onnx(op: LayerNorm, node: OnnxBuilder) -> None:
    """ONNX normalises the last axis, and needs a scale."""
    scale = node.vector(op.scale) if op.scale else np.ones(op.x.channels)
    bias = [node.vector(op.bias)] if op.bias else []
    y = node("LayerNormalization", node("Transpose", op.x, perm=[0, 2, 3, 1]), scale, *bias, epsilon=op.epsilon)
    node.values[op.y] = node("Transpose", y, perm=[0, 3, 1, 2])
