"""Runs a kernel's PTX in the interpreter."""

import ctypes
from functools import cache, cached_property

from tests.simulated_gpu import ptx
from tests.simulated_gpu.errors import SimulationError
from tests.simulated_gpu.native import interpreter


class Launch(ctypes.Structure):
    """As in warp.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("code", "constants", "allocations")),
        ("parameters", ctypes.c_char_p),
        *(
            (name, ctypes.c_int32)
            for name in ("register_count", "constant_count", "allocation_count", "parameter_bytes")
        ),
        ("grid", ctypes.c_uint32 * 3),
        ("threads", ctypes.c_uint32),
        ("shared_bytes", ctypes.c_uint32),
    )


class Kernel:
    def __init__(self, entry):
        self.entry = entry
        self.uses_tensor_cores = "mma.sync" in entry.body or "wgmma" in entry.body

    @cached_property
    def _code(self):
        return ptx.decode(self.entry)

    def pack(self, argument_addresses):
        """Returns the kernel's parameter space as bytes, given cuLaunchKernel's array of pointers to the arguments."""
        packed = b""
        for index, parameter in enumerate(self.entry.parameters):
            packed = packed.ljust(parameter.offset, b"\0") + ctypes.string_at(
                argument_addresses[index], parameter.nbytes
            )
        return packed

    def run(self, parameters, grid, threads, shared_bytes, allocations):
        """Runs the grid. `allocations` has a sorted row of (start, end) for each block of memory that it may touch."""
        code, failed = self._code, ctypes.c_int()
        arrays = (array.ctypes.data for array in (code.instructions, code.constants, allocations))
        counts = code.register_count, len(code.constants), len(allocations), len(parameters)
        launch = Launch(*arrays, parameters, *counts, grid, threads, shared_bytes)
        if problem := interpreter().run_kernel(ctypes.byref(launch), ctypes.byref(failed)):
            statement = " ".join(code.statements[failed.value].split())
            raise SimulationError(f"{self.entry.name}: {problem.decode()}, at `{statement}`")


@cache
def kernels_in(ptx_text):
    return {name: Kernel(entry) for name, entry in ptx.entries_in(ptx_text).items()}
