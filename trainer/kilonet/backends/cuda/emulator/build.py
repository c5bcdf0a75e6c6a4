"""Compiles kernels for the host with g++, into a cache that many processes may share."""

import ctypes
import platform
import shutil
import subprocess
from functools import cache
from pathlib import Path

from kilonet.backends.cuda.kernel_cache import cached
from kilonet.backends.cuda.sources import Module, kernels_in

_HERE = Path(__file__).parent
# Fibers switch stacks, which control-flow protection and fortified jumps would take for an attack.
_FLAGS = (
    "-std=c++17",
    "-fPIC",
    "-fno-plt",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    "-fcf-protection=none",
    "-U_FORTIFY_SOURCE",
)
# -fsanitize=thread inserts the calls that memory_checks.h implements. A loop turned into memset would escape them.
# Most modules run for less time than they take to compile, and -O2 would nearly double that.
_KERNEL_FLAGS = ("-Og", "-fsanitize=thread", "-fno-tree-loop-distribute-patterns", "-fno-exceptions", "-fwrapv")
# Only the runtime needs the C++ library, and reading that would be most of the linker's work.
_KERNEL_LINK_FLAGS = ("-shared", "-Wl,-z,defs", "-nodefaultlibs", "-lm", "-lc", "-lgcc")
_RUNTIME_FLAGS = ("-O3", "-shared", "-Wl,-soname,libkilonet-emulator.so")

INSTALL_HINT = "Install it, for example with apt install g++"


@cache
def compiler_version() -> str | None:
    if shutil.which("g++") is None:
        return None
    return subprocess.run(["g++", "--version"], capture_output=True, text=True, check=True).stdout.splitlines()[0]


def library_file(module: Module) -> Path:
    """Returns the path of the shared library that holds the module's kernels, compiling it if need be."""
    text = module.text(ptx_header=_HERE / "ptx.cuh")
    exports = "".join(f"EXPORT_KERNEL({name}, {max_threads})\n" for name, max_threads in kernels_in(text).items())
    source = f'#include "export.h"\n{text}{exports}'

    def build(target: Path) -> None:
        kernels = target.with_suffix(".o")
        _compile(*_KERNEL_FLAGS, "-I", _HERE, "-c", "-x", "c++", "-", "-o", kernels, source=source)
        _compile(kernels, _runtime_file(), *_KERNEL_LINK_FLAGS, "-o", target)

    return cached(f"{Path(module.file).stem}.so", (source, _toolchain()), build)


def load_library(module: Module) -> ctypes.CDLL:
    """Loads the module's kernels, compiling them if need be."""
    _load_runtime()
    return ctypes.CDLL(str(library_file(module)))


@cache
def _load_runtime() -> ctypes.CDLL:
    """A module's library finds the runtime by its soname among those that are loaded, wherever the cache is."""
    return ctypes.CDLL(str(_runtime_file()))


def _runtime_file() -> Path:
    source = _HERE / "runtime.cpp"
    return cached("runtime.so", _toolchain(), lambda target: _compile(*_RUNTIME_FLAGS, source, "-o", target))


@cache
def _toolchain() -> object:
    """Returns everything besides a kernel's source that its compiled code depends on, as part of the cache key."""
    support = [path.read_text("utf-8") for path in sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cpp")])]
    return support, _FLAGS, _KERNEL_FLAGS, _KERNEL_LINK_FLAGS, _RUNTIME_FLAGS, compiler_version(), platform.machine()


def _compile(*arguments: str | Path, source: str = "") -> None:
    done = subprocess.run(["g++", *_FLAGS, *arguments], input=source, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"g++ failed on an emulated kernel:\n{done.stderr}")
