"""Derives the backward ops from the forward ones, by each op's registered rule."""

from collections.abc import Sequence, Set
from dataclasses import replace

from kilonet.errors import InputError
from kilonet.graph import ops
from kilonet.graph.activations import X
from kilonet.graph.expressions import Expression, variable
from kilonet.graph.ops import Op
from kilonet.graph.ops.base import backward
from kilonet.graph.ops.pointwise import broadcast_shape, compacted
from kilonet.graph.parameters import TOTALS
from kilonet.graph.tensor import MemorySpace, Tensor


def with_backward(forward: list[Op], batch: int, trainable: Set[str]) -> dict[Op, Op]:
    """Returns the ops of one micro-batch's forward and backward pass in order, each mapped to its forward op.

    1/batch is applied to the loss's gradient, and every other gradient inherits it. Raises InputError if the loss
    depends on one of the `trainable` parameters, but no op writes its gradient.
    """
    *body, loss, label_rank = forward
    assert isinstance(loss, ops.Loss | ops.FormulaLoss) and isinstance(label_rank, ops.LabelRank)
    tape = _Tape(body, trainable)
    accumulate_metrics = ops.AccumulateMetrics(loss.losses, label_rank.label_ranks, TOTALS, 1 / batch)
    origins = {op: op for op in body} | {
        replace(loss, dx=tape.output_for(loss.x), gradient_scale=1 / batch): loss,
        label_rank: label_rank,
        accumulate_metrics: loss,
    }
    for op in reversed(body):
        origins |= dict.fromkeys(tape.reverse(op), op)
    _check_writers(body, loss.x, list(origins), trainable)
    return origins


def _check_writers(forward: list[Op], logits: Tensor, all_ops: list[Op], trainable: Set[str]) -> None:
    used = {logits}
    for op in reversed(forward):
        if not used.isdisjoint(op.outputs()):
            used.update(op.inputs())
    written = {tensor.name for op in all_ops for tensor in op.outputs() if tensor.space is MemorySpace.GRADIENTS}
    read = {tensor.name for tensor in used if tensor.space is MemorySpace.WEIGHTS}
    if missing := (read & trainable) - written:
        raise InputError(
            f"'{min(missing)}' would never learn: the loss depends on it, but only through operations that have no "
            "gradient, such as comparisons. Use a smooth function such as sigmoid, or give it requires_grad=False"
        )


class _Tape:
    """Reverse-mode differentiation, one op at a time. It is the `Tape` that backward rules get.

    Each gradient tensor is written once: a second contribution makes a new tensor that holds the sum.
    """

    def __init__(self, forward: list[Op], trainable: Set[str]) -> None:
        self._trainable = trainable
        self._ops: list[Op] = []
        self._gradients: dict[Tensor, Tensor] = {}
        # Gradients that a rule's ops write, and that are then to be added to an earlier one.
        self._shares: list[tuple[Tensor, Tensor]] = []
        # Only what depends on a parameter needs a gradient, so the images get none.
        self._dependent: set[Tensor] = set()
        for op in forward:
            if any(map(self.needs_gradient, op.inputs())):
                self._dependent.update(op.outputs())

    def reverse(self, op: Op) -> list[Op]:
        """Returns the op's backward ops, which are none unless its output has a gradient."""
        y = op.tensors().get("y")
        if y not in self._gradients or y not in self._dependent:
            return []
        self._ops, self._shares = [], []
        backward(op, self, self._gradients.pop(y))
        for tensor, share in self._shares:
            self.contribute(tensor, X, [share])
        return self._ops

    def needs_gradient(self, tensor: Tensor) -> bool:
        return tensor.name in self._trainable if tensor.space is MemorySpace.WEIGHTS else tensor in self._dependent

    def append(self, *new: Op) -> None:
        self._ops += new

    def output_for(self, tensor: Tensor, *, absorbs: bool = False) -> Tensor:
        if tensor.space is MemorySpace.WEIGHTS:
            return tensor.gradient()
        gradient = tensor.like(f"d({tensor.name})")
        if absorbs or tensor not in self._gradients:
            self._gradients[tensor] = gradient
        else:
            self._shares.append((tensor, gradient))
        return gradient

    def optional_output_for(self, tensor: Tensor | None) -> Tensor | None:
        return self.output_for(tensor) if tensor and self.needs_gradient(tensor) else None

    def gradient_so_far(self, tensor: Tensor) -> Tensor | None:
        return self._gradients.get(tensor)

    def contribute(
        self, tensor: Tensor, expression: Expression, operands: Sequence[Tensor], keys: Tensor | None = None
    ) -> None:
        if not self.needs_gradient(tensor):
            return
        (expression, used), earlier = compacted(expression, operands), self.gradient_so_far(tensor)
        if tensor.space is MemorySpace.WEIGHTS or broadcast_shape([tensor, *used]) != tensor.nhwc:
            keys = keys if expression.is_random else None
            self.append(ops.PointwiseSum(expression, used, self.output_for(tensor), keys))
        elif earlier:
            total = self.output_for(tensor, absorbs=True)
            self.append(ops.Pointwise.of(variable(len(used)) + expression, (*used, earlier), total, keys))
        elif expression == X and (used[0].shape, used[0].dtype) == (tensor.shape, tensor.dtype):
            self._gradients[tensor] = used[0]
        else:
            self.append(ops.Pointwise.of(expression, used, self.output_for(tensor), keys))
