"""Group norm (Wu and He 2018). A group is a run of channels, over all the pixels of one image."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kilonet.config.section import Count, NonNegative
from kilonet.errors import InputError
from kilonet.graph.function import Function
from kilonet.graph.graph import Graph, ParameterSpec
from kilonet.graph.onnx import OnnxBuilder, to_onnx
from kilonet.graph.ops.base import AccumulatingOp, Op, Tape, backward
from kilonet.graph.tensor import DType, Tensor


@dataclass(frozen=True, eq=False)
class GroupNorm(Op):
    """y = xhat * scale + bias, where xhat = (x - mean) * inverse_std over each group.

    `moments` is N,2,C: for each channel, its group's mean and 1 / sqrt(variance + epsilon).
    """

    writes = ("y", "moments")
    x: Tensor
    scale: Tensor | None
    bias: Tensor | None
    y: Tensor
    moments: Tensor
    groups: int
    epsilon: float


@dataclass(frozen=True, eq=False)
class GroupNormBackward(AccumulatingOp):
    """dx = inverse_std * (g - mean(g) - xhat * mean(g * xhat)), with g = dy * scale.

    `means` is a workspace for those two means, shaped as `moments`. Over the images and pixels,
    dscale += sum(dy * xhat) and dbias += sum(dy).
    """

    writes = ("means", "dx", "dscale", "dbias", "overflow")
    x: Tensor
    dy: Tensor
    scale: Tensor | None
    moments: Tensor
    means: Tensor
    dx: Tensor
    dscale: Tensor | None
    dbias: Tensor | None
    groups: int


class GroupNormFunction(Function):
    kind: ClassVar[str] = "group_norm"
    groups: Count
    scale: ParameterSpec | None
    bias: ParameterSpec | None
    epsilon: NonNegative

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        if x.channels % self.groups:
            raise InputError(f"cannot divide the {x.channels} channels of {x.describe()} into {self.groups} groups")
        scale, bias = (graph.declare(spec, (x.channels,)) if spec else None for spec in (self.scale, self.bias))
        y, moments = graph.tensor(x.shape), Tensor(f"{graph.module}.moments", (x.shape[0], 2, x.channels), DType.FLOAT)
        graph.ops.append(GroupNorm(x, scale, bias, y, moments, self.groups, self.epsilon))
        return y


@backward.register
def _group_norm_backward(op: GroupNorm, tape: Tape, dy: Tensor) -> None:
    means, dx = op.moments.like(f"d({op.moments.name})"), tape.output_for(op.x)
    dscale, dbias = map(tape.optional_output_for, (op.scale, op.bias))
    tape.append(GroupNormBackward(op.x, dy, op.scale, op.moments, means, dx, dscale, dbias, op.groups))


@to_onnx.register
def _group_norm_to_onnx(op: GroupNorm, node: OnnxBuilder) -> None:
    """Opset 17 has no group norm, so each group becomes one channel of an instance norm."""
    _, height, width, channels = op.x.shape
    groups = node.reshape(op.x, op.groups, channels // op.groups * height * width)
    xhat = node("InstanceNormalization", groups, np.ones(op.groups), np.zeros(op.groups), epsilon=op.epsilon)
    y = node.reshape(xhat, channels, height, width)
    y = node("Mul", y, op.scale) if op.scale else y
    node.values[op.y] = node("Add", y, op.bias) if op.bias else y
