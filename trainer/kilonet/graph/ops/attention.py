"""Multi-head self-attention (Vaswani et al. 2017), between the projections that come before and after it.

`qkv` has each token's queries, keys and values side by side, each as `heads` runs of channels, as timm's `qkv` layer
gives them. All the pixels of an image are its tokens. No backend stores the matrix of scores.
"""

from dataclasses import dataclass
from typing import ClassVar

from kilonet.config.section import Count
from kilonet.errors import InputError
from kilonet.graph.function import Function
from kilonet.graph.graph import Graph
from kilonet.graph.onnx import OnnxBuilder, to_onnx
from kilonet.graph.ops.base import Op, Tape, backward
from kilonet.graph.tensor import DType, Tensor

# A GPU's warp keeps a head's sums in registers.
MAX_HEAD_WIDTH = 128


@dataclass(frozen=True, eq=False)
class AttentionOp(Op):
    """What the two directions share. The scores are s = scale * q kᵀ, for each image and head."""

    qkv: Tensor
    y: Tensor
    log_sum_exp: Tensor  # of each query's scores, as (N, heads, tokens) in float32
    heads: int

    @property
    def tokens(self) -> int:
        return self.y.shape[1] * self.y.shape[2]

    @property
    def head_width(self) -> int:
        return self.y.channels // self.heads

    @property
    def scale(self) -> float:
        return float(self.head_width**-0.5)

    @property
    def product_flops(self) -> int:
        """The FLOPs of one product of the scores' size, such as q kᵀ, over all images and heads."""
        return 2 * self.y.pixels * self.tokens * self.y.channels


@dataclass(frozen=True, eq=False)
class Attention(AttentionOp):
    """y = softmax(s) v."""

    writes = ("y", "log_sum_exp")


@dataclass(frozen=True, eq=False)
class AttentionBackward(AttentionOp):
    """dv = pᵀ dy, dq = scale * ds k and dk = scale * dsᵀ q, laid out as in `qkv`.

    p = exp(s - log_sum_exp) is computed again, and ds = p * (dy vᵀ - the sum of dy * y over the head's channels).
    """

    writes = ("dqkv",)
    dy: Tensor
    dqkv: Tensor


class AttentionFunction(Function):
    kind: ClassVar[str] = "attention"
    heads: Count

    def emit(self, graph: Graph, qkv: Tensor) -> Tensor:
        count, rows, columns, channels = qkv.shape
        head_width, remainder = divmod(channels, 3 * self.heads)
        if remainder:
            raise InputError(f"{channels} channels do not divide into queries, keys and values for {self.heads} heads")
        if head_width > MAX_HEAD_WIDTH:
            raise InputError(f"its heads have {head_width} channels, and the limit is {MAX_HEAD_WIDTH}; use more heads")
        y = graph.tensor((count, rows, columns, channels // 3))
        sums = Tensor(f"{graph.module}.log_sum_exp", (count, self.heads, rows * columns), DType.FLOAT, channel_axes=())
        graph.ops.append(Attention(qkv, y, sums, self.heads))
        return y


@backward.register
def _attention_backward(op: Attention, tape: Tape, dy: Tensor) -> None:
    tape.append(AttentionBackward(op.qkv, op.y, op.log_sum_exp, op.heads, dy, tape.output_for(op.qkv)))


@to_onnx.register
def _attention_to_onnx(op: Attention, node: OnnxBuilder) -> None:
    """Values are N,C,H,W here, so q, k and v come out transposed, as (N, heads, channels, tokens)."""
    heads, (_, rows, columns, channels) = op.heads, op.y.shape
    all_heads = node.reshape(op.qkv, 3 * heads, op.head_width, op.tokens)
    q, k, v = (node.sliced(all_heads, 1, slice(part * heads, (part + 1) * heads)) for part in range(3))
    scores = node("MatMul", node("Transpose", k, perm=[0, 1, 3, 2]), node.scaled(q, op.scale))
    node.values[op.y] = node.reshape(node("MatMul", v, node("Softmax", scores, axis=2)), channels, rows, columns)
