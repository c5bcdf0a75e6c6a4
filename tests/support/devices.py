"""Backends for tests that also run on a GPU, real or simulated."""

import ctypes
import shutil
from functools import cache
from importlib.metadata import distributions

import pytest

from kilonet.backends.cuda.gpu.discovery import find_gpus
from kilonet.backends.selection import open_backend


@cache
def has_real_gpu():
    """Asks the driver directly, because CuPy must not be imported before the simulator is installed."""
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


@cache
def can_simulate():
    versions = [found.version for name in ("cupy-cuda12x", "cupy-cuda13x") for found in distributions(name=name)]
    return any(version.startswith("14.3.") for version in versions) and shutil.which("g++") is not None


def need_gpus(count=1, capability=0):
    found = find_gpus()
    if len(found.gpus) < count:
        pytest.skip(f"needs {count} GPU{'s' if count > 1 else ''}: {found.problem or 'there are fewer'}")
    if found.gpus[0].capability < capability:
        pytest.skip(f"needs a GPU of sm_{capability} or later")


def open_or_skip(device, precision):
    if device == "cuda":
        need_gpus(capability=80 if precision == "bf16" else 0)
    return open_backend(device, precision)


def on_emulator_and_gpu(*precisions):
    """Returns fixture parameters for each device and precision, each a tuple of `open_or_skip`'s arguments."""
    return [
        pytest.param((device, precision), id=f"{device}-{precision}", marks=marks)
        for device, marks in (("cuda-emu", []), ("cuda", [pytest.mark.gpu]))
        for precision in precisions
    ]
