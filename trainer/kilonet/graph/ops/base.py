"""The base classes of ops, and the registry of their backward rules."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import singledispatch
from typing import ClassVar, Protocol, Self

from kilonet.graph.expressions import Expression
from kilonet.graph.tensor import DType, Tensor

# Gradients, and statistics and metrics, are multiplied by these to become fixed point. A recipe may choose another
# scale for gradients.
GRADIENT_SCALE = 2.0**40
STATISTIC_SCALE = 2.0**24


@dataclass(frozen=True, eq=False)
class Op:
    """One operation on tensors. Its fields are its tensors and constants, and `writes` names those that it writes.

    A field that is itself an Op is a part: an op that fusion has folded into this one, as a prologue or an epilogue.
    """

    writes: ClassVar[tuple[str, ...]] = ("y",)

    def parts(self) -> dict[str, "Op"]:
        return {role: value for role, value in self._fields().items() if isinstance(value, Op)}

    def tensors(self) -> dict[str, Tensor]:
        """The op's tensors by field name. Those of a part are named `part.field`, and those of a tuple `field.0`."""
        found = {}
        for role, value in self._fields().items():
            if isinstance(value, Tensor):
                found[role] = value
            elif type(value) is tuple:
                found |= {f"{role}.{index}": item for index, item in enumerate(value) if isinstance(item, Tensor)}
        for name, part in self.parts().items():
            found |= {f"{name}.{role}": tensor for role, tensor in part.tensors().items()}
        return found

    def outputs(self) -> list[Tensor]:
        values = [getattr(self, role) for role in self.writes]
        written = [tensor for value in values for tensor in (value if type(value) is tuple else [value]) if tensor]
        return list(dict.fromkeys(written + [tensor for part in self.parts().values() for tensor in part.outputs()]))

    def inputs(self) -> list[Tensor]:
        outputs = self.outputs()
        return [tensor for tensor in self.tensors().values() if tensor not in outputs]

    def with_tensors(self, replacements: Mapping[Tensor, Tensor]) -> Self:
        """The op with other tensors in place of those. It must have no parts."""
        changes: dict[str, object] = {}
        for role, value in self._fields().items():
            if isinstance(value, Tensor) and value in replacements:
                changes[role] = replacements[value]
            elif type(value) is tuple and not replacements.keys().isdisjoint(value):
                changes[role] = tuple(replacements.get(item, item) for item in value)
        return replace(self, **changes) if changes else self

    def _fields(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True, eq=False, kw_only=True)
class AccumulatingOp(Op):
    """An op that accumulates into the gradient buffer.

    With an `overflow` flag the buffer is fixed point, and each addend becomes round(addend * fixed_scale). If that is
    not finite, or its magnitude reaches `limit`, it counts as zero and `overflow` is set to 1.
    """

    fixed_scale: float = GRADIENT_SCALE
    overflow: Tensor | None = None
    limit: float = math.inf


@dataclass(frozen=True, eq=False, kw_only=True)
class StatisticsOp(AccumulatingOp):
    """An op that accumulates statistics or metrics, which have the same scale in every run."""

    fixed_scale: float = STATISTIC_SCALE


def accumulator_unit(gradients: Tensor, fixed_scale: float) -> float:
    """The value that a stored 1 stands for in that part of the gradient buffer."""
    return 1 / fixed_scale if gradients.dtype is DType.FIXED_POINT else 1.0


class Tape(Protocol):
    """What a backward rule works with. A tensor here may be an activation or a parameter."""

    def needs_gradient(self, tensor: Tensor) -> bool:
        """Whether the tensor is a trainable parameter, or depends on one."""

    def append(self, *ops: Op) -> None:
        """Appends backward ops."""

    def output_for(self, tensor: Tensor, *, absorbs: bool = False) -> Tensor:
        """The tensor to which one of the rule's ops must write its share of that tensor's gradient.

        For a parameter it is in the gradient buffer, and the op accumulates. With `absorbs`, the op must also add what
        `gradient_so_far` gave.
        """

    def optional_output_for(self, tensor: Tensor | None) -> Tensor | None:
        """As `output_for`, but None if the tensor is absent or needs no gradient."""

    def gradient_so_far(self, tensor: Tensor) -> Tensor | None:
        """The sum of the gradients from the tensor's later readers, if it has any."""

    def contribute(
        self, tensor: Tensor, expression: Expression, operands: Sequence[Tensor], keys: Tensor | None = None
    ) -> None:
        """Adds a pointwise expression to the tensor's gradient, summed down to its shape, if it needs one."""


@singledispatch
def backward(op: Op, tape: Tape, dy: Tensor) -> None:
    """Derives the gradients of a forward op's inputs from that of its output `y`. Each op registers its own rule.

    It is called only if some input needs a gradient.
    """
    raise TypeError(f"{type(op).__name__} has no backward rule")
