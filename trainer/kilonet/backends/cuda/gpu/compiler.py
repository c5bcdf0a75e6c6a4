"""NVRTC, through CuPy."""

import io
from functools import cache
from typing import Any

import cupy
from cupy.cuda.compiler import compile_using_nvrtc

from kilonet.backends.cuda.sources import Module

_OPTIONS = ("--std=c++17",)


@cache
def load_module(module: Module) -> Any:
    """For the current GPU. CuPy caches the code on disk, keyed on the whole text, options, compiler and GPU."""
    return cupy.RawModule(code=module.text(), options=_OPTIONS)


def compile_cubin(module: Module, capability: int) -> tuple[bytes, str]:
    """What `load_module` would build for another GPU, and ptxas's report of registers and spills. Needs no GPU."""
    log = io.StringIO()
    # RawModule adds -ftz=true itself.
    options = (*_OPTIONS, "-ftz=true", "--ptxas-options=-v")
    cubin, _ = compile_using_nvrtc(module.text(), options, arch=str(capability), log_stream=log)
    return cubin, log.getvalue()
