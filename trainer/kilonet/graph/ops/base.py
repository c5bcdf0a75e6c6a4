"""What all ops share."""

import math
from dataclasses import dataclass, fields
from typing import ClassVar

from kilonet.graph.tensor import DType, Tensor

# What fixed-point sums are multiplied by.
GRADIENT_SCALE = 2.0**40
STATISTIC_SCALE = 2.0**24


@dataclass(frozen=True, eq=False)
class Op:
    """A field that is itself an Op is a part, which fusion has folded into this one."""

    writes: ClassVar[tuple[str, ...]] = ("y",)

    def parts(self) -> dict[str, "Op"]:
        return {role: value for role, value in self._fields().items() if isinstance(value, Op)}

    def tensors(self) -> dict[str, Tensor]:
        found = {role: value for role, value in self._fields().items() if isinstance(value, Tensor)}
        for name, part in self.parts().items():
            found |= {f"{name}.{role}": tensor for role, tensor in part.tensors().items()}
        return found

    def outputs(self) -> list[Tensor]:
        own = [tensor for role in self.writes if (tensor := getattr(self, role)) is not None]
        return list(dict.fromkeys(own + [tensor for part in self.parts().values() for tensor in part.outputs()]))

    def inputs(self) -> list[Tensor]:
        outputs = self.outputs()
        return [tensor for tensor in self.tensors().values() if tensor not in outputs]

    def _fields(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True, eq=False, kw_only=True)
class AccumulatingOp(Op):
    """An op that adds to the sums. With an `overflow` they are fixed point: each gets round(addend * fixed_scale).

    Where that is not finite or reaches `limit` in size, it counts as zero and `overflow` is set to 1.
    """

    fixed_scale: ClassVar[float] = GRADIENT_SCALE
    overflow: Tensor | None = None
    limit: float = math.inf


def accumulator_unit(sums: Tensor, fixed_scale: float) -> float:
    """What a sum of 1 stands for."""
    return 1 / fixed_scale if sums.dtype is DType.FIXED else 1.0
