"""Makes the sums 64-bit fixed point. Integer addition is associative, so no order of adding them changes a bit."""

from dataclasses import replace

from kilonet.graph.ops import Op, Summing
from kilonet.graph.parameters import OVERFLOW
from kilonet.graph.tensor import Element, Home

# With every addend under its share of this, no sum can wrap round.
_RANGE = 2.0**62


def with_exact_sums(op: Op, micro_batches: int) -> Op:
    if not isinstance(op, Summing):
        return op
    fixed = {
        role: replace(tensor, element=Element.FIXED)
        for role, tensor in op.tensors().items()
        if tensor.home is Home.SUMS
    }
    return replace(op, **fixed, overflow=OVERFLOW, limit=_RANGE / micro_batches)
