"""Fuses additions and two-slope activations into the op that produces their input."""

from collections import Counter
from dataclasses import replace

from kilonet.graph.ops import LINEAR, Activate, Add, BatchNorm, Conv, Op
from kilonet.graph.tensor import Tensor


def fold_activations(ops: list[Op]) -> dict[Op, Op]:
    """Returns the fused forward ops in order, each mapped to the original op that the others were folded into.

    A fused op takes the position of the last of its parts, where all its inputs exist.
    """
    readers = Counter(tensor for op in ops for tensor in op.inputs())
    fused: dict[Op, Op] = {}
    fusable: dict[Tensor, Conv | BatchNorm | Add] = {}
    for op in ops:
        origin = op
        if isinstance(op, Activate) and op.x in fusable:
            producer = fusable[op.x]
            op, origin = replace(producer, y=op.y, slopes=op.slopes), fused.pop(producer)
        elif isinstance(op, Add):
            for normalised, residual in ((op.x, op.other), (op.other, op.x)):
                norm = fusable.get(normalised)
                if isinstance(norm, BatchNorm) and norm.residual is None:
                    op, origin = replace(norm, y=op.y, residual=residual, slopes=op.slopes), fused.pop(norm)
                    break
        fused[op] = origin
        if isinstance(op, Conv | BatchNorm | Add) and op.slopes == LINEAR and readers[op.y] == 1:
            fusable[op.y] = op
    return fused
