"""Evaluates expressions over arrays that broadcast, with a generated loop."""

import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.expression_code import OUTER_AXES, Access, Program, Summation, generate
from kilonet.backends.cpu.machine_code import load_function
from kilonet.backends.cpu.native_calls import native_call, words
from kilonet.graph.expressions import Expression, Step, constant, variable
from kilonet.graph.tensor import HostArray

# Other constants are passed to the loop, so that expressions which differ only in those share their code.
_COMPILED_CONSTANTS = ("0.0", "1.0", "-1.0")

_Form = tuple[tuple[int, ...], tuple[int, ...], np.dtype[Any]]  # an array's shape, strides and dtype


class Total(NamedTuple):
    """An expression whose values are added to a float64 array."""

    term: Expression
    summation: Summation = Summation.WIDE


class ExpressionLoop:
    """Evaluates several expressions of the same inputs in one pass. What they have in common is computed once.

    If one is random, the last two of the `input_count` inputs are the images' keys, as uint64, and each element's
    position within its image, as uint32.
    """

    def __init__(self, expressions: Sequence[Expression], input_count: int, totals: Sequence[Total] = ()) -> None:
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
        sums = tuple((term.fold(translate), summation) for term, summation in totals)
        self._program = Program(tuple(steps), results, sums)
        self._numbers = struct.pack(f"{len(numbers)}d", *numbers.values())

    def call(self, inputs: Sequence[HostArray], outputs: Sequence[HostArray]) -> Call:
        """Returns a call that sets an output to each expression's values, and adds to one more for each total.

        Arrays have up to four dimensions, the last of which is contiguous, and inputs broadcast. So does a total's
        array, along the last but one at least. An array of uint8 is a mask, packed along its last axis from each
        byte's lowest bit up.
        """
        arrays = *inputs, *outputs
        accesses, layout = _layout(tuple((x.shape, x.strides, x.dtype) for x in arrays), bool(self._program.sums))
        table = words(*(array.ctypes.data for array in arrays)) + layout + self._numbers
        return native_call(_compiled(self._program, accesses), table, arrays)


_ZERO, _IDENTITY = ExpressionLoop([constant(0)], 0), ExpressionLoop([variable(0)], 1)


def clear(array: HostArray) -> Call:
    return _ZERO.call([], [array.reshape(-1) if array.flags.c_contiguous else array])


def copy(source: HostArray, target: HostArray) -> Call:
    """Returns a call that copies in ascending order, so the target may overlap the source from below."""
    return _IDENTITY.call([source], [target])


@cache
def _compiled(program: Program, accesses: tuple[Access, ...]) -> int:
    return load_function(generate(program, accesses))


@lru_cache(1024)
def _layout(forms: tuple[_Form, ...], has_sums: bool) -> tuple[tuple[Access, ...], bytes]:
    shape = np.broadcast_shapes(*(own_shape for own_shape, _, dtype in forms if dtype != np.uint8))
    accesses, table = [], [*(1,) * (OUTER_AXES + 1 - len(shape)), *shape]
    for own_shape, strides, dtype in forms:
        *outer, inner = (stride if extent > 1 else 0 for extent, stride in zip(own_shape, strides, strict=True))
        assert inner in (0, dtype.itemsize) or 0 in shape
        table += [0] * (OUTER_AXES - len(outer)) + outer
        is_broadcast = own_shape[-1] < shape[-1] and dtype != np.uint8
        accesses.append(Access(dtype, is_broadcast, has_sums and not table[-1], own_shape == shape))
    return tuple(accesses), words(*table)
