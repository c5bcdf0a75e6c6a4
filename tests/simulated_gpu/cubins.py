"""On a simulated machine, the real NVRTC's cubins are followed by their log and by the PTX that the simulator runs."""

import os
from unittest.mock import patch

from kilonet.host.cache import CACHE_VARIABLE, cache_folder
from tests.simulated_gpu.machine import Machine, current_machine

LOG_MARK, PTX_MARK = b"\0NVRTC's log\0", b"\0PTX for the simulated GPU\0"
# Apart from the cache of plain cubins.
CACHE = cache_folder() / "simulated-gpu"


def annotate_those_of(nvrtc):
    plain = nvrtc.getCUBIN

    def annotated(program):
        if not current_machine().gpus:
            return plain(program)
        log, ptx = nvrtc.getProgramLog(program).encode(), nvrtc.getPTX(program)
        return plain(program) + b"\0" + LOG_MARK + log + PTX_MARK + ptx

    annotated.__wrapped__ = plain
    nvrtc.getCUBIN = annotated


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
