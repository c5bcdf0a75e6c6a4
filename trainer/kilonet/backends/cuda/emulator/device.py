"""The emulated device. Queued work runs only when the host waits, so a missing wait shows as stale data."""

import ctypes
import platform
import threading
from collections import deque
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cuda.device import Argument, Device, DeviceArray, Launch, encode
from kilonet.backends.cuda.emulator import build
from kilonet.backends.cuda.sources import Module
from kilonet.errors import InputError
from kilonet.graph.tensor import HostArray

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_THREADS = 1024
_MAX_SHARED_BYTES = 99 * 1024
_ALIGNMENT_BYTES = 256
# All ones are NaN in both float formats.
_POISON = 0xFF
# The runtime keeps a launch's state in globals.
_ONE_LAUNCH = threading.Lock()


class KernelError(RuntimeError):
    """A launch or a kernel did what CUDA forbids or leaves undefined."""


class _Parameter(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_char), ("bytes", ctypes.c_int))


class _Kernel(ctypes.Structure):
    _fields_ = (
        ("call", ctypes.c_void_p),
        ("max_threads", ctypes.c_int),
        ("parameter_count", ctypes.c_int),
        ("parameters", ctypes.POINTER(_Parameter)),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.POINTER(_Kernel)),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("arrays", ctypes.POINTER(ctypes.c_size_t)),
        ("array_count", ctypes.c_int),
        ("grid", ctypes.c_uint * 3),
        ("threads", ctypes.c_int),
        ("shared_bytes", ctypes.c_int),
        ("reverse", ctypes.c_int),
    )


class EmulatedDevice(Device):
    name = "cuda-emu"
    capability = 80
    is_emulated = True

    def __init__(self) -> None:
        if build.compiler_version() is None:
            raise InputError(f"--device cuda-emu needs g++. {build.INSTALL_HINT}")
        self.reverse = False  # runs blocks, warps and lanes last to first
        self.bank_conflicts = 0  # in ldmatrix, so far
        self._libraries: dict[Module, ctypes.CDLL] = {}
        self._pinned: WeakValueDictionary[int, HostArray] = WeakValueDictionary()
        self._queue: deque[Call] = deque()
        self._finished = 0

    def environment(self) -> dict[str, str]:
        return {"device": self.name, "compiler": f"{build.compiler_version()} for {platform.machine()}"}

    def allocate(self, nbytes: int) -> DeviceArray:
        block = np.full(nbytes + 2 * _ALIGNMENT_BYTES, _POISON, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % _ALIGNMENT_BYTES
        return DeviceArray(address, (nbytes,), block.dtype, block)

    def allocate_pinned(self, nbytes: int) -> HostArray:
        pinned = np.full(nbytes, _POISON, np.uint8)
        self._pinned[pinned.ctypes.data] = pinned
        return pinned

    def clear(self, target: DeviceArray) -> None:
        self._queue.append(lambda: ctypes.memset(target.address, 0, target.nbytes))

    def upload(self, target: DeviceArray, pinned: HostArray) -> None:
        self._check_copy(pinned, target)
        self._queue.append(lambda: ctypes.memmove(target.address, pinned.ctypes.data, target.nbytes))

    def download(self, pinned: HostArray, source: DeviceArray) -> None:
        self._check_copy(pinned, source)
        self._queue.append(lambda: ctypes.memmove(pinned.ctypes.data, source.address, source.nbytes))

    def bind(self, launch: Launch) -> Call:
        if launch.module not in self._libraries:
            self._libraries[launch.module] = build.load_module(launch.module)
        library = self._libraries[launch.module]
        library.run_launch.restype = ctypes.c_char_p
        kernel = _Kernel.in_dll(library, f"kernel_{launch.kernel}")
        _check_launch(launch, kernel)
        values = [encode(argument) for argument in launch.arguments]
        return partial(self._queue.append, partial(self._run, library, kernel, launch, values))

    def record_event(self) -> Call:
        return partial(self._run_until, self._finished + len(self._queue))

    def _run_until(self, position: int) -> None:
        while self._finished < position:
            self._finished += 1
            self._queue.popleft()()

    def _run(self, library: Any, kernel: _Kernel, launch: Launch, values: list[HostArray]) -> None:
        arrays = [argument for argument in launch.arguments if isinstance(argument, DeviceArray)]
        extents = [number for array in arrays for number in (array.address, array.nbytes)]
        description = _Launch(
            ctypes.pointer(kernel),
            (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values)),
            (ctypes.c_size_t * len(extents))(*extents),
            *(len(arrays), launch.grid, launch.threads, launch.shared_bytes, self.reverse),
        )
        conflicts = ctypes.c_int64()
        with _ONE_LAUNCH:
            failure = library.run_launch(ctypes.byref(description), ctypes.byref(conflicts))
        if failure:
            raise KernelError(f"{launch.kernel}: {failure.decode()}")
        self.bank_conflicts += conflicts.value

    def _check_copy(self, pinned: HostArray, array: DeviceArray) -> None:
        if pinned.ctypes.data not in self._pinned or pinned.nbytes != array.nbytes:
            raise KernelError(f"a copy of {array.nbytes} bytes needs as many bytes of pinned host memory")


def _check_launch(launch: Launch, kernel: _Kernel) -> None:
    if not all(0 < extent <= limit for extent, limit in zip(launch.grid, _MAX_GRID, strict=True)):
        raise KernelError(f"{launch.kernel}: the grid {launch.grid} is outside CUDA's limits")
    if launch.threads % 32 or not 0 < launch.threads <= min(kernel.max_threads, _MAX_THREADS):
        raise KernelError(f"{launch.kernel}: {launch.threads} threads are not whole warps within its launch bounds")
    if launch.shared_bytes > _MAX_SHARED_BYTES:
        raise KernelError(f"{launch.kernel}: {launch.shared_bytes} bytes of shared memory are more than sm_86 has")
    if len(launch.arguments) != kernel.parameter_count:
        raise KernelError(f"{launch.kernel}: takes {kernel.parameter_count} arguments, not {len(launch.arguments)}")
    for index, argument in enumerate(launch.arguments):
        wanted = kernel.parameters[index].kind.decode(), kernel.parameters[index].bytes
        given = _describe(argument) or ("p", wanted[1])
        if given != wanted:
            raise KernelError(f"{launch.kernel}: argument {index} should have kind and size {wanted}, not {given}")


def _describe(argument: Argument) -> tuple[str, int] | None:
    if argument is None:
        return None
    if isinstance(argument, DeviceArray):
        return "p", argument.dtype.itemsize
    value = encode(argument)
    return {"f": "f", "V": "s"}.get(value.dtype.kind, "i"), value.nbytes
