"""Makes ops accumulate in 64-bit fixed point. Integer addition is associative, so any order gives the same result."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kilonet.graph.ops import AccumulatingOp, Op
from kilonet.graph.ops.base import GRADIENT_SCALE, StatisticsOp
from kilonet.graph.parameters import OVERFLOW
from kilonet.graph.tensor import DType, MemorySpace, Tensor

# While each addend is below this divided by the number of addends, no sum can overflow an int64.
_RANGE = 2.0**62


def with_fixed_point(ops: Sequence[Op], micro_batches: int, gradient_scale: float = GRADIENT_SCALE) -> list[Op]:
    """Returns the ops of a pass, with those that write to the gradient buffer in their fixed-point form."""
    writers = Counter(tensor.name for op in ops for tensor in _accumulated(op).values())

    def converted(op: Op) -> Op:
        if not (isinstance(op, AccumulatingOp) and (accumulated := _accumulated(op))):
            return op
        fixed = {role: replace(tensor, dtype=DType.FIXED_POINT) for role, tensor in accumulated.items()}
        addends = micro_batches * max(writers[tensor.name] for tensor in accumulated.values())
        scale = op.fixed_scale if isinstance(op, StatisticsOp) else gradient_scale
        return replace(op, **fixed, fixed_scale=scale, overflow=OVERFLOW, limit=_RANGE / addends)

    return list(map(converted, ops))


def _accumulated(op: Op) -> dict[str, Tensor]:
    return {role: tensor for role, tensor in op.tensors().items() if tensor.space is MemorySpace.GRADIENTS}
