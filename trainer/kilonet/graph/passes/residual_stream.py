"""Keeps the residual stream of a network with layer norms in float32, as PyTorch's autocast does.

Such a stream is never normalised, so it grows until bf16 would round away much of what a late block adds.
"""

from dataclasses import replace

from kilonet.graph import ops
from kilonet.graph.activations import X
from kilonet.graph.ops import Op
from kilonet.graph.tensor import DType, Tensor

_READ_FLOAT32 = ops.Pointwise | ops.PointwiseSum | ops.LayerNorm


def with_float32_stream(forward: dict[Op, Op]) -> dict[Op, Op]:
    """Rewrites forward ops, each mapped to its origin. An op that cannot read float32 gets a rounded copy."""
    rewritten: dict[Op, Op] = {}
    # For each tensor, the number of the last layer norm that it depends on.
    depths: dict[Tensor, int] = {}
    norms = 0
    wide: dict[Tensor, Tensor] = {}
    unrounded: set[Tensor] = set()
    for op, origin in forward.items():
        norms += isinstance(op, ops.LayerNorm)
        depth = norms if isinstance(op, ops.LayerNorm) else max((depths.get(x, 0) for x in op.inputs()), default=0)
        depths |= dict.fromkeys(op.outputs(), depth)
        if isinstance(op, ops.Pointwise) and _adds_a_normalised_branch(op, depths):
            wide[op.y] = replace(op.y, dtype=DType.FLOAT)
            unrounded.add(op.y)
        if isinstance(op, _READ_FLOAT32):
            op = op.with_tensors(wide)
        else:
            for x in op.inputs():
                if x in unrounded:
                    rewritten[ops.Pointwise(X, (wide[x],), x)] = origin
                    unrounded.remove(x)
        rewritten[op] = origin
    return rewritten


def _adds_a_normalised_branch(op: ops.Pointwise, depths: dict[Tensor, int]) -> bool:
    """Whether the op is x + f(...), where f depends on a layer norm that x does not."""
    if op.y.dtype is not DType.OPERAND or op.expression.steps[-1].primitive != "add":
        return False
    terms = [op.operands[term.inputs[0]] for term in op.expression.operands() if len(term.steps) == 1 and term.inputs]
    return any(x.shape == op.y.shape and depths.get(x, 0) < depths[op.y] for x in terms)
