"""Host memory, and the table of CPU ops."""

import math
import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from numpy.typing import DTypeLike
from threadpoolctl import threadpool_info, threadpool_limits

from kilonet.backends.base import Backend, Call
from kilonet.backends.cpu import (  # noqa: F401  (each module registers its ops)
    batch_norm,
    blas,
    convolution,
    elementwise,
    local_response,
    loss,
    pooling,
    update,
)
from kilonet.backends.cpu.binding import Binder, Scratch, bind
from kilonet.backends.cpu.threads import Threads
from kilonet.graph.ops import Op
from kilonet.graph.tensor import HostArray, Tensor, host_storage

_CACHE_LINE_BYTES = 64


class CpuBackend(Backend[HostArray]):
    """float32, or float64 for checking gradients."""

    on_host = True

    def __init__(self, dtype: DTypeLike = np.float32, threads: int = 1) -> None:
        self.storage = host_storage(dtype)
        real = self.storage.real
        self.description = f"cpu ({real}, {threads} thread{'s' * (threads > 1)})"
        self._threads = Threads(threads)
        self._scratch = Scratch(real)
        # Threaded BLAS changes its bits with the thread count.
        blas.load()
        threadpool_limits(1, "blas")

    def environment(self) -> dict[str, str]:
        libraries = (found for found in threadpool_info() if found["user_api"] == "blas")
        names = {
            " ".join(str(found.get(key)) for key in ("internal_api", "version", "architecture")) for found in libraries
        }
        extensions = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
        return {
            "device": "cpu",
            "precision": "fp32",
            "instruction set": " ".join([platform.machine(), *extensions]),
            "BLAS": ", ".join(sorted(names)),
            "numba": numba.__version__,
        }

    def zeros(self, nbytes: int) -> HostArray:
        block = np.zeros(nbytes + _CACHE_LINE_BYTES, np.uint8)
        start = -block.ctypes.data % _CACHE_LINE_BYTES
        return block[start : start + nbytes]

    def view(self, block: HostArray, offset_bytes: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
        end = offset_bytes + math.prod(shape) * dtype.itemsize
        return block.view(np.uint8)[offset_bytes:end].view(dtype).reshape(shape)

    def write(self, target: HostArray, values: HostArray) -> None:
        target[...] = values

    def read(self, source: HostArray) -> HostArray:
        return source.copy()

    def reader(self, source: HostArray) -> Callable[[], HostArray]:
        return partial(np.positive, source, out=np.empty_like(source))

    def edit_on_host(self, array: HostArray, edit: Callable[[HostArray], None]) -> None:
        edit(array)

    def synchronize(self) -> None:
        """Every call has finished by the time it returns."""

    def bind(self, op: Op, array_of: Callable[[Tensor], HostArray]) -> list[Call]:
        return bind(op, Binder(array_of, self._threads, self._scratch, self.storage.real.type))
