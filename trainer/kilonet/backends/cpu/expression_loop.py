"""Evaluates expressions over arrays that broadcast, with a generated loop."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.expression_code import OUTER_AXES, Access, Program, generate
from kilonet.backends.cpu.machine_code import callable_from, table_of
from kilonet.graph.expressions import Expression, Step
from kilonet.graph.tensor import HostArray

# Other constants are passed to the loop, so that expressions which differ only in those share their code.
_COMPILED_CONSTANTS = ("0.0", "1.0", "-1.0")

_Form = tuple[tuple[int, ...], tuple[int, ...], np.dtype[Any]]  # an array's shape, strides and dtype


class ExpressionLoop:
    """Evaluates several expressions of the same inputs in one pass. What they have in common is computed once.

    If one is random, the last two of the `input_count` inputs are the images' keys, as uint64, and each element's
    position within its image, as uint32.
    """

    def __init__(self, expressions: Sequence[Expression], input_count: int) -> None:
        steps: dict[Step, int] = {}
        numbers: dict[object, float] = {}

        def place(step: Step) -> int:
            return steps.setdefault(step, len(steps))

        def number(name: object, value: float) -> int:
            numbers.setdefault(name, value)
            return place(Step("number", (), (list(numbers).index(name),)))

        def translate(step: Step, operands: list[int]) -> int:
            if step.primitive == "constant" and repr(step.attributes[0]) not in _COMPILED_CONSTANTS:
                return number(repr(step.attributes[0]), step.attributes[0])
            if step.primitive == "keep":
                arrays = [place(Step("input", (), (index,))) for index in (input_count - 2, input_count - 1)]
                settings = [number((step, index), value) for index, value in enumerate(step.attributes)]
                return place(Step("keep", (*arrays, *settings)))
            return place(step._replace(operands=tuple(operands)))

        results = tuple(expression.fold(translate) for expression in expressions)
        self._program = Program(tuple(steps), results)
        self._numbers = (ctypes.c_double * len(numbers))(*numbers.values())

    def call(self, inputs: Sequence[HostArray], outputs: Sequence[HostArray]) -> Call:
        """Returns a call that sets each output to its expression's values.

        Arrays have up to four dimensions, the last of which is contiguous. Inputs broadcast to the first output's
        shape. An array of uint8 is a mask, packed along its last axis from each byte's lowest bit up.
        """
        arrays = *inputs, *outputs
        accesses, layout = _layout(outputs[0].shape, tuple((x.shape, x.strides, x.dtype) for x in arrays))
        return partial(_compiled(self._program, accesses, outputs[0].dtype), table_of(arrays), layout, self._numbers)


@cache
def _compiled(program: Program, accesses: tuple[Access, ...], float_type: np.dtype[Any]) -> Callable[..., None]:
    return callable_from(generate(program, accesses, float_type))


@lru_cache(1024)
def _layout(shape: tuple[int, ...], forms: tuple[_Form, ...]) -> tuple[tuple[Access, ...], ctypes.Array[Any]]:
    accesses, table = [], [*(1,) * (OUTER_AXES + 1 - len(shape)), *shape]
    for own_shape, strides, dtype in forms:
        *outer, inner = (stride if extent > 1 else 0 for extent, stride in zip(own_shape, strides, strict=True))
        assert inner in (0, dtype.itemsize) or 0 in shape
        accesses.append(Access(dtype, own_shape[-1] < shape[-1] and dtype != np.uint8))
        table += [0] * (OUTER_AXES - len(outer)) + outer
    return tuple(accesses), (ctypes.c_int64 * len(table))(*table)
