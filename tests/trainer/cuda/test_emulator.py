"""The emulator must catch what it claims to: bugs planted in the real kernels, and bad launches."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from kilonet.backends.cuda import sources
from kilonet.backends.cuda.backend import CudaBackend
from kilonet.backends.cuda.device import Launch
from kilonet.backends.cuda.emulator.device import EmulatedDevice, KernelError
from tests.support.kernels import assert_matches_cpu, conv_ops

GEMM = "gemm_tensor_core.cuh"
PLANTED = {
    "read out of bounds": (
        "matrices.cuh",
        "< static_cast<unsigned>(height)",
        "<= static_cast<unsigned>(height)",
        "out of bounds: a read",
    ),
    "write out of bounds": (GEMM, "row < output.rows", "row <= output.rows", "out of bounds: a write"),
    "missing barrier": (GEMM, "__syncthreads();  // all of this slab", "//", "race"),
    "early refill of a stage": (
        GEMM,
        "wait_for_copies<STAGES - 2>();\n        __syncthreads();",
        "fetch(slab + STAGES - 1); wait_for_copies<STAGES - 1>(); __syncthreads();\n"
        "tile.accumulate<SlabA, SlabB>(a_stage(slab), b_stage(slab)); continue;",
        "race: writes shared",
    ),
    "wait off by one": (GEMM, "wait_for_copies<STAGES - 2>", "wait_for_copies<STAGES - 1>", "in flight"),
    "no barrier before shared memory is reused": (
        GEMM,
        "__syncthreads();  // the result overwrites",
        "//",
        "race: writes shared",
    ),
    "no barrier after the result": (GEMM, "__syncthreads();  // threads now read", "//", "race"),
    "lost swizzle": (GEMM, "(chunk ^ (row % 8))", "chunk", "bank conflicts"),
    "wrong fragment order": (GEMM, "8 * n + slow, depth + fast", "8 * n + fast, depth + slow", "Not equal"),
    "missed write": (GEMM, "row < output.rows", "row + 1 < output.rows", "nan location"),
}


def sweep_pipeline_depths():
    backend = CudaBackend(EmulatedDevice(), "bf16")
    for slabs in range(1, 5):
        for op in conv_ops(1, 7, 9, 64 * slabs, 24, 1):
            assert_matches_cpu(op, backend)
    assert backend.device.bank_conflicts == 0, "bank conflicts"


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """A copy of the kernels to damage."""
    monkeypatch.setattr(sources, "KERNELS", shutil.copytree(sources.KERNELS, tmp_path / "kernels"))
    return sources.KERNELS


def test_the_sweep_passes_with_nothing_planted(kernels):
    sweep_pipeline_depths()


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(kernels, bug):
    file, right, wrong, symptom = PLANTED[bug]
    text = (kernels / file).read_text()
    assert text.count(right) == 1
    (kernels / file).write_text(text.replace(right, wrong))
    with pytest.raises((KernelError, AssertionError), match=symptom):
        sweep_pipeline_depths()


FAULTS = {
    "data[threadIdx.x + 64 * blockIdx.x] = 1.0f;": None,
    "data[threadIdx.x] = blockIdx.x;": "already written in this launch",
    "if (threadIdx.x == 0) store(data + 1 + 8 * blockIdx.x, Pack{});": "misaligned",
    "if (threadIdx.x < 32) __syncthreads();": "same __syncthreads",
    "if (threadIdx.x < 5) shuffle_xor(1.0f, 1);": "diverge",
    "data[threadIdx.x + 64 * blockIdx.x] = shared_memory<float>()[threadIdx.x];": "never written",
    "shared_memory<float>()[threadIdx.x + 1] = 1.0f;": "out of bounds: byte 256 of 256",
    "copy_async(shared_memory<float>() + 4 * threadIdx.x, data, true);": "in flight|out of bounds",
}


@pytest.fixture
def launches(kernels):
    """A device, and a valid launch of a kernel for each of the FAULTS."""
    bodies = (f"KERNEL(BLOCK) fault{index}(float* data, int) {{ {body} }}" for index, body in enumerate(FAULTS))
    (kernels / "faults.cu").write_text("\n".join(['#include "common.cuh"', *bodies]))
    device, module = EmulatedDevice(), sources.Module("faults.cu", (("OPERAND", "float"),))
    data = replace(device.allocate(512), shape=(128,), dtype=np.dtype(np.float32))
    return device, [Launch(module, f"fault{index}", (2, 1, 1), 64, 256, (data, 0)) for index in range(len(FAULTS))]


def test_undefined_behaviour_is_refused_and_the_device_goes_on(launches):
    device, (good, *faulty) = launches
    for launch, symptom in zip(faulty, list(FAULTS.values())[1:], strict=True):
        device.bind(launch)()
        with pytest.raises(KernelError, match=symptom):
            device.record_event()()
    device.bind(good)()
    assert (CudaBackend(device).read(good.arguments[0]) == 1).all()


def test_a_bad_launch_is_refused(launches):
    device, (good, *_) = launches
    data = good.arguments[0]
    changes = {
        "grid": {"grid": (1, 70_000, 1)},
        "launch bounds": {"threads": 512},
        "shared memory": {"shared_bytes": 100 * 1024},
        "takes 2 arguments": {"arguments": (data,)},
        "argument 1": {"arguments": (data, 0.5)},
        "argument 0": {"arguments": (replace(data, dtype=np.dtype(np.uint8)), 0)},
    }
    for symptom, change in changes.items():
        with pytest.raises(KernelError, match=symptom):
            device.bind(replace(good, **change))


def test_copies_need_pinned_memory_and_happen_only_at_a_wait():
    device = EmulatedDevice()
    block, pinned = device.allocate(16), device.allocate_pinned(16)
    with pytest.raises(KernelError, match="pinned"):
        device.upload(block, np.zeros(16, np.uint8))
    device.clear(block)
    device.download(pinned, block)
    wait = device.record_event()
    assert pinned.all()
    wait()
    assert not pinned.any()
