"""Calls a compiled kernel, once its launch has been checked against CUDA's limits and the kernel's parameters."""

import ctypes
import threading
from fnmatch import fnmatchcase
from typing import NamedTuple

from kilonet.backends.cuda.emulator.errors import KernelError
from kilonet.backends.cuda.launch import Argument, DeviceArray, Launch, encode

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_THREADS = 1024
# The runtime keeps a launch's state in globals.
_ONE_LAUNCH = threading.Lock()


class Counts(NamedTuple):
    """What the emulator measured in one launch."""

    kernel: str
    bytes_moved: int  # distinct bytes read plus distinct bytes written, in global memory
    bank_conflicts: int  # extra passes that shared-memory accesses would need


class _Kernel(ctypes.Structure):
    _fields_ = (
        ("call", ctypes.c_void_p),
        ("max_threads", ctypes.c_int),
        ("parameter_count", ctypes.c_int),
        ("parameters", ctypes.POINTER(ctypes.c_char_p)),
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
        ("counting", ctypes.c_int),
    )


class BoundKernel:
    """A compiled kernel with the arguments of one launch. Creating it checks the launch."""

    def __init__(self, library: ctypes.CDLL, launch: Launch) -> None:
        self._launch, self._run_launch = launch, library.run_launch
        self._run_launch.restype = ctypes.c_char_p
        self._kernel = _Kernel.in_dll(library, f"kernel_{launch.kernel}")
        _check(launch, self._kernel)
        self._values = [encode(argument) for argument in launch.arguments]
        self.arrays = launch.arrays()

    def run(self, *, reverse: bool, counting: bool) -> Counts:
        launch, values = self._launch, self._values
        extents = [number for array in self.arrays for number in (array.address, array.nbytes)]
        description = _Launch(
            kernel=ctypes.pointer(self._kernel),
            arguments=(ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values)),
            arrays=(ctypes.c_size_t * len(extents))(*extents),
            array_count=len(self.arrays),
            grid=launch.grid,
            threads=launch.threads,
            shared_bytes=launch.shared_bytes,
            reverse=reverse,
            counting=counting,
        )
        counts = (ctypes.c_int64 * 2)()
        with _ONE_LAUNCH:
            if failure := self._run_launch(ctypes.byref(description), counts):
                raise KernelError(f"{launch.kernel}: {failure.decode()}")
        return Counts(launch.kernel, *counts)


def _check(launch: Launch, kernel: _Kernel) -> None:
    if not all(0 < extent <= limit for extent, limit in zip(launch.grid, _MAX_GRID, strict=True)):
        raise KernelError(f"{launch.kernel}: the grid {launch.grid} is outside CUDA's limits")
    if launch.threads % 32 or not 0 < launch.threads <= min(kernel.max_threads, _MAX_THREADS):
        raise KernelError(f"{launch.kernel}: {launch.threads} threads are not whole warps within its launch bounds")
    if len(launch.arguments) != kernel.parameter_count:
        raise KernelError(f"{launch.kernel}: takes {kernel.parameter_count} arguments, not {len(launch.arguments)}")
    for index, argument in enumerate(launch.arguments):
        wanted, given = kernel.parameters[index].decode(), _type_text(argument)
        if not fnmatchcase(wanted, given):
            raise KernelError(f"{launch.kernel}: argument {index} should have the type {wanted}, not {given}")


def _type_text(argument: Argument) -> str:
    """Returns the argument's type in export.h's notation, as a glob: a null pointer matches any pointer."""
    if isinstance(argument, tuple):
        return "{" + "".join(map(_type_text, argument)) + "}"
    if argument is None:
        return "p?"
    if isinstance(argument, DeviceArray):
        return f"p{argument.dtype.itemsize}"
    dtype = encode(argument).dtype
    return f"{dtype.kind}{dtype.itemsize}"
