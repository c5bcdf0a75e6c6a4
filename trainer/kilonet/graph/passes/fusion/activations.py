"""Folds additions and piecewise-linear activations into the op that feeds them, which saves a trip through memory."""

from collections import Counter
from dataclasses import replace

from kilonet.graph.ops import LINEAR, Activate, Add, BatchNorm, Conv, Op
from kilonet.graph.tensor import Tensor


def fold_activations(ops: list[Op]) -> dict[Op, Op]:
    """Takes forward ops, and gives each new one with the op that it grew from.

    A fused op stands where the later of its parts stood, when all its inputs exist.
    """
    readers = Counter(tensor for op in ops for tensor in op.inputs())
    fused: dict[Op, Op] = {}
    open_ended: dict[Tensor, Conv | BatchNorm | Add] = {}
    for op in ops:
        origin = op
        if isinstance(op, Activate) and op.x in open_ended:
            producer = open_ended[op.x]
            op, origin = replace(producer, y=op.y, slopes=op.slopes), fused.pop(producer)
        elif isinstance(op, Add):
            for normalised, residual in ((op.x, op.other), (op.other, op.x)):
                norm = open_ended.get(normalised)
                if isinstance(norm, BatchNorm) and norm.residual is None:
                    op, origin = replace(norm, y=op.y, residual=residual, slopes=op.slopes), fused.pop(norm)
                    break
        fused[op] = origin
        if isinstance(op, Conv | BatchNorm | Add) and op.slopes == LINEAR and readers[op.y] == 1:
            open_ended[op.y] = op
    return fused
