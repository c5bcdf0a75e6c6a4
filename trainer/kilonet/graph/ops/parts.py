"""Parts that fusion folds into the ops of several families, as prologues and epilogues."""

from dataclasses import dataclass

from kilonet.graph.ops.activation import LINEAR, Slopes
from kilonet.graph.ops.base import Op
from kilonet.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Normalization(Op):
    """A prologue that recomputes a BatchNorm's output, which is then never stored. The result is bitwise identical."""

    writes = ()
    moments: Tensor
    scale: Tensor
    bias: Tensor
    slopes: Slopes


@dataclass(frozen=True, eq=False)
class Gate(Op):
    """The activation mask: a part that multiplies dy by the activation's slope.

    It finds y's signs in y itself, in the bits of `signs`, or by normalising x again.
    """

    writes = ()
    slopes: Slopes
    y: Tensor | None = None
    signs: Tensor | None = None
    norm: Normalization | None = None


OPEN = Gate(LINEAR)  # no mask
