"""Generates the SIMD loop that evaluates a program of expression steps for each element of four-dimensional arrays.

The loop takes a table of words. First comes each array's address: the inputs', the outputs' and the sums'. Then come
the four extents, each array's byte strides along the three outer axes, and the program's constants, as float64.

Each step is rounded by itself, so an expression gives the same bits in whichever loop it is evaluated. All of an
element's inputs are read before its outputs are written, so an output may be an input too. An array of bf16 is widened
as it is loaded, and rounded as it is stored.
"""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from kilonet.backends.cpu.bf16 import Bf16Vectors, is_bf16, vectors_of
from kilonet.backends.cpu.machine_code import new_function, read_words
from kilonet.backends.cpu.simd import CACHE_LINE_BYTES, VECTOR_BYTES, Value, Vectors, integer
from kilonet.backends.cpu.vector_math import sigmoid, transcendental
from kilonet.graph.expressions import Step
from kilonet.graph.rng import GOLDEN_GAMMA

OUTER_AXES = 3
# The same in both precisions, and a whole number of bytes of a mask.
_LANES = max(VECTOR_BYTES // 4, 8)
# Each instruction of these waits for the one before, so several vectors go through them side by side.
_LONG_CHAINS = {"exp", "log", "tanh", "sigmoid", "erf"}
_INTERLEAVED = 4
_SUMMED_ROWS = 4
_PREFETCH_BYTES = 1536

_INSTRUCTIONS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_INTRINSICS = {"power": "pow", "sqrt": "sqrt", "abs": "fabs", "floor": "floor"}
_COMPARISONS = {"greater": ">", "greater_equal": ">=", "equal": "=="}
# The shift and the multiplier of each round of SplitMix64.
_MIXING_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)


class Summation(Enum):
    """How values reach a float64 sum. Those of four rows are first added to one another, in pairs."""

    NARROW = auto()  # in their own precision
    WIDE = auto()  # in float64
    SQUARES = auto()  # squared, in float64


class Program(NamedTuple):
    """Steps as in an `Expression`, the step whose result goes to each output, and the step that each sum adds.

    There is one more kind of leaf: `number`, whose attribute is an index into the constants. `keep` has four
    operands: the images' keys, the elements' positions within an image, the salt and the threshold.
    """

    steps: tuple[Step, ...]
    results: tuple[int, ...]
    sums: tuple[tuple[int, Summation], ...]


class Access(NamedTuple):
    """How the loop reads or writes an array along the inner axis. An array of uint8 is a mask, with a bit a value."""

    dtype: np.dtype[Any]
    is_broadcast: bool
    is_shared_by_rows: bool  # which is only worth knowing in a loop with sums
    is_streamed: bool  # each of its values is used once


def generate(program: Program, accesses: Sequence[Access]) -> ir.Function:
    """The loop computes in the type of the first array of floats, or in float32 if that is bf16."""
    function = new_function("expression")
    _Generator(function, program, accesses).emit()
    return function


class _Generator:
    def __init__(self, function: ir.Function, program: Program, accesses: Sequence[Access]) -> None:
        self._builder = builder = ir.IRBuilder(function.append_basic_block())
        self._accesses, self._has_sums = accesses, bool(program.sums)
        count, number_count = len(accesses), sum(step.primitive == "number" for step in program.steps)
        table = iter(
            read_words(builder, function.args[0], count + (OUTER_AXES + 1) + OUTER_AXES * count + number_count)
        )
        self._addresses, self._extents = list(islice(table, count)), list(islice(table, OUTER_AXES + 1))
        self._strides = list(islice(table, OUTER_AXES * count))
        numbers = [builder.bitcast(word, ir.DoubleType()) for word in table]
        dtypes = (np.dtype(np.float32) if is_bf16(access.dtype) else access.dtype for access in accesses)
        float_type = next(dtype for dtype in dtypes if dtype.kind == "f")
        is_long = float_type == np.float32 and any(step.primitive in _LONG_CHAINS for step in program.steps)
        widths = (_INTERLEAVED * _LANES, _LANES) if is_long and not program.sums else (_LANES,)
        self._evaluators = [_Evaluator(builder, program, accesses, float_type, numbers, lanes) for lanes in widths]

    def emit(self) -> None:
        self._loop(0, self._addresses)
        self._builder.ret_void()

    def _loop(self, axis: int, starts: Sequence[Value]) -> None:
        builder, strides = self._builder, self._strides[axis::OUTER_AXES]

        def moved(index: Value) -> list[Value]:
            is_fixed = (access.is_shared_by_rows and axis == OUTER_AXES - 1 for access in self._accesses)
            places = zip(starts, strides, is_fixed, strict=True)
            return [start if fixed else builder.add(start, builder.mul(index, step)) for start, step, fixed in places]

        if axis < OUTER_AXES - 1:
            with cgutils.for_range(builder, self._extents[axis]) as loop:
                return self._loop(axis + 1, moved(loop.index))
        done = integer(0)
        for count in (_SUMMED_ROWS, 1) if self._has_sums else (1,):
            end = builder.mul(builder.udiv(self._extents[axis], integer(count)), integer(count))
            with cgutils.for_range_slice(builder, done, end, integer(count)) as (first, _):
                self._rows([moved(builder.add(first, integer(row))) for row in range(count)])
            done = end
        return None

    def _rows(self, rows: Sequence[Sequence[Value]]) -> None:
        """Takes as much as it can with the widest vectors, and ends with a masked one. `rows` has each one's starts."""
        builder, length, done = self._builder, self._extents[-1], integer(0)
        for evaluator in self._evaluators:
            lanes, broadcast = integer(evaluator.lanes), list(map(evaluator.load_broadcast, rows))
            whole = builder.udiv(length, lanes)
            with cgutils.for_range(builder, whole, start=builder.udiv(done, lanes)) as loop:
                evaluator.evaluate(rows, broadcast, loop.index, None)
            done = builder.mul(whole, lanes)
        with builder.if_then(builder.icmp_signed("<", done, length)):
            evaluator.evaluate(rows, broadcast, whole, builder.sub(length, done))


