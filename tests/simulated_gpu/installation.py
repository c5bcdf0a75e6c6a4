"""Puts the simulator under an unchanged CuPy.

CuPy 14.3 takes the address of each function of CUDA's from the tables that cuda.bindings exports to Cython, when it is
imported. So those are replaced first. CuPy 14.2 links the runtime statically, and cannot be simulated.
"""

import atexit
import ctypes
import inspect
import re
import sys
import traceback
from ctypes import POINTER, c_char_p, c_int, c_void_p
from functools import cache

from cuda.bindings import cydriver, cyruntime

from tests.simulated_gpu import cubins, native, nccl
from tests.simulated_gpu.errors import SimulationError
from tests.simulated_gpu.runtime import Runtime, Status

_capsule_name = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_void_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


def _immortal(value):
    """Keeps an object alive for ever. C code holds only its address, and may use that during shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@cache
def _c_string(text):
    return ctypes.addressof(_immortal(ctypes.create_string_buffer(text.encode())))


class Library:
    """Exposes an object's methods as C functions that return a status, and remembers the latest error's message."""

    def __init__(self, implementation, fallback_status):
        self._implementation, self._fallback_status = implementation, fallback_status
        self._problem, self._is_open = "", True
        atexit.register(setattr, self, "_is_open", False)

    def address_of(self, name):
        function = getattr(self, name, None) or self._checked(name)
        signature = inspect.signature(function).parameters.values()
        prototype = ctypes.CFUNCTYPE(c_void_p, *(parameter.annotation for parameter in signature))
        return ctypes.cast(_immortal(prototype(function)), c_void_p).value

    def _checked(self, name):
        def unknown():
            raise SimulationError(f"the simulated GPU does not know the call {name}")

        method = getattr(self._implementation, name, unknown)

        def call(*arguments):
            try:
                if self._is_open:
                    method(*arguments)
            except SimulationError as error:
                self._problem = str(error)
                return int(error.status or self._fallback_status)
            except BaseException:
                self._problem = traceback.format_exc()
                return int(self._fallback_status)
            return 0

        call.__wrapped__ = method
        return call

    def cudaGetErrorName(self, status: c_int):
        return _c_string(Status(status).name)

    def cudaGetErrorString(self, status: c_int):
        return _c_string(self._problem)

    ncclGetErrorString = cudaGetErrorString

    def cuGetErrorName(self, status: c_int, name: POINTER(c_char_p)):
        name[0] = self.cudaGetErrorName(status)

    def cuGetErrorString(self, status: c_int, description: POINTER(c_char_p)):
        description[0] = self.cudaGetErrorString(status)


@cache
def install():
    """Returns the simulated runtime, which CuPy will use when it is imported."""
    assert "cupy_backends" not in sys.modules, "CuPy has been imported already"
    runtime = Runtime()
    cuda = Library(runtime, Status.cudaErrorUnknown)
    for table in (cyruntime.__pyx_capi__, cydriver.__pyx_capi__):
        for name, real in table.items():
            table[name] = _new_capsule(cuda.address_of(name), _capsule_name(_immortal(real)), None)

    forwarders, collectives = native.nccl_library(), Library(nccl.Nccl(runtime), nccl.INTERNAL_ERROR)
    for name in set(re.findall(r"\bnccl[A-Z][A-Za-z]+", (native.HERE / "libnccl.cpp").read_text())):
        c_void_p.in_dll(forwarders, f"{name}_target").value = collectives.address_of(name)

    from cupy_backends.cuda.libs import nvrtc

    cubins.annotate_those_of(nvrtc)
    return runtime
