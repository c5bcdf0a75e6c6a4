"""Host memory, and the table of CPU ops."""

import math
import platform
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numba
import numpy as np
from numpy.typing import DTypeLike
from threadpoolctl import threadpool_info, threadpool_limits

from kilonet.backends.base import Backend, Call, Feed, Handover, Limits, Stream, in_turn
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
from kilonet.backends.target import cpu_target
from kilonet.graph.operation import Op
from kilonet.graph.tensor import HostArray, Tensor

_CACHE_LINE_BYTES = 64
# For measuring the limits: a product that fits the cache, and a copy that does not.
_PRODUCT_SIDE = 768
_COPY_BYTES = 256 << 20


class CpuBackend(Backend[HostArray]):
    """float32, or float64 for checking gradients."""

    on_host = True

    def __init__(self, dtype: DTypeLike = np.float32, threads: int = 1) -> None:
        self.target = cpu_target(dtype)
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

    def free_bytes(self) -> None:
        return None

    def zeros(self, nbytes: int) -> HostArray:
        block = np.zeros(nbytes + _CACHE_LINE_BYTES, np.uint8)
        start = -block.ctypes.data % _CACHE_LINE_BYTES
        return block[start : start + nbytes]

    def view(self, block: HostArray, offset_bytes: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
        end = offset_bytes + math.prod(shape) * dtype.itemsize
        return block.view(np.uint8)[offset_bytes:end].view(dtype).reshape(shape)

    def write(self, target: HostArray, values: HostArray) -> None:
        target[...] = values

    def feeder(self, targets: Sequence[HostArray]) -> Feed:
        def feed(values: Sequence[HostArray]) -> None:
            for target, own in zip(targets, values, strict=True):
                target[...] = own

        return feed

    def read(self, source: HostArray) -> HostArray:
        return source.copy()

    def reader(self, source: HostArray) -> Callable[[], HostArray]:
        return partial(np.positive, source, out=np.empty_like(source))

    def host_editor(self, array: HostArray, edit: Callable[[HostArray], None]) -> Call:
        return partial(edit, array)

    def handover(self, giver: Stream, taker: Stream) -> Handover:
        return Handover(self.synchronize, self.synchronize)

    def synchronize(self) -> None:
        """Every call has finished by the time it returns."""

    def prepare(self, ops: Sequence[Op]) -> None:
        """numba compiles a loop at its first call."""

    def bind(self, op: Op, array_of: Callable[[Tensor], HostArray], stream: Stream = Stream.COMPUTE) -> list[Call]:
        return [in_turn(bind(op, Binder(array_of, self._threads, self._scratch, self.storage.real.type)))]

    def replayable(self, calls: Sequence[Call]) -> Call:
        return in_turn(calls)

    def seconds_for_each(self, calls: Sequence[Call]) -> list[float]:
        return [timeit.timeit(call, number=1) for call in calls]

    def measure_limits(self) -> Limits:
        count = self._threads.count
        squares = np.ones((count, 3, _PRODUCT_SIDE, _PRODUCT_SIDE), self.storage.real)
        blocks = np.ones((count, 2, _COPY_BYTES // count), np.uint8)
        multiply = self._threads.share([[partial(np.matmul, *own)] for own in squares])
        copy = self._threads.share([[partial(np.copyto, *own)] for own in blocks])
        multiply_s, copy_s = (min(self.seconds_for_each([call] * 5)) for call in (multiply, copy))
        return Limits(count * 2 * _PRODUCT_SIDE**3 / multiply_s, blocks.nbytes / copy_s)
