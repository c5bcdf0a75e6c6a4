"""Explicit SIMD code, for the few loops in which the compiler cannot be trusted to allocate registers.

An intrinsic's generator runs while numba compiles, and emits LLVM instructions through `Vectors`. So its Python loops
are unrolled, and its lists of values become registers. Addresses and strides are in bytes. An intrinsic's `like`
argument is an array that only supplies the dtype.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

Value = Any  # an LLVM value

# The processor that numba compiles for.
CPU_NAME: str = numba.config.CPU_NAME or binding.get_host_cpu_name()
CPU_FEATURES: str = numba.config.CPU_FEATURES
if CPU_FEATURES is None:
    CPU_FEATURES = binding.get_host_cpu_features().flatten()
_HAS = {feature[1:] for feature in CPU_FEATURES.split(",") if feature.startswith("+")}

VECTOR_BYTES = 64 if "avx512f" in _HAS else 32 if "avx" in _HAS else 16
CACHE_LINE_BYTES = 64
REGISTERS = 32 if _HAS & {"avx512f", "neon"} else 16
HAS_BF16_PRODUCTS = {"avx512f", "avx512bf16"} <= _HAS

_FLOATS = {32: ir.FloatType(), 64: ir.DoubleType()}


def integer(value: int) -> Value:
    return ir.IntType(64)(value)


def carried_loop(
    builder: Any, count: Value, initial: Sequence[Value], body: Callable[[Value, list[Value]], list[Value]]
) -> list[Value]:
    """Emits `values = body(index, values)` for each index below `count`, which is positive. They stay in registers."""
    before, loop = builder.block, builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    starts = integer(0), *initial
    index, *values = carried = [builder.phi(start.type) for start in starts]
    results, following = body(index, values), builder.add(index, integer(1))
    for value, start, result in zip(carried, starts, (following, *results), strict=True):
        value.add_incoming(start, before)
        value.add_incoming(result, builder.block)
    after = builder.append_basic_block()
    latch = builder.cbranch(builder.icmp_signed("<", following, count), loop, after)
    # Unrolled, as LLVM would have it for AMD's Zen 3, a loop that fills the registers spills, and runs at half speed.
    options = builder.module.add_metadata([f"loop {len(builder.module.metadata)}"])
    options.operands = options, builder.module.add_metadata(["llvm.loop.unroll.disable"])
    latch.set_metadata("llvm.loop", options)
    builder.position_at_end(after)
    return results


@intrinsic
def sum_step(_: Any, total: Any, term: Any) -> Any:
    """total + term, in a sum that the compiler may spread over vector lanes. Its order depends on its length alone."""

    def generate(context: Any, builder: Any, signature: Any, arguments: list[Value]) -> Value:
        return builder.fadd(*arguments, flags=("reassoc",))

    return total(total, total), generate


class Vectors:
    """Emits LLVM vector instructions for one of numba's scalar types. By default a vector fills a register."""

    def __init__(self, builder: Any, dtype: Any, lanes: int | None = None) -> None:
        is_float = isinstance(dtype, numba.types.Float)
        self.builder, self.scalar = builder, _FLOATS[dtype.bitwidth] if is_float else ir.IntType(dtype.bitwidth)
        self.scalar_bytes: int = dtype.bitwidth // 8
        self.lanes = lanes or VECTOR_BYTES // self.scalar_bytes
        self.nbytes = self.lanes * self.scalar_bytes
        self.type = ir.VectorType(self.scalar, self.lanes)
        self._name = f"v{self.lanes}{'f' if is_float else 'i'}{dtype.bitwidth}"

    def address(self, base: Value, index: Value | int, stride: Value | int = 1) -> Value:
        index, stride = (integer(factor) if isinstance(factor, int) else factor for factor in (index, stride))
        return self.builder.add(base, self.builder.mul(index, stride))

    def constant(self, value: float) -> Value:
        return self.type([self.scalar(value)] * self.lanes)

    def load(self, address: Value, mask: Value = None) -> Value:
        pointer = self.builder.inttoptr(address, self.type.as_pointer())
        if mask is None:
            return self.builder.load(pointer, align=self.scalar_bytes)
        alignment = ir.IntType(32)(self.scalar_bytes)
        return self.call(f"llvm.masked.load.{self._name}.p0", self.type, pointer, alignment, mask, self.constant(0))

    def store(self, address: Value, vector: Value, mask: Value = None) -> None:
        pointer = self.builder.inttoptr(address, self.type.as_pointer())
        if mask is None:
            self.builder.store(vector, pointer, align=self.scalar_bytes)
        else:
            alignment = ir.IntType(32)(self.scalar_bytes)
            self.call(f"llvm.masked.store.{self._name}.p0", ir.VoidType(), vector, pointer, alignment, mask)

    def broadcast(self, scalar: Value) -> Value:
        empty = ir.VectorType(scalar.type, self.lanes)(ir.Undefined)
        return self.shuffle(self.builder.insert_element(empty, scalar, integer(0)), empty, [0] * self.lanes)

    def load_broadcast(self, address: Value) -> Value:
        return self.broadcast(self.builder.load(self.builder.inttoptr(address, self.scalar.as_pointer())))

    def prefetch(self, address: Value) -> None:
        """Prefetches into L2. Any address will do, as a prefetch never faults."""
        pointer, flag = self.builder.inttoptr(address, ir.IntType(8).as_pointer()), ir.IntType(32)
        to_read, locality, of_data = flag(0), flag(2), flag(1)
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, to_read, locality, of_data)

    def shuffle(self, first: Value, second: Value, indices: Sequence[int]) -> Value:
        """Picks lanes from two vectors. `indices` count through the first's lanes and then the second's."""
        return self.builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(indices))(list(indices)))

    def mask_below(self, end: Value, first: int) -> Value:
        """A mask of the lanes whose number is below `end`, where lanes are numbered from `first`."""
        numbers = ir.VectorType(ir.IntType(32), self.lanes)(list(range(first, first + self.lanes)))
        return self.builder.icmp_signed("<", numbers, self.broadcast(self.builder.trunc(end, ir.IntType(32))))

    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        return self.intrinsic("fmuladd", left, right, addend)

    def intrinsic(self, name: str, *operands: Value) -> Value:
        """Applies one of LLVM's functions of vectors, such as sqrt."""
        return self.call(f"llvm.{name}.{self._name}", self.type, *operands)

    def call(self, name: str, result: Any, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)
