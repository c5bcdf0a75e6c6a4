"""Builds the simulator's two libraries with g++, once for each source and processor."""

import ctypes
import re
import subprocess
from functools import cache
from pathlib import Path

from kilonet.backends.cuda.kernel_cache import cached

HERE = Path(__file__).parent
# Signed integers wrap as on a GPU, and the compiler may not fuse roundings.
_FLAGS = (
    *("-std=c++20", "-O2", "-ftree-vectorize", "-march=native", "-shared", "-fPIC"),
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)


def _library(source, *flags):
    command = ["g++", *_FLAGS, *flags, source]
    texts = [path.read_text() for path in sorted({source, *source.parent.glob("*.h")})]
    extensions = re.findall(r"^(?:flags|Features)\b.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:1]
    key = texts, _FLAGS, flags, extensions
    return str(cached(f"{source.stem}.so", key, lambda path: subprocess.run([*command, "-o", path], check=True)))


@cache
def interpreter():
    library = ctypes.CDLL(_library(HERE / "interpreter/interpreter.cpp"))
    library.find_operation.restype = ctypes.c_void_p
    library.run_kernel.restype = ctypes.c_char_p
    return library


def nccl_library():
    """Loads the stub under NCCL's soname, so that the dynamic loader gives it to CuPy in place of the real one."""
    return ctypes.CDLL(_library(HERE / "libnccl.cpp", "-Wl,-soname,libnccl.so.2"), ctypes.RTLD_GLOBAL)
