"""Takes a token as early as possible, so that what only the class token needs is not computed for all the others."""

from collections import defaultdict
from dataclasses import replace

from kilonet.graph import ops
from kilonet.graph.ops import Op, Region, Span
from kilonet.graph.tensor import DType, MemorySpace, Tensor


def take_tokens_early(forward: dict[Op, Op]) -> dict[Op, Op]:
    """Rewrites forward ops, each mapped to its origin. In a ViT that shortens all that follows the last attention."""
    wanted = _wanted_tokens(list(forward))
    rewritten: dict[Op, Op] = {}
    taken: dict[tuple[Tensor, Span], Tensor] = {}

    def take(x: Tensor, span: Span, origin: Op) -> Tensor:
        if x.nhwc[2] == 1:
            return x
        if (x, span) not in taken:
            taken[x, span] = y = _shortened(x, span)
            rewritten[ops.CopySlice(x, None, y, Region(Span(1), span, Span(x.channels)))] = origin
        return taken[x, span]

    for op, origin in forward.items():
        if isinstance(op, ops.Conv | ops.LayerNorm | ops.Pointwise) and (span := wanted.get(op.y)):
            short = {x: take(x, span, origin) for x in _token_inputs(op)}
            taken[op.y, span] = short[op.y] = _shortened(op.y, span)
            op = op.with_tensors(short)
        elif isinstance(op, ops.CopySlice) and (span := wanted.get(op.x)):
            op = replace(op, x=taken[op.x, span], region=op.region._replace(columns=Span(span.length)))
        rewritten[op] = origin
    return rewritten


def _wanted_tokens(forward: list[Op]) -> dict[Tensor, Span]:
    """The outputs of tokenwise ops whose readers all need just the same few tokens."""
    needs: defaultdict[Tensor, set[Span | None]] = defaultdict(set)  # None stands for all the tokens
    wanted = {}
    for op in reversed(forward):
        span = None
        if isinstance(op, ops.CopySlice) and _takes_tokens(op):
            span = op.region.columns
        elif isinstance(op, ops.Conv | ops.LayerNorm | ops.Pointwise) and _is_tokenwise(op) and len(needs[op.y]) == 1:
            (span,) = needs[op.y]
            if span:
                wanted[op.y] = span
        for x in op.inputs():
            needs[x].add(span)
    return wanted


def _takes_tokens(op: ops.CopySlice) -> bool:
    rows, columns, _ = op.region
    is_one_row = op.x.shape[1] == op.y.shape[1] == rows.length == 1
    return is_one_row and op.base is None and columns.length == op.y.shape[2] < op.x.shape[2]


def _is_tokenwise(op: ops.Conv | ops.LayerNorm | ops.Pointwise) -> bool:
    if isinstance(op, ops.Conv):
        return op.weight.shape[1:3] == (1, 1) and (op.shape.stride, op.shape.pad) == ((1, 1), (0, 0))
    if isinstance(op, ops.LayerNorm):
        return True
    # Dropout's mask depends on the position, and only activations can be sliced.
    sliced = [x for x in op.operands if x.nhwc[2] > 1]
    return not op.keys and all((x.dtype, x.space) == (DType.OPERAND, MemorySpace.ARENA) for x in sliced)


def _token_inputs(op: ops.Conv | ops.LayerNorm | ops.Pointwise) -> tuple[Tensor, ...]:
    return op.operands if isinstance(op, ops.Pointwise) else (op.x,)


def _shortened(x: Tensor, span: Span) -> Tensor:
    return replace(x, shape=(x.shape[0], 1, span.length, x.channels))