class _Evaluator:
    """Emits the program for one vector. A comparison's result stays a vector of bits until a step needs numbers."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        program: Program,
        accesses: Sequence[Access],
        float_type: np.dtype[Any],
        numbers: Sequence[Value],
        lanes: int,
    ) -> None:
        self._builder, self._program, self._accesses, self._numbers = builder, program, accesses, numbers
        self.lanes, self._bits = lanes, ir.VectorType(ir.IntType(1), lanes)
        self._bf16 = Bf16Vectors(builder, lanes)
        self._floats, self._words, *self._arrays = (
            vectors_of(builder, dtype, lanes // 8 if dtype == np.uint8 else lanes)
            for dtype in (float_type, np.dtype(np.uint64), *(access.dtype for access in accesses))
        )

    def load_broadcast(self, starts: Sequence[Value]) -> dict[int, Value]:
        """The values of the arrays that have only one for the whole row."""
        arrays = (array for array, access in enumerate(self._accesses) if access.is_broadcast)
        return {array: self._arrays[array].load_broadcast(starts[array]) for array in arrays}

    def evaluate(
        self, rows: Sequence[Sequence[Value]], broadcast: Sequence[dict[int, Value]], index: Value, lanes: Value | None
    ) -> None:
        """Computes each row's vector of that index, or only that many lanes of it."""
        program, arrays, values = self._program, self._arrays, [list[Value]() for _ in rows]

        def address(row: int, array: int) -> Value:
            return arrays[array].address(rows[row][array], index, arrays[array].nbytes)

        if lanes is None:
            self._prefetch(rows, index)
        for step, (row, own) in product(program.steps, enumerate(values)):
            if step.primitive != "input":
                own.append(self._step(step, [own[operand] for operand in step.operands]))
            elif (array := step.attributes[0]) in broadcast[row]:
                own.append(broadcast[row][array])
            else:
                own.append(self._load(arrays[array], address(row, array), lanes))
        first_sum = len(arrays) - len(program.sums)
        for array, result in enumerate(program.results, first_sum - len(program.results)):
            is_rounded = program.steps[result].primitive == "round_to_bf16"
            for row, own in enumerate(values):
                self._store(arrays[array], address(row, array), own[result], lanes, is_rounded)
        for array, (result, summation) in enumerate(program.sums, first_sum):
            sums, mask = arrays[array], self._lane_mask(arrays[array], lanes)
            addend = self._sum([self._as_floats(own[result]) for own in values], summation, sums.type)
            sums.store(address(0, array), self._builder.fadd(sums.load(address(0, array), mask), addend), mask)

    def _prefetch(self, rows: Sequence[Sequence[Value]], index: Value) -> None:
        """Fetches what lies ahead in the order of memory, as the processor cannot follow several rows at once."""
        for vectors, access, last_row in zip(self._arrays, self._accesses, rows[-1], strict=True):
            step_bytes = len(rows) * vectors.nbytes
            for offset in range(0, step_bytes if access.is_streamed else 0, CACHE_LINE_BYTES):
                vectors.prefetch(
                    vectors.address(vectors.address(last_row, index, step_bytes), _PREFETCH_BYTES + offset)
                )

    def _sum(self, terms: list[Value], summation: Summation, wide: ir.VectorType) -> Value:
        builder = self._builder
        if summation is not Summation.NARROW:
            terms = [builder.fpext(term, wide) for term in terms]
        if summation is Summation.SQUARES:
            terms = [builder.fmul(term, term) for term in terms]
        while len(terms) > 1:
            terms = list(map(builder.fadd, terms[::2], terms[1::2]))
        return builder.fpext(terms[0], wide)

    def _load(self, vectors: Vectors, address: Value, lanes: Value | None) -> Value:
        """Loads a whole vector, or only that many lanes."""
        loaded = vectors.load(address, self._lane_mask(vectors, lanes))
        is_mask = vectors.scalar_bytes == 1
        return self._builder.bitcast(loaded, self._bits) if is_mask else loaded

    def _store(self, vectors: Vectors, address: Value, value: Value, lanes: Value | None, is_rounded: bool) -> None:
        if vectors.scalar_bytes == 1:
            bits = self._as_bits(value)
            inside = bits if lanes is None else self._builder.and_(bits, self._floats.mask_below(lanes, 0))
            stored = self._builder.bitcast(inside, vectors.type)
        else:
            stored = self._as_floats(value)
        store = vectors.store_exact if is_rounded and isinstance(vectors, Bf16Vectors) else vectors.store
        store(address, stored, self._lane_mask(vectors, lanes))

    def _lane_mask(self, vectors: Vectors, lanes: Value | None) -> Value | None:
        if lanes is None:
            return None
        if vectors.scalar_bytes == 1:
            lanes = self._builder.udiv(self._builder.add(lanes, integer(7)), integer(8))
        return vectors.mask_below(lanes, 0)

    def _step(self, step: Step, operands: list[Value]) -> Value:
        builder, floats, name = self._builder, self._floats, step.primitive
        match name:
            case "constant":
                return floats.constant(step.attributes[0])
            case "number":
                return self._numbers[step.attributes[0]]
            case "keep":
                return self._keep(*operands)
            case "where":
                return builder.select(self._as_bits(operands[0]), *map(self._as_floats, operands[1:]))
        values = list(map(self._as_floats, operands))
        if name == "round_to_bf16":
            return self._bf16.round(*values)
        if name == "pair":
            return self._bf16.pair(*values)
        if name in _INSTRUCTIONS:
            return getattr(builder, _INSTRUCTIONS[name])(*values)
        if name in _INTRINSICS:
            return floats.intrinsic(_INTRINSICS[name], *values)
        if name in _COMPARISONS:
            return builder.fcmp_ordered(_COMPARISONS[name], *values)
        if name in ("maximum", "minimum"):
            first, second = values
            wins = builder.fcmp_ordered(">" if name == "maximum" else "<", first, second)
            return builder.select(builder.or_(wins, builder.fcmp_unordered("!=", first, first)), first, second)
        return sigmoid(floats, *values) if name == "sigmoid" else transcendental(floats, name, *values)

    def _keep(self, keys: Value, positions: Value, salt: Value, threshold: Value) -> Value:
        builder, words = self._builder, self._words
        salt, threshold = (words.broadcast(builder.fptosi(number, words.scalar)) for number in (salt, threshold))
        bits = self._derive(self._derive(keys, salt), builder.zext(positions, words.type))
        return builder.icmp_signed(">=", builder.lshr(bits, words.constant(32)), threshold)

    def _derive(self, key: Value, counter: Value) -> Value:
        """As `graph.rng.derive`."""
        builder, constant = self._builder, self._words.constant
        bits = builder.add(key, builder.mul(builder.add(counter, constant(1)), constant(GOLDEN_GAMMA)))
        for shift, multiplier in _MIXING_ROUNDS:
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, constant(shift))), constant(multiplier))
        return bits

    def _as_floats(self, value: Value) -> Value:
        builder, floats = self._builder, self._floats
        if value.type == ir.DoubleType():
            return floats.broadcast(value if floats.scalar_bytes == 8 else builder.fptrunc(value, floats.scalar))
        return value if value.type == floats.type else builder.select(value, floats.constant(1), floats.constant(0))

    def _as_bits(self, value: Value) -> Value:
        if value.type == self._bits:
            return value
        return self._builder.fcmp_unordered("!=", self._as_floats(value), self._floats.constant(0))
