"""Finds the GPUs that this process may use, or says why there are none."""

import importlib.util
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

INSTALL_HINT = "Install kilonet with the extra for your driver: pip install '.[cuda12]' or '.[cuda13]'"


@dataclass(frozen=True)
class Gpu:
    """One visible GPU, as the CUDA runtime describes it."""

    index: int  # among those that CUDA_VISIBLE_DEVICES leaves
    name: str
    capability: int
    memory_bytes: int
    bus_id: str

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Makes this the thread's current GPU, and then restores the previous one, which PyTorch may be using."""
        runtime, before = _import_cupy().cuda.runtime, current_gpu_index()
        runtime.setDevice(self.index)
        try:
            yield
        finally:
            runtime.setDevice(before)


@dataclass(frozen=True)
class Discovery:
    """The GPUs that were found or, if there are none, the reason and what the user can do about it."""

    gpus: tuple[Gpu, ...] = ()
    problem: str = ""
    remedy: str = ""

    def for_local_rank(self, local_rank: int) -> Gpu:
        """Returns GPU `local_rank` modulo the GPU count, which also suits launchers that show each rank one GPU."""
        return self.gpus[local_rank % len(self.gpus)]


def has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


def current_gpu_index() -> int:
    return int(_import_cupy().cuda.runtime.getDevice())


def find_gpus() -> Discovery:
    if not has_cupy():
        return Discovery(problem="CuPy is not installed", remedy=INSTALL_HINT)
    try:
        runtime = _import_cupy().cuda.runtime
    except ImportError as error:
        reason = next((line.strip() for line in reversed(str(error).splitlines()) if line.strip(" =")), "")
        return Discovery(problem=f"CuPy does not load ({reason})", remedy=INSTALL_HINT)
    try:
        return Discovery(tuple(_describe(runtime, index) for index in range(runtime.getDeviceCount())))
    except runtime.CUDARuntimeError as error:
        if runtime.driverGetVersion() == 0:
            return Discovery(problem="no NVIDIA driver was found", remedy="Use a machine with an NVIDIA GPU and driver")
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            remedy = f"Check nvidia-smi and CUDA_VISIBLE_DEVICES, which is '{os.environ['CUDA_VISIBLE_DEVICES']}'"
        else:
            remedy = "Check that nvidia-smi lists a GPU, and that the cuda12 or cuda13 extra fits its CUDA version"
        return Discovery(problem=f"CUDA finds no usable GPU ({error})", remedy=remedy)


def cuda_versions() -> dict[str, str]:
    """Returns the versions of CuPy, the CUDA runtime, the driver's CUDA and NVRTC, omitting those that are absent."""
    if not has_cupy():
        return {}
    try:
        cupy = _import_cupy()
    except ImportError:
        return {}
    numbers = {"runtime": cupy.cuda.runtime.runtimeGetVersion(), "driver": cupy.cuda.runtime.driverGetVersion()}
    versions = {"CuPy": cupy.__version__}
    versions |= {part: f"{number // 1000}.{number % 1000 // 10}" for part, number in numbers.items() if number}
    try:
        return versions | {"NVRTC": "{}.{}".format(*cupy.cuda.nvrtc.getVersion())}
    except (ImportError, RuntimeError):
        return versions


@cache
def _import_cupy() -> Any:
    with warnings.catch_warnings(action="ignore"):  # what it warns of is reported with a remedy instead
        import cupy
    return cupy


def _describe(runtime: Any, index: int) -> Gpu:
    found = runtime.getDeviceProperties(index)
    capability = 10 * found["major"] + found["minor"]
    return Gpu(index, found["name"].decode(), capability, found["totalGlobalMem"], runtime.deviceGetPCIBusId(index))
