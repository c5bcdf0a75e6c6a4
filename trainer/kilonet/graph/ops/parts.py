"""Parts that fusion folds into the ops of several families."""

from dataclasses import dataclass

from kilonet.graph.ops.activation import LINEAR, Slopes
from kilonet.graph.ops.base import Op
from kilonet.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Normalization(Op):
    """A part that stands for a BatchNorm whose output is not stored. It gives the very bits that would have been."""

    writes = ()
    moments: Tensor
    scale: Tensor
    bias: Tensor
    slopes: Slopes


@dataclass(frozen=True, eq=False)
class Gate(Op):
    """A part that takes dy back through the slopes. It finds y's signs in y, in bits, or by normalising x again."""

    writes = ()
    slopes: Slopes
    y: Tensor | None = None
    signs: Tensor | None = None
    norm: Normalization | None = None


OPEN = Gate(LINEAR)
