"""Simulated device memory and pinned memory. Both are host pages, which cost nothing until they are touched."""

import ctypes
import mmap

import numpy as np

from tests.simulated_gpu.errors import SimulationError

# NaN in both float formats, so that reading what nobody wrote shows in the result.
_POISON = 0xFF
_MAP_NORESERVE = 0x4000


class Memory:
    """The live allocations of one GPU, or the pinned ones of the host."""

    def __init__(self):
        self._pages, self._ranges = {}, None
        self.used_bytes = 0

    def allocate(self, nbytes, *, poisoned):
        # A page more, so that a small overrun never lands in the next allocation.
        pages = mmap.mmap(-1, nbytes + mmap.PAGESIZE, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        if poisoned:
            ctypes.memset(address, _POISON, nbytes)
        self._pages[address], self._ranges = (pages, nbytes), None
        self.used_bytes += nbytes
        return address

    def owns(self, address):
        return address in self._pages

    def free(self, address):
        pages, nbytes = self._pages.pop(address)
        self._ranges = None
        self.used_bytes -= nbytes
        pages.close()

    def ranges(self):
        """Returns a sorted row of (start, end) for each allocation."""
        if (ranges := self._ranges) is None:
            rows = sorted((start, start + nbytes) for start, (_, nbytes) in self._pages.copy().items())
            ranges = self._ranges = np.array(rows, np.uint64).reshape(-1, 2)
        return ranges

    def check(self, address, nbytes, what):
        ranges = self.ranges()
        index = np.searchsorted(ranges[:, 0], np.uint64(address), "right") - 1
        if index < 0 or address + nbytes > int(ranges[index, 1]):
            raise SimulationError(f"{nbytes} bytes at {address:#x} are not within one allocation of {what}")
