"""Makes the sums 64-bit fixed point. Integer addition is associative, so no order of adding them changes a bit."""

from dataclasses import replace

from kilonet.graph.ops import AccumulatingOp, Op
from kilonet.graph.parameters import OVERFLOW
from kilonet.graph.tensor import DType, MemorySpace

# With every addend under its share of this, no sum can wrap round.
_RANGE = 2.0**62


def with_fixed_point(op: Op, micro_batches: int) -> Op:
    if not isinstance(op, AccumulatingOp):
        return op
    fixed = {
        role: replace(tensor, dtype=DType.FIXED)
        for role, tensor in op.tensors().items()
        if tensor.space is MemorySpace.GRADIENTS
    }
    return replace(op, **fixed, overflow=OVERFLOW, limit=_RANGE / micro_batches)
