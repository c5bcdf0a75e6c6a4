"""kilonet doctor."""

import platform
import time
from collections.abc import Iterator
from importlib.metadata import version

import typer

from kilonet.backends.cuda.backend import TENSOR_CORE_CAPABILITY
from kilonet.backends.cuda.emulator import build
from kilonet.backends.cuda.gpu import discovery
from kilonet.backends.selection import open_backend
from kilonet.errors import InputError
from kilonet.host.release import VERSION
from kilonet.host.resources import core_count
from kilonet.runtime import self_test
from kilonet_workers.cli.terminal import say, say_table
from kilonet_workers.distributed.comm import mpi
from kilonet_workers.distributed.exit_status import FAILED
from kilonet_workers.distributed.launch import find_mpiexec

Row = tuple[str, str]


def doctor() -> None:
    """Check the GPU, CUDA, NCCL and MPI, say what to install, and test each GPU's results."""
    packages = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", "pillow", "mpi4py"))
    rows = [
        ("kilonet", f"{VERSION} on Python {platform.python_version()}, with {packages}"),
        ("CPU", f"{core_count()} usable cores, {platform.machine()}"),
        *_gpu_rows(),
        *_cuda_rows(),
        *_found("MPI", mpi.library_version(), "so only one process can run", mpi.INSTALL_HINT),
        *_found(
            "mpiexec",
            mpiexec.path if (mpiexec := find_mpiexec()) else None,
            "so -n cannot start ranks",
            mpi.INSTALL_HINT,
        ),
        *_found("g++", build.compiler_version(), "so --device cuda-emu cannot run", build.INSTALL_HINT),
    ]
    say_table(rows, left_columns=2)
    passed = [_test(gpu) for gpu in discovery.find_gpus().gpus]
    if not all(passed):
        raise typer.Exit(FAILED)


def _test(gpu: discovery.Gpu) -> bool:
    if not self_test.is_enabled():
        say(f"self-test of GPU {gpu.index}: skipped, as {self_test.VARIABLE} is 0")
        return True
    began = time.monotonic()
    try:
        self_test.run_now(open_backend(f"cuda:{gpu.index}"))
    except (InputError, RuntimeError) as error:
        say(f"self-test of GPU {gpu.index}: FAILED. {error}")
        return False
    say(f"self-test of GPU {gpu.index}: passed in {time.monotonic() - began:.1f} s")
    return True


def _found(part: str, found: str | None, consequence: str, remedy: str) -> list[Row]:
    return [(part, found)] if found else [(part, f"not found, {consequence}"), ("", f"{remedy}.")]


def _gpu_rows() -> Iterator[Row]:
    found = discovery.find_gpus()
    for gpu in found.gpus:
        precision = "bf16 on tensor cores" if gpu.capability >= TENSOR_CORE_CAPABILITY else "float32 only"
        yield f"GPU {gpu.index}", f"{gpu.name}, sm_{gpu.capability}, {gpu.memory_bytes / 2**30:.0f} GiB, {precision}"
    if not found.gpus:
        yield from _found("GPU", None, f"so training runs on the CPU: {found.problem}", found.remedy)


def _cuda_rows() -> Iterator[Row]:
    versions, nccl = discovery.cuda_versions(), None
    listing = ", ".join(f"{part} {number}" for part, number in versions.items())
    yield from _found("CUDA", listing, "so no GPU can be used", discovery.INSTALL_HINT)
    if versions:
        from kilonet.backends.cuda.gpu.nccl import nccl_version

        nccl = nccl_version()
        if "NVRTC" not in versions:
            yield from _found("NVRTC", None, "so the kernels cannot be compiled", discovery.INSTALL_HINT)
    yield from _found("NCCL", nccl, "so GPUs would exchange gradients through MPI", discovery.INSTALL_HINT)
