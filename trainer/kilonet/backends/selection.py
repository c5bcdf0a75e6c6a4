"""Opens the backend that a device name asks for."""

import re
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from kilonet.backends.base import Backend
from kilonet.backends.cuda.gpu.discovery import Gpu, current_gpu_index, find_gpus
from kilonet.backends.target import cpu_dtype
from kilonet.config.recipe import Precision, Recipe
from kilonet.errors import InputError, suggestion
from kilonet.host.resources import core_count


class DeviceName(StrEnum):
    AUTO = "auto"
    CUDA = "cuda"
    CPU = "cpu"
    EMULATOR = "cuda-emu"


def device_name(device: str) -> str:
    """Validates a device name and returns it in lower case: a DeviceName, or cuda:N for one GPU."""
    name = str(device).lower()
    if name not in list(DeviceName) and not re.fullmatch(r"cuda:\d{1,9}", name):
        raise InputError(f"device '{device}' is not known; {suggestion(name, [*DeviceName, 'cuda:0'])}")
    return name


def gpu_for(device: str, local_rank: int | None = None) -> Gpu | None:
    """Returns the GPU that the name asks for, if any.

    Without a number it is the local rank's, or else the current one.
    """
    name, _, number = device_name(device).partition(":")
    if name in (DeviceName.CPU, DeviceName.EMULATOR):
        return None
    found = find_gpus()
    if not found.gpus:
        if name == DeviceName.AUTO:
            return None
        raise InputError(f"--device {device}: {found.problem}. {found.remedy}, or use --device cpu")
    if not number:
        return found.gpus[current_gpu_index()] if local_rank is None else found.for_local_rank(local_rank)
    if int(number) >= len(found.gpus):
        visible = ", ".join(f"cuda:{gpu.index}" for gpu in found.gpus)
        raise InputError(f"--device {device}: there is no such GPU; this process sees {visible}")
    return found.gpus[int(number)]


def open_backend(
    device: str, precision: Precision = "auto", *, local_rank: int | None = None, threads: int | None = None
) -> Backend[Any]:
    """Opens the backend for a device name. A GPU becomes the thread's current device.

    Only `auto` falls back to the CPU when there is no GPU, and then the backend's description says why.
    """
    name = device_name(device)
    if name == DeviceName.CPU:
        return _open_cpu(precision, threads)

    from kilonet.backends.cuda.backend import CudaBackend

    if name == DeviceName.EMULATOR:
        from kilonet.backends.cuda.emulator.device import EmulatedDevice

        return CudaBackend(EmulatedDevice(), precision)
    if gpu := gpu_for(name, local_rank):
        from kilonet.backends.cuda.gpu.device import CupyDevice

        return CudaBackend(CupyDevice(gpu), precision)
    backend = _open_cpu(precision, threads)
    backend.description += f", chosen because {find_gpus().problem}"
    return backend


def inference_precision(device: str, recipe: Recipe, environment: Mapping[str, str]) -> Precision:
    """The precision in which to use weights that were trained by that recipe, in that environment if it is known.

    They are stored as float32, so a GPU without bf16 can use them too. So does the CPU for a run of an earlier release
    that asked for bf16 and got float32.
    """
    if recipe.precision == "bf16" and (gpu_for(device) or environment.get("precision") == "fp32"):
        return "auto"
    return recipe.precision


def _open_cpu(precision: Precision, threads: int | None) -> Backend[Any]:
    from kilonet.backends.cpu.backend import CpuBackend

    return CpuBackend(cpu_dtype(precision), threads or core_count())
