"""NVRTC, through CuPy."""

from functools import cache
from typing import Any

import cupy
from cupy.cuda import nvrtc

from kilonet.backends.cuda.sources import Module

_OPTIONS = ("--std=c++17",)


@cache
def load_module(module: Module) -> Any:
    """For the current GPU. CuPy caches the code on disk, keyed on the whole text, options, compiler and GPU."""
    return cupy.RawModule(code=module.text(), options=_OPTIONS)


def compile_cubin(module: Module, capability: int) -> tuple[bytes, str]:
    """What `load_module` would build for another GPU, and ptxas's report of registers and spills. Needs no GPU."""
    # RawModule adds the first two itself.
    options = (*_OPTIONS, "-ftz=true", "--device-as-default-execution-space", f"-arch=sm_{capability}", "-Xptxas=-v")
    program = nvrtc.createProgram(module.text(), module.file, (), ())
    try:
        nvrtc.compileProgram(program, options)
        return nvrtc.getCUBIN(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)
