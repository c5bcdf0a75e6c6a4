"""The base classes of ops."""

import math
from dataclasses import dataclass, fields
from typing import ClassVar

from kilonet.graph.tensor import DType, Tensor

# Gradients, and statistics and metrics, are multiplied by these to become fixed point.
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
        """The op's tensors by field name. Those of a part are named `part.field`."""
        found = {role: value for role, value in self._fields().items() if isinstance(value, Tensor)}
        for name, part in self.parts().items():
            found |= {f"{name}.{role}": tensor for role, tensor in part.tensors().items()}
        return found

    def outputs(self) -> list[Tensor]:
        written = [tensor for role in self.writes if (tensor := getattr(self, role)) is not None]
        return list(dict.fromkeys(written + [tensor for part in self.parts().values() for tensor in part.outputs()]))

    def inputs(self) -> list[Tensor]:
        outputs = self.outputs()
        return [tensor for tensor in self.tensors().values() if tensor not in outputs]

    def _fields(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True, eq=False, kw_only=True)
class AccumulatingOp(Op):
    """An op that accumulates into the gradient buffer.

    With an `overflow` flag the buffer is fixed point, and each addend becomes round(addend * fixed_scale). If that is
    not finite, or its magnitude reaches `limit`, it counts as zero and `overflow` is set to 1.
    """

    fixed_scale: ClassVar[float] = GRADIENT_SCALE
    overflow: Tensor | None = None
    limit: float = math.inf


def accumulator_unit(gradients: Tensor, fixed_scale: float) -> float:
    """The value that a stored 1 stands for in that part of the gradient buffer."""
    return 1 / fixed_scale if gradients.dtype is DType.FIXED_POINT else 1.0
