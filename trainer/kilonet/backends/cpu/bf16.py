"""bf16 in generated code. It is the upper half of a float32, and all arithmetic but a GEMM's is done in float32.

A *pair* is two bf16 values that are neighbours along a GEMM's K, in one 32-bit word with the earlier one in its lower
half. `vdpbf16ps` multiplies pairs, so a GEMM of pairs has the layout and the loops of a float32 GEMM with half the K.
"""

from typing import Any

import numba
import numpy as np

from kilonet.backends.cpu.simd import Value, Vectors
from kilonet.graph.expressions import Expression, apply

PAIR = np.dtype(np.uint32)
# numba has no bf16, so a compiled loop gets such an array as its bits.
BITS = np.dtype(np.uint16)

_UPPER_HALF, _QUIET_NAN = 0xFFFF0000, 0x7FC00000


def is_bf16(dtype: np.dtype[Any]) -> bool:
    """No other dtype here has that size. Naming it would import its library, which is slow."""
    return dtype.itemsize == BITS.itemsize


def rounded(x: Expression) -> Expression:
    """The nearest bf16 value. This primitive and the next are known only to the CPU's generated loops."""
    return apply("round_to_bf16", x) if x.inputs else x


def pair_of(earlier: Expression, later: Expression) -> Expression:
    """The float32 whose bits are the pair of two bf16 values."""
    return apply("pair", earlier, later)


class Bf16Vectors(Vectors):
    """Vectors that are bf16 in memory and float32 in registers."""

    def __init__(self, builder: Any, lanes: int) -> None:
        super().__init__(builder, numba.uint16, lanes)
        self._floats, self._words = Vectors(builder, numba.float32, lanes), Vectors(builder, numba.uint32, lanes)

    def load(self, address: Value, mask: Value = None) -> Value:
        return self._widened(super().load(address, mask))

    def load_broadcast(self, address: Value) -> Value:
        return self._widened(super().load_broadcast(address))

    def store(self, address: Value, vector: Value, mask: Value = None) -> None:
        self.store_exact(address, self.round(vector), mask)

    def store_exact(self, address: Value, vector: Value, mask: Value = None) -> None:
        """Stores values that need no rounding."""
        super().store(address, self.builder.trunc(self._upper_halves(vector), self.type), mask)

    def round(self, vector: Value) -> Value:
        """Ties go to even. `vcvtneps2bf16` is not used, as it would flush subnormal values on some processors only."""
        builder, constant = self.builder, self._words.constant
        half = builder.add(builder.and_(self._upper_halves(vector), constant(1)), constant(0x7FFF))
        nearest = builder.and_(builder.add(builder.bitcast(vector, self._words.type), half), constant(_UPPER_HALF))
        # The carry could turn a NaN into an infinity or a zero.
        is_nan = builder.fcmp_unordered("uno", vector, vector)
        return builder.bitcast(builder.select(is_nan, constant(_QUIET_NAN), nearest), self._floats.type)

    def pair(self, earlier: Value, later: Value) -> Value:
        words = self.builder.or_(self._upper_halves(earlier), self.builder.bitcast(later, self._words.type))
        return self.builder.bitcast(words, self._floats.type)

    def _upper_halves(self, vector: Value) -> Value:
        return self.builder.lshr(self.builder.bitcast(vector, self._words.type), self._words.constant(16))

    def _widened(self, bits: Value) -> Value:
        words = self.builder.shl(self.builder.zext(bits, self._words.type), self._words.constant(16))
        return self.builder.bitcast(words, self._floats.type)


def vectors_of(builder: Any, dtype: np.dtype[Any], lanes: int) -> Vectors:
    """The vectors with which to load and store an array of that dtype."""
    return Bf16Vectors(builder, lanes) if is_bf16(dtype) else Vectors(builder, numba.from_dtype(dtype), lanes)


def multiply_add_pairs(floats: Vectors, left: Value, right: Value, addend: Value) -> Value:
    """`vdpbf16ps`: in each lane, adds the product of the later values and then that of the earlier ones.

    Each is a float32 multiply-add that takes subnormal values as zero. This is the signature of LLVM 15, which later
    versions upgrade to vectors of bfloat as they parse it.
    """
    return floats.call(f"llvm.x86.avx512bf16.dpbf16ps.{8 * floats.nbytes}", floats.type, addend, left, right)
