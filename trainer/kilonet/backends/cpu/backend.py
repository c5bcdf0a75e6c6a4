"""The CPU's implementation of `Backend`. Importing it registers all the CPU ops."""

import math
import platform
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numba
import numpy as np
from numpy.typing import DTypeLike

from kilonet.backends.base import (
    Backend,
    Call,
    Feed,
    HostCallback,
    Images,
    Limits,
    Reader,
    Stream,
    StreamEvent,
    chain_calls,
)
from kilonet.backends.cpu import simd
from kilonet.backends.cpu.bf16 import PAIR, is_bf16
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.gemm import TILE_ROWS, gemm, panels_shape
from kilonet.backends.cpu.network_thread import NetworkThread
from kilonet.backends.cpu.scratch import Scratch, aligned_zeros
from kilonet.backends.cpu.simd import VECTOR_BYTES
from kilonet.backends.cpu.threads import Threads
from kilonet.backends.stopwatches import HostStopwatch
from kilonet.backends.target import cpu_target
from kilonet.errors import InputError
from kilonet.graph.ops import Op
from kilonet.graph.tensor import HostArray, Tensor
from kilonet.host.formatting import counted
from kilonet.host.modules import import_submodules
from kilonet.host.resources import available_bytes

import_submodules("kilonet.backends.cpu")

# For measuring the limits: a GEMM that fits the cache, and a copy that does not.
_GEMM_SIDE, _GEMM_REPEATS = 192, 200
_COPY_BYTES = 256 << 20
# Smaller blocks are allocated without a look at the free memory.
_UNCHECKED_BYTES = 16 << 20


class CpuBackend(Backend[HostArray]):
    """Runs ops on NumPy arrays, in float32 or bf16 for training, or in float64 as the tests' reference."""

    on_host = uses_host_memory = True
    queues_work = False

    def __init__(self, dtype: DTypeLike = np.float32, threads: int = 1) -> None:
        self.target = cpu_target(dtype)
        self._in_bf16 = is_bf16(self.storage.operand)
        self._products = "vdpbf16ps" if simd.HAS_BF16_PRODUCTS else "software"
        precision = f"bf16 by {self._products}" if self._in_bf16 else self.storage.operand
        self.description = f"cpu ({precision}, {8 * VECTOR_BYTES}-bit vectors, {counted(threads, 'thread')})"
        self._threads = Threads(threads)
        self._scratch = Scratch(self.storage.floating)
        self._network = NetworkThread()

    def environment(self) -> dict[str, str]:
        extensions = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
        return {
            "device": "cpu",
            "precision": "bf16" if self._in_bf16 else "fp32",
            **({"the method for bf16 products": self._products} if self._in_bf16 else {}),
            "instruction set": " ".join([platform.machine(), *extensions]),
            "numba": numba.__version__,
        }

    def free_bytes(self) -> int:
        return available_bytes()

    def zeros(self, nbytes: int) -> HostArray:
        # Linux would grant the block, and kill the process once it is used.
        if nbytes > _UNCHECKED_BYTES and nbytes > (free := self.free_bytes()):
            raise InputError(
                f"this needs a block of {nbytes / 2**30:.1f} GiB, and the machine has {free / 2**30:.1f} GiB free; "
                "lower micro_batch or image_size, or take a smaller model"
            )
        return aligned_zeros(nbytes)

    def view(self, block: HostArray, offset_bytes: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
        end = offset_bytes + math.prod(shape) * dtype.itemsize
        return block.view(np.uint8)[offset_bytes:end].view(dtype).reshape(shape)

    def write(self, target: HostArray, values: HostArray) -> None:
        target[...] = values

    def feeder(self, targets: Sequence[HostArray]) -> Feed:
        def feed(values: Sequence[Images]) -> None:
            for target, value in zip(targets, values, strict=True):
                target[...] = value

        return feed

    def read(self, source: HostArray) -> HostArray:
        return source.copy()

    def reader(self, source: HostArray) -> Reader:
        copy = np.empty_like(source)
        return Reader(partial(np.copyto, copy, source), lambda: copy)

    def host_callback(self, array: HostArray, edit: HostCallback) -> Call:
        return self._network.deferred(partial(edit, array, self._network.pause))

    def stream_event(self, recording: Stream, waiting: Stream) -> StreamEvent:
        nothing = chain_calls(())
        return StreamEvent(nothing, self._network.wait if recording is Stream.NETWORK else nothing)

    def stopwatch(self) -> HostStopwatch:
        return HostStopwatch()

    def synchronize(self) -> None:
        self._network.wait()

    def prepare(self, ops: Sequence[Op]) -> None:
        """Does nothing, as each loop is compiled when it is first needed."""

    def bind(self, op: Op, array_of: Callable[[Tensor], HostArray], stream: Stream = Stream.COMPUTE) -> list[Call]:
        dtype, epilogue = self.storage.floating, op.parts().get("epilogue")
        binder = Binder(array_of, self._threads, self._scratch, dtype.type, self._in_bf16, op.outputs())
        if stream is Stream.NETWORK:
            alone = replace(binder, threads=Threads(1), scratch=Scratch(dtype))
            return [self._network.deferred(chain_calls(bind(op, alone)))]
        # An epilogue's channel sum is a pass of its own here, as all that it reads is stored.
        parts = op, *(epilogue.parts().values() if epilogue else ())
        return [chain_calls([call for part in parts for call in bind(part, binder)])]

    def replayable(self, calls: Sequence[Call]) -> Call:
        return chain_calls(calls)

    def seconds_for_each(self, calls: Sequence[Call]) -> list[float]:
        return [timeit.timeit(call, number=1) for call in calls]

    def measure_limits(self) -> Limits:
        count = self._threads.count
        rows, dtype, in_pairs = 16 * TILE_ROWS, self.storage.floating, self._in_bf16 and simd.HAS_BF16_PRODUCTS
        shapes = (rows, _GEMM_SIDE), panels_shape(_GEMM_SIDE, _GEMM_SIDE, dtype), (rows, _GEMM_SIDE)
        forms = list(zip(shapes, (PAIR, PAIR, dtype) if in_pairs else (dtype,) * 3, strict=True))
        operands = [[self.view(self.zeros(8 * math.prod(form[0])), 0, *form) for form in forms] for _ in range(count)]
        blocks = np.ones((count, 2, _COPY_BYTES // count), np.uint8)
        multiply = self._threads.parallel([[gemm(left, right, out)] * _GEMM_REPEATS for left, right, out in operands])
        copy = self._threads.parallel([[partial(np.copyto, *pair)] for pair in blocks])
        multiply_s, copy_s = (min(self.seconds_for_each([call] * 5)) for call in (multiply, copy))
        flops = count * _GEMM_REPEATS * (4 if in_pairs else 2) * rows * _GEMM_SIDE**2
        return Limits(flops / multiply_s, blocks.nbytes / copy_s)
