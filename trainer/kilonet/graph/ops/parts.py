"""Parts that fusion folds into the ops of several families, as prologues and epilogues."""

from dataclasses import dataclass

from kilonet.graph.activations import Activation
from kilonet.graph.expressions import Expression, constant
from kilonet.graph.ops.base import Op
from kilonet.graph.ops.pointwise import PointwiseSum
from kilonet.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Normalization(Op):
    """A prologue that recomputes a BatchNorm's output, which is then never stored. The result is bitwise identical."""

    writes = ()
    moments: Tensor
    scale: Tensor
    bias: Tensor
    activation: Activation


@dataclass(frozen=True, eq=False)
class ActivationGradient(Op):
    """A part that multiplies dy by slope(z), where z is the input of an activation.

    z comes from one of three places. It is read from `saved`, or recomputed by applying `norm` without its activation
    to the batch norm's x. For a leaky ReLU only its sign counts, so `saved` may be the activation's output, or z may be
    taken as 1 or -1 by the bits of `signs`.
    """

    writes = ()
    slope: Expression
    saved: Tensor | None = None
    norm: Normalization | None = None
    signs: Tensor | None = None


NO_ACTIVATION = ActivationGradient(constant(1))


@dataclass(frozen=True, eq=False)
class Epilogue(Op):
    """Pointwise ops on an op's result v, which is then never stored as it is. They are not random.

    Each expression takes v and then the operands, which broadcast, though never along only one of the two sides. The
    first gives what the op stores in place of v, and the others give the `copies`, which have its shape. Each of
    those tensors may be an operand or float32. v is first rounded to an operand if the op is a convolution.

    In backward, `channel_sum` is a parameter's gradient, such as a layer scale's, that reads one of those tensors.
    """

    writes = ("copies",)
    expressions: tuple[Expression, ...]
    operands: tuple[Tensor, ...]
    copies: tuple[Tensor, ...] = ()
    channel_sum: PointwiseSum | None = None
