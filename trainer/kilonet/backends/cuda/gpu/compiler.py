"""Compiles modules to cubins with NVRTC, through CuPy. Needs no GPU."""

from pathlib import Path

from cupy.cuda import nvrtc

from kilonet.backends.cuda.kernel_cache import cached
from kilonet.backends.cuda.sources import Module
from kilonet.errors import InputError

_OPTIONS = ("--std=c++17", "-ftz=true", "--device-as-default-execution-space", "-Xptxas=-v")
# Options that came with later versions of NVRTC.
_OPTIONS_SINCE = {
    (12, 4): "-minimal",  # leaves out the built-in declarations of textures, surfaces and the device runtime
    (12, 9): "--no-cache",  # a hit in NVRTC's own cache comes with no report
}


def cubin_file(module: Module, capability: int) -> Path:
    """Returns the path of the module's cubin for a compute capability (90 for sm_90), compiling it if need be."""
    key = module.text(), _options(), capability, nvrtc.getVersion()
    name = f"{Path(module.file).stem}.cubin"
    return cached(name, key, lambda path: path.write_bytes(compile_cubin(module, capability)[0]))


def compile_cubin(module: Module, capability: int) -> tuple[bytes, str]:
    """Returns the cubin, and the compiler's log with ptxas's report of registers and spills."""
    if capability not in nvrtc.getSupportedArchs():
        version = "{}.{}".format(*nvrtc.getVersion())
        raise InputError(f"NVRTC {version} cannot compile for sm_{capability}; try the other of cuda12 and cuda13")
    program = nvrtc.createProgram(module.text(), module.file, (), ())
    architecture = f"sm_{capability}{'a' if dict(module.defines).get('WGMMA') else ''}"
    try:
        nvrtc.compileProgram(program, (*_options(), f"-arch={architecture}"))
        # Some CuPy releases drop a cubin's last byte, which is zero.
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)


def _options() -> tuple[str, ...]:
    return *_OPTIONS, *(option for version, option in _OPTIONS_SINCE.items() if nvrtc.getVersion() >= version)
