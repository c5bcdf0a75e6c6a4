"""Fuses pointwise ops into the convolution or batch norm that produces their input, or else into one another."""

from collections import Counter
from dataclasses import replace

from kilonet.graph.activations import LINEAR, split_activation
from kilonet.graph.expressions import Expression, variable
from kilonet.graph.ops import BatchNorm, Conv, Op, Pointwise
from kilonet.graph.ops.pointwise import MAX_OPERANDS, MAX_STEPS
from kilonet.graph.passes.fusion.sequence import OpSequence
from kilonet.graph.tensor import DType, MemorySpace, Tensor


def fuse_pointwise(ops: list[Op]) -> dict[Op, Op]:
    """Returns the fused forward ops in order, each mapped to the original op that the others were folded into.

    A fused op takes the position of the last of its parts, where all its inputs exist.
    """
    readers = Counter(tensor for op in ops for tensor in op.inputs())
    # Drop path's factors. Unlike other values of their shape, they never need a gradient.
    factors = {op.y for op in ops if isinstance(op, Pointwise) and op.keys and not op.operands}
    fused: dict[Op, Op] = {}
    # The ops whose output has one reader, and the position at which each came to be.
    producers: dict[Tensor, tuple[int, Op]] = {}
    for position, original in enumerate(ops):
        op = origin = original
        if isinstance(original, Pointwise):
            candidates = [producers[x] for x in original.operands if x in producers and x.shape == original.y.shape]
            for _, producer in sorted(candidates, key=_preference, reverse=True):
                if isinstance(op, Pointwise) and (merged := _merged(producer, op, factors)):
                    op, origin = merged, fused.pop(producer)
        fused[op] = origin
        if isinstance(op, Conv | BatchNorm | Pointwise) and readers[op.y] == 1:
            producers[op.y] = position, op
    return fused


def _preference(candidate: tuple[int, Op]) -> tuple[bool, int]:
    """Of two batch norms that are added, one hosts the sum. The other becomes a prologue, which has no drop path."""
    position, op = candidate
    return isinstance(op, BatchNorm) and op.image_scale is not None, position


def _merged(producer: Op, op: Pointwise, factors: set[Tensor]) -> Op | None:
    if isinstance(producer, Pointwise):
        return inlined(producer, op)
    assert isinstance(producer, Conv | BatchNorm)
    if producer.activation != LINEAR or op.y.dtype is not producer.y.dtype:
        return None
    activation, inner = split_activation(op.expression)
    own = variable(op.operands.index(producer.y))
    host = producer if inner == own else _with_operands(producer, own, inner, op, factors)
    if host is None:
        return None
    # A leaky ReLU's backward can do with its output.
    pre_activation = None if activation.slopes else op.y.like(f"before({op.y.name})")
    return replace(host, y=op.y, activation=activation, pre_activation=pre_activation)


def _with_operands(
    producer: Conv | BatchNorm, own: Expression, inner: Expression, op: Pointwise, factors: set[Tensor]
) -> BatchNorm | None:
    """The batch norm with `inner` as its epilogue, if that adds a residual or multiplies by drop path's factor."""
    if not isinstance(producer, BatchNorm) or producer.residual or len(op.operands) != 2:
        return None
    index = 1 - own.inputs[0]
    other, operand = variable(index), op.operands[index]
    is_activation = (operand.shape, operand.dtype, operand.space) == (op.y.shape, DType.OPERAND, MemorySpace.ARENA)
    if inner in (own + other, other + own) and is_activation:
        return replace(producer, residual=operand)
    if inner == own * other and operand in factors and not producer.image_scale:
        return replace(producer, image_scale=operand)
    return None


def inlined(producer: Pointwise, op: Pointwise) -> Pointwise | None:
    """The op with its operand's formula in place of that operand, unless that makes it too long."""
    operands = *op.operands, *producer.operands
    inner = producer.expression(*map(variable, range(len(op.operands), len(operands))))
    expression = op.expression.replacing({variable(op.operands.index(producer.y)): inner})
    merged = Pointwise.of(expression, operands, op.y, op.keys or producer.keys)
    return merged if len(merged.expression.steps) <= MAX_STEPS and len(merged.operands) <= MAX_OPERANDS else None


def drop_unread_pre_activations(sequence: OpSequence) -> None:
    """Stops storing an activation's input where no backward op reads it."""
    for op in sequence.ops():
        if isinstance(op, Conv | BatchNorm) and op.pre_activation and not sequence.readers(op.pre_activation):
            sequence.replace(op, replace(op, pre_activation=None))
