"""Opens the backend that a device name asks for."""

from enum import StrEnum
from typing import Any

from kilonet.backends.base import Backend
from kilonet.backends.cuda.gpu.discovery import find_gpus
from kilonet.config.recipe import Precision
from kilonet.cores import core_count
from kilonet.errors import InputError, suggestion


class DeviceName(StrEnum):
    AUTO = "auto"
    CUDA = "cuda"
    CPU = "cpu"
    EMULATOR = "cuda-emu"


def open_backend(
    device: str, precision: Precision = "auto", *, local_rank: int = 0, threads: int | None = None
) -> Backend[Any]:
    """Only `auto` may end up on the CPU for want of a GPU, and then the backend's description says why."""
    if device not in list(DeviceName):
        raise InputError(f"device '{device}' is not known; {suggestion(device, DeviceName)}")
    if device == DeviceName.CPU:
        return _open_cpu(threads)

    from kilonet.backends.cuda.backend import CudaBackend

    if device == DeviceName.EMULATOR:
        from kilonet.backends.cuda.emulator.device import EmulatedDevice

        return CudaBackend(EmulatedDevice(), precision)
    found = find_gpus()
    if found.gpus:
        from kilonet.backends.cuda.gpu.device import CupyDevice

        return CudaBackend(CupyDevice(found.for_local_rank(local_rank)), precision)
    if device == DeviceName.CUDA:
        raise InputError(f"--device cuda: {found.problem}. {found.remedy}, or use --device cpu")
    backend = _open_cpu(threads)
    backend.description += f", chosen because {found.problem}"
    return backend


def _open_cpu(threads: int | None) -> Backend[Any]:
    from kilonet.backends.cpu.backend import CpuBackend

    return CpuBackend(threads=threads or core_count())
