"""Compiles a module with NVRTC, for tests that read its cubin or the compiler's log."""

import os
from unittest.mock import patch

from kilonet.host.cache import CACHE_VARIABLE
from tests.simulated_gpu.cubins import CACHE, LOG_MARK, PTX_MARK
from tests.simulated_gpu.machine import Machine


def compiled(module, capability):
    """As `compile_cubin`. With the simulator installed, tests that read a module and that run it compile it once."""
    from kilonet.backends.cuda.gpu import compiler  # imports CuPy, which must come after the installation

    if not hasattr(compiler.nvrtc.getCUBIN, "__wrapped__"):
        return compiler.compile_cubin(module, capability)
    with patch.dict(os.environ, Machine().environment() | {CACHE_VARIABLE: str(CACHE)}):
        cubin, _, rest = compiler.cubin_file(module, capability).read_bytes().partition(LOG_MARK)
    return cubin, rest[: rest.index(PTX_MARK)].decode()


def compiler_log(module, capability):
    return compiled(module, capability)[1]
