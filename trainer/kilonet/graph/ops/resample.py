"""Resamples position embeddings to another grid, as timm's `resample_abs_pos_embed`: bicubic, with antialiasing."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from kilonet.config.section import Count, Integer
from kilonet.errors import InputError
from kilonet.graph.activations import X
from kilonet.graph.function import Function
from kilonet.graph.graph import Graph
from kilonet.graph.onnx import OnnxBuilder, to_onnx
from kilonet.graph.ops.base import Op, Tape, backward
from kilonet.graph.tensor import DType, HostArray, Tensor


@dataclass(frozen=True, eq=False)
class Resample(Op):
    """y = x, resampled from the `source` grid to the `target` grid. Both are float32 tokens, without a batch.

    The first `prefix` tokens are copied. With `transposed` it applies the transpose of that linear map, so x is on the
    target grid and y on the source grid.
    """

    x: Tensor
    y: Tensor
    prefix: int
    source: tuple[int, int]
    target: tuple[int, int]
    transposed: bool = False

    def matrices(self) -> list[HostArray]:
        """For the rows and then the columns, the matrix that takes x's positions to y's."""
        matrices = map(bicubic_matrix, self.source, self.target)
        return [matrix.T if self.transposed else matrix for matrix in matrices]


def bicubic_matrix(source: int, target: int) -> HostArray:
    """Keys's cubic with a = -0.5, stretched when it shrinks an axis. Each row is scaled to sum to 1."""
    step = source / target
    centres = (np.arange(target)[:, None] + 0.5) * step
    distance = np.abs(np.arange(source) + 0.5 - centres) / max(step, 1)
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = -0.5 * (distance - 1) * (distance - 2) ** 2
    weights: HostArray = np.select([distance < 1, distance < 2], [near, far])
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


class ResampleFunction(Function):
    """Fits an embedding of `prefix` tokens and a `grid` of rows by columns to the height and width of `like`."""

    kind: ClassVar[str] = "resample"
    takes_any_tensor: ClassVar[bool] = True
    grid: tuple[Count, Count]
    prefix: Annotated[Integer, Field(ge=0, le=2**30)] = 0

    def emit(self, graph: Graph, embedding: Tensor, like: Tensor) -> Tensor:
        (rows, columns), (_, height, width, _) = self.grid, like.nhwc
        tokens = self.prefix + rows * columns
        if embedding.nhwc[:3] != (1, 1, tokens):
            raise InputError(
                f"a grid of {rows} x {columns} with a prefix of {self.prefix} needs an embedding of shape "
                f"(1, {tokens}, C), but gets {embedding.describe()}"
            )
        if embedding.dtype is not DType.FLOAT:
            raise InputError(
                f"the embedding {embedding.describe()} must be a parameter, or a pointwise expression of parameters"
            )
        if (height, width) == self.grid:
            return embedding
        y = graph.tensor((1, 1, self.prefix + height * width, embedding.channels), DType.FLOAT)
        graph.ops.append(Resample(embedding, y, self.prefix, self.grid, (height, width)))
        return y


@backward.register
def _resample_backward(op: Resample, tape: Tape, dy: Tensor) -> None:
    dx = op.x.like(f"d({op.x.name})")
    tape.append(replace(op, x=dy, y=dx, transposed=True))
    tape.contribute(op.x, X, [dx])


@to_onnx.register
def _resample_to_onnx(op: Resample, node: OnnxBuilder) -> None:
    """Multiplies by the matrices, because Resize has no antialiasing in opset 17."""
    (by_rows, by_columns), (_, _, tokens, channels) = op.matrices(), op.x.nhwc
    grid = node.reshape(node.sliced(op.x, 3, slice(op.prefix, tokens)), channels, *op.source)
    y = node.reshape(node("MatMul", node("MatMul", by_rows, grid), by_columns.T), channels, 1, op.y.pixels - op.prefix)
    node.values[op.y] = node("Concat", node.sliced(op.x, 3, slice(0, op.prefix)), y, axis=3) if op.prefix else y
