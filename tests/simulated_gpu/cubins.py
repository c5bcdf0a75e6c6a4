"""On a simulated machine, the real NVRTC's cubins are followed by their log and by the PTX that the simulator runs."""

from kilonet.host.cache import cache_folder
from tests.simulated_gpu.machine import current_machine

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
