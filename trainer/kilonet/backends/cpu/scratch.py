"""Memory that any op may use while it runs, by name. A thread's own has the thread's number in its name."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kilonet.backends.cpu.products import PANEL_BYTES, panels_shape
from kilonet.backends.cpu.simd import CACHE_LINE_BYTES
from kilonet.graph.tensor import HostArray, round_up

# Calls that were bound before a buffer grew keep the old one. Untouched pages cost nothing, so buffers start large.
_LEAST_BYTES = 16 << 20


def aligned_zeros(nbytes: int) -> HostArray:
    block = np.zeros(nbytes + CACHE_LINE_BYTES, np.uint8)
    start = -block.ctypes.data % CACHE_LINE_BYTES
    return block[start : start + nbytes]


class Scratch:
    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        self._buffers: dict[object, HostArray] = {}

    def take(self, name: object, *shape: int, dtype: DTypeLike | None = None) -> HostArray:
        """It starts as zeros. A whole panel may be read from anywhere in it."""
        own = np.dtype(dtype or self._dtype)
        nbytes = math.prod(shape) * own.itemsize + PANEL_BYTES
        if name not in self._buffers or self._buffers[name].nbytes < nbytes:
            self._buffers[name] = aligned_zeros(max(4 * nbytes, _LEAST_BYTES))
        return np.ndarray(shape, own, self._buffers[name])

    def panels_for(self, name: object, matrix: HostArray) -> HostArray:
        return self.take(name, *panels_shape(len(matrix), matrix.shape[1], matrix.dtype))

    def spaced_rows(self, name: object, rows: int, columns: int) -> HostArray:
        """Contiguous, with spare columns: room for whole panels, and an odd number of cache lines to use every set."""
        size = self._dtype.itemsize
        return self.take(name, rows, (round_up(columns * size, PANEL_BYTES) | CACHE_LINE_BYTES) // size)

    def spaced(self, name: object, planes: int, *shape: int) -> HostArray:
        """Contiguous arrays of that shape, which lie apart as such rows do."""
        return self.spaced_rows(name, planes, math.prod(shape))[:, : math.prod(shape)].reshape(planes, *shape)
