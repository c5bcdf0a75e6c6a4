"""Scratch memory, which ops share by name and use only while they run.

A per-thread buffer has the thread in its name.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kilonet.backends.cpu.gemm import PANEL_BYTES, panels_shape
from kilonet.backends.cpu.simd import CACHE_LINE_BYTES
from kilonet.graph.tensor import HostArray, round_up

# Calls that were bound before a buffer grew keep the old one. Untouched pages cost nothing, so buffers start large.
_MIN_BYTES = 16 << 20


def aligned_zeros(nbytes: int) -> HostArray:
    """Allocates zeroed bytes that start on a cache line."""
    block = np.zeros(nbytes + CACHE_LINE_BYTES, np.uint8)
    start = -block.ctypes.data % CACHE_LINE_BYTES
    return block[start : start + nbytes]


class Scratch:
    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        self._buffers: dict[object, HostArray] = {}

    def take(self, name: object, *shape: int, dtype: DTypeLike | None = None) -> HostArray:
        """Returns the named buffer as an array of that shape.

        A buffer is zero when first allocated, and later holds what its last user left.
        """
        element = np.dtype(dtype or self._dtype)
        nbytes = math.prod(shape) * element.itemsize
        if name not in self._buffers or self._buffers[name].nbytes < nbytes:
            self._buffers[name] = aligned_zeros(max(4 * nbytes, _MIN_BYTES))
        return np.ndarray(shape, element, self._buffers[name])

    def panels_for(self, name: object, matrix: HostArray) -> HostArray:
        return self.take(name, *panels_shape(len(matrix), matrix.shape[1], matrix.dtype), dtype=matrix.dtype)

    def padded_rows(self, name: object, rows: int, columns: int) -> HostArray:
        """Returns a contiguous matrix with at least that many columns.

        Its rows hold whole panels, and take an odd number of cache lines, so that a column uses every cache set.
        """
        size = self._dtype.itemsize
        return self.take(name, rows, (round_up(columns * size, PANEL_BYTES) | CACHE_LINE_BYTES) // size)

    def padded_planes(self, name: object, planes: int, *shape: int) -> HostArray:
        """Returns `planes` contiguous arrays of that shape, spaced as the rows of `padded_rows` are."""
        return self.padded_rows(name, planes, math.prod(shape))[:, : math.prod(shape)].reshape(planes, *shape)
