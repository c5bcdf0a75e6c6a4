"""Fuses pointwise ops and bias gradients into the GEMMs and layer norms beside them, once backward has been derived."""

from collections.abc import Iterable
from dataclasses import replace

from kilonet.graph import ops
from kilonet.graph.activations import X
from kilonet.graph.expressions import Expression, variable
from kilonet.graph.ops import Op
from kilonet.graph.ops.pointwise import MAX_OPERANDS, MAX_STEPS
from kilonet.graph.passes.fusion.eligibility import has_channel_columns
from kilonet.graph.passes.fusion.pointwise import inlined
from kilonet.graph.passes.fusion.sequence import OpSequence
from kilonet.graph.tensor import MemorySpace, Tensor

# A layer scale's gradient needs a block's branch, and the next block needs the sum both in float32 and as an operand.
_MAX_RESULTS = 3

Host = ops.Conv | ops.ConvBackwardInput | ops.LayerNormBackward


def fuse_residuals(sequence: OpSequence) -> None:
    """Makes a layer norm compute its own input, where that is a formula, such as the sum that ends a residual block."""
    for norm in sequence.each(ops.LayerNorm):
        residual = sequence.writer(norm.x)
        if isinstance(residual, ops.Pointwise) and _can_be_a_part(residual) and sequence.readers(norm.x)[0] is norm:
            sequence.remove(residual)
            sequence.replace(norm, replace(norm, residual=residual))


def fuse_epilogues(sequence: OpSequence) -> None:
    """Makes an op apply the formulas that follow it, such as a layer scale, drop path and the residual addition."""
    _merge_pointwise(sequence)
    for op in sequence.ops():
        match op:
            case ops.Conv(statistics=None):
                _absorb_readers(sequence, op, "y")
            case ops.ConvBackwardInput(sums=None, activation_gradient=ops.NO_ACTIVATION):
                if has_channel_columns(op.dx, op.weight, op.shape):
                    _absorb_readers(sequence, op, "dx")
            case ops.LayerNormBackward() if op.dx:
                _absorb_readers(sequence, op, "dx")


def fuse_bias_gradients(sequence: OpSequence) -> None:
    """Makes a convolution's weight gradient sum dy for the bias too, as it reads all of dy anyway."""
    for conv in sequence.each(ops.ConvBackwardWeights):
        for reader in sequence.readers(conv.dy):
            is_plain_sum = isinstance(reader, ops.PointwiseSum) and reader.expression == X
            if is_plain_sum and sequence.origin(reader) is sequence.origin(conv):
                assert isinstance(reader, ops.PointwiseSum)
                sequence.remove(reader)
                sequence.replace(conv, replace(conv, dbias=reader.y, limit=min(conv.limit, reader.limit)))
                break


def _merge_pointwise(sequence: OpSequence) -> None:
    """Backward leaves chains of pointwise ops, as where a squeeze-and-excitation's two gradients are added."""
    for op in sequence.each(ops.Pointwise):
        match sequence.readers(op.y):
            case [ops.Pointwise() as reader] if reader.y.shape == op.y.shape and (merged := inlined(op, reader)):
                sequence.remove(op)
                sequence.replace(reader, merged)


def _can_be_a_part(op: ops.Pointwise) -> bool:
    return not op.keys and _broadcast_simply(op.operands, op.y.nhwc)


def _broadcast_simply(operands: Iterable[Tensor], shape: tuple[int, ...]) -> bool:
    """Whether a kernel can find each operand from an image, a pixel within it and a channel."""
    return all(x.nhwc[1:3] in ((1, 1), shape[1:3]) for x in operands)


def _absorb_readers(sequence: OpSequence, host: Host, role: str) -> None:
    """Gives the host an epilogue with as many as fit of the pointwise ops that depend on its result."""
    chain = _Chain(sequence, host, host.tensors()[role])
    while any(chain.absorb(reader) for reader in chain.readers()):
        pass
    if not chain.absorbed:
        return
    *copies, result = chain.results()
    expressions = tuple(chain.values[tensor] for tensor in (result, *copies))
    channel_sum = None if isinstance(host, ops.Conv) else chain.channel_sum()
    for op in filter(None, (*chain.hoisted, *chain.absorbed, channel_sum)):
        sequence.remove(op)
    epilogue = ops.Epilogue(expressions, tuple(chain.operands), tuple(copies), channel_sum)
    sequence.replace(host, *chain.hoisted, replace(host, **{role: result}, epilogue=epilogue))  # type: ignore[arg-type]


class _Chain:
    """The pointwise ops that an epilogue would replace. `values` has each of their outputs as an expression."""

    def __init__(self, sequence: OpSequence, host: Op, result: Tensor) -> None:
        self._sequence, self._host, self._shape = sequence, host, result.shape
        self.values: dict[Tensor, Expression] = {result: X}
        self.operands: list[Tensor] = []
        self.absorbed: list[ops.Pointwise] = []
        self.hoisted: list[Op] = []  # these compute operands, and move to before the host

    def readers(self) -> list[Op]:
        found = {reader for tensor in self.values for reader in self._sequence.readers(tensor)}
        return sorted(found.difference(self.absorbed), key=self._sequence.position)

    def results(self) -> list[Tensor]:
        """The values that other ops still read, and so must be stored."""
        absorbed = set(self.absorbed)
        *earlier, last = self.values
        return [*(tensor for tensor in earlier if not absorbed.issuperset(self._sequence.readers(tensor))), last]

    def absorb(self, op: Op) -> bool:
        if not (isinstance(op, ops.Pointwise) and op.y.shape == self._shape and _can_be_a_part(op)):
            return False
        added = [x for x in op.operands if x not in self.values and x not in self.operands]
        late = [writer for x in added if (writer := self._late_writer(x))]
        if len(self.operands) + len(added) >= MAX_OPERANDS or not all(map(self._can_hoist, late)):
            return False
        operands = self.operands + added
        value = op.expression(*(self.values.get(x) or variable(1 + operands.index(x)) for x in op.operands))
        self.values[op.y] = value
        self.absorbed.append(op)
        if len(value.steps) > MAX_STEPS or len(self.results()) > _MAX_RESULTS:
            del self.values[op.y], self.absorbed[-1]
            return False
        self.operands = operands
        self.hoisted += late
        return True

    def channel_sum(self) -> ops.PointwiseSum | None:
        """A sum over the pixels that reads the values, if it is a parameter's gradient and can run with the host."""
        for op in self.readers():
            if isinstance(op, ops.PointwiseSum) and op.y.space is MemorySpace.GRADIENTS and not op.keys:
                others = [x for x in op.operands if x not in self.values]
                is_ready = not any(map(self._late_writer, others)) and len({*others, *self.operands}) < MAX_OPERANDS
                if is_ready and op.y.nhwc == (1, 1, 1, self._shape[3]) and _broadcast_simply(others, self._shape):
                    return op if op.shape == self._shape else None
        return None

    def _late_writer(self, tensor: Tensor) -> Op | None:
        """The op that writes the tensor, unless it runs before the host."""
        writer, position = self._sequence.writer(tensor), self._sequence.position
        return writer if writer and position(writer) >= position(self._host) else None

    def _can_hoist(self, op: Op) -> bool:
        """Drop path's factors are such an op: they come after the branch, but depend only on the images' keys."""
        return isinstance(op, ops.Pointwise) and not any(map(self._late_writer, op.inputs()))
