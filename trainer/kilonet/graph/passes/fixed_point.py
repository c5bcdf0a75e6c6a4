"""Makes ops accumulate in 64-bit fixed point. Integer addition is associative, so any order gives the same result."""

from dataclasses import replace

from kilonet.graph.ops import AccumulatingOp, Op
from kilonet.graph.parameters import OVERFLOW
from kilonet.graph.tensor import DType, MemorySpace

# While each micro-batch's addend is below this / micro_batches, no sum can overflow an int64.
_RANGE = 2.0**62


def with_fixed_point(op: Op, micro_batches: int) -> Op:
    """Returns the op in its fixed-point form, or unchanged if it does not write to the gradient buffer."""
    if not isinstance(op, AccumulatingOp):
        return op
    fixed = {
        role: replace(tensor, dtype=DType.FIXED_POINT)
        for role, tensor in op.tensors().items()
        if tensor.space is MemorySpace.GRADIENTS
    }
    return replace(op, **fixed, overflow=OVERFLOW, limit=_RANGE / micro_batches)
