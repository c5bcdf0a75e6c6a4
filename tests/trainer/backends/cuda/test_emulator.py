"""The emulator must catch what it claims to: bugs planted in the real kernels, and bad launches."""

import re
from dataclasses import replace

import numpy as np
import pytest

from kilonet.backends.base import Stream
from kilonet.backends.cuda import sources
from kilonet.backends.cuda.backend import CudaBackend
from kilonet.backends.cuda.emulator import streams
from kilonet.backends.cuda.emulator.device import EmulatedDevice
from kilonet.backends.cuda.emulator.errors import KernelError
from kilonet.backends.cuda.launch import Launch, encode
from kilonet.backends.cuda.launchers.base import FastDivmod
from kilonet.backends.cuda.launchers.tiles import WGMMA_TILES
from kilonet.backends.cuda.stopwatch import DeviceStopwatch
from tests.support.kernels import assert_matches_cpu, conv_ops, counting, on_tile, plant

GEMM, LOADER, FORWARD = "gemm_tensor_core.cuh", "tile_loader.cuh", "conv_forward.cu"
PLANTED = {
    "read out of bounds": (
        "matrices.cuh",
        "< static_cast<unsigned>(height)",
        "<= static_cast<unsigned>(height)",
        "out of bounds: a read",
    ),
    "write out of bounds": (FORWARD, "row < result.rows", "row <= result.rows", "out of bounds: a write"),
    "missing barrier": (GEMM, "__syncthreads();  // all of this stage", "//", "race"),
    "early refill of a stage": (GEMM, "start_copies(free_stage,", "start_copies(stage,", "race"),
    "wait off by one": (GEMM, "cp_async_wait<STAGES - 2>", "cp_async_wait<STAGES - 1>", "in flight"),
    "no barrier before shared memory is reused": (
        GEMM,
        "__syncthreads();  // the result overwrites",
        "//",
        "race: writes shared",
    ),
    "no wait for the copies past the end": (GEMM, "cp_async_wait<0>();", ";", "in flight"),
    "no barrier after the result": (GEMM, "__syncthreads();  // threads now read", "//", "race"),
    "lost swizzle": (LOADER, " ^ row % 8 * 16", "", "bank conflicts"),
    "lost gap in the result": ("result_tile.cuh", "TENSOR_CORES ? 4", "TENSOR_CORES ? 0", "bank conflicts"),
    "wrong fragment order": (GEMM, "first_column + slow, fast", "first_column + fast, slow", "Not equal"),
    "missed write": (FORWARD, "row < result.rows", "row + 1 < result.rows", "nan location"),
}


def sweep_pipeline_depths():
    """The padding keeps these 1 x 1 convolutions from dense addressing."""
    backend = CudaBackend(EmulatedDevice(), "bf16")
    with counting(backend) as counts:
        for k_tiles in range(1, 5):
            assert_matches_cpu(conv_ops(1, 5, 7, 64 * k_tiles, 24, 1, pad=1)[0], backend)
    assert not any(count.bank_conflicts for count in counts), "bank conflicts"


def test_the_sweep_passes_with_nothing_planted(kernels):
    sweep_pipeline_depths()


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(kernels, bug):
    file, right, wrong, symptom = PLANTED[bug]
    plant(kernels / file, right, wrong)
    with pytest.raises((KernelError, AssertionError), match=symptom):
        sweep_pipeline_depths()


@pytest.mark.parametrize(
    ("file", "right", "wrong", "symptom"),
    [
        (GEMM, "if constexpr (WGMMA) wgmma_wait(tile.acc);", "", "wgmma in flight"),
        (LOADER, "NEXT_8_ROWS = 64", "NEXT_8_ROWS = 32", "Not equal"),
    ],
    ids=["no wait", "a wrong descriptor"],
)
def test_a_planted_bug_in_the_use_of_wgmma_is_caught(kernels, file, right, wrong, symptom):
    plant(kernels / file, right, wrong)
    with on_tile(WGMMA_TILES[0]), pytest.raises((KernelError, AssertionError), match=symptom):
        sweep_pipeline_depths()


FAULTS = {
    "data[threadIdx.x + 64 * blockIdx.x] = 1.0f;": None,
    "data[threadIdx.x] = blockIdx.x;": "already written in this launch",
    "if (threadIdx.x == 0) store(data + 1 + 8 * blockIdx.x, Vec{});": "misaligned",
    "if (threadIdx.x < 32) __syncthreads();": "same __syncthreads",
    "if (threadIdx.x < 5) shuffle_xor(1.0f, 1);": "diverge",
    "data[threadIdx.x + 64 * blockIdx.x] = shared_memory<float>()[threadIdx.x];": "never written",
    "shared_memory<float>()[threadIdx.x + 1] = 1.0f;": "out of bounds: byte 256 of 256",
    "cp_async(shared_memory<float>() + 4 * threadIdx.x, data, true);": "in flight|out of bounds",
}


@pytest.fixture
def launches(kernels):
    """A device, and a valid launch of a kernel for each of the FAULTS."""
    bodies = (f"KERNEL(BLOCK) fault{index}(float* data, int) {{ {body} }}" for index, body in enumerate(FAULTS))
    (kernels / "faults.cu").write_text("\n".join(['#include "common.cuh"', *bodies]))
    device, module = EmulatedDevice(), sources.Module("faults.cu", (("OPERAND", "float"),))
    data = replace(device.allocate(512), shape=(128,), dtype=np.dtype(np.float32))
    return device, [Launch(module, f"fault{index}", (2, 1, 1), 64, 256, (data, 0)) for index in range(len(FAULTS))]


def test_undefined_behaviour_is_refused_and_the_device_stays_usable(launches):
    device, (good, *faulty) = launches
    for launch, symptom in zip(faulty, list(FAULTS.values())[1:], strict=True):
        device.bind(launch)()
        with pytest.raises(KernelError, match=symptom):
            device.synchronize()
    device.bind(good)()
    assert (CudaBackend(device).read(good.arguments[0]) == 1).all()


def test_a_bad_launch_is_refused(launches):
    device, (good, *_) = launches
    data = good.arguments[0]
    changes = {
        "grid": {"grid": (1, 70_000, 1)},
        "launch bounds": {"threads": 512},
        "shared memory": {"shared_bytes": 164 * 1024},
        "takes 2 arguments": {"arguments": (data,)},
        "argument 1": {"arguments": (data, 0.5)},
        "argument 0": {"arguments": (replace(data, dtype=np.dtype(np.uint8)), 0)},
    }
    for symptom, change in changes.items():
        with pytest.raises(KernelError, match=symptom):
            device.bind(replace(good, **change))


def test_a_struct_of_the_right_size_with_the_wrong_fields_is_refused(kernels):
    (kernels / "struct.cu").write_text(
        '#include "common.cuh"\n'
        "struct Pair { float first, second; };\n"
        "struct Fields { const float* values; int count; FastDivmod divisor; Pair pair; };\n"
        "KERNEL(BLOCK) takes(Fields) {}"
    )
    device, module = EmulatedDevice(), sources.Module("struct.cu", (("OPERAND", "float"),))
    floats, divisor = replace(device.allocate(4), shape=(1,), dtype=np.dtype(np.float32)), FastDivmod.of(3)

    def bind(*fields):
        assert encode(fields).nbytes == 32
        device.bind(Launch(module, "takes", (1, 1, 1), 32, 0, (fields,)))

    bind(floats, 1, divisor, (1.0, 0.0))
    bind(None, 1, divisor, (1.0, 0.0))
    for wrong in (
        (floats, 1, divisor, (1, 0.0)),
        (floats, divisor, 1, (1.0, 0.0)),
        (floats, 1, divisor, (1.0,)),  # padding makes up the size
        (floats, 1, (3, 1, divisor.multiplier), (1.0, 0.0)),
        (replace(floats, dtype=np.dtype(np.uint8)), 1, divisor, (1.0, 0.0)),
    ):
        with pytest.raises(KernelError, match=re.escape("should have the type {p4i4{i4u4i4}{f4f4}}")):
            bind(*wrong)


def test_copies_need_pinned_memory_and_happen_only_at_a_wait():
    device = EmulatedDevice()
    block, pinned = device.allocate(16), device.allocate_pinned(16)
    with pytest.raises(KernelError, match="pinned"):
        device.upload(block, np.zeros(16, np.uint8))
    device.clear(block)
    device.download(pinned, block)
    event = device.event()
    event.record(Stream.COMPUTE)
    assert pinned.all()
    event.synchronize()
    assert not pinned.any()


def test_work_on_two_streams_needs_an_event_between():
    device = EmulatedDevice()
    block, pinned, event = device.allocate(16), device.allocate_pinned(16), device.event()
    event.record(Stream.COMPUTE)  # too early
    device.clear(block)
    event.wait(Stream.COPY)
    with pytest.raises(KernelError, match="race: no event orders a download on COPY after a clear"):
        device.download(pinned, block, Stream.COPY)
    event.record(Stream.COMPUTE)
    event.wait(Stream.COPY)
    device.download(pinned, block, Stream.COPY)
    event.record(Stream.COPY)
    event.synchronize()
    assert not pinned.any()


def test_a_graph_runs_only_when_it_is_launched_and_refuses_what_cuda_would(launches):
    device, (good, *_) = launches
    backend, data, event = CudaBackend(device), good.arguments[0], device.event()
    pinned, pageable = device.allocate_pinned(data.nbytes), np.zeros(data.nbytes, np.uint8)
    graph = device.capture([device.bind(good)])
    refused = [
        lambda: device.allocate(16),
        lambda: device.allocate_pinned(16),
        device.synchronize,
        event.synchronize,
        lambda: event.wait(Stream.COMPUTE),
        lambda: event.record(Stream.COMPUTE),
        lambda: backend.read(data),
        lambda: device.upload(data, pageable),
        lambda: device.upload(data, pinned, Stream.COPY),
        device.bind(good, Stream.NETWORK),
        lambda: device.bind(good),
        lambda: device.capture([]),
        graph,
    ]
    for call in refused:
        with pytest.raises(KernelError, match=r"graph capture does not allow|pinned"):
            device.capture([call])
    assert np.isnan(backend.read(data)).all()
    graph()
    assert (backend.read(data) == 1).all()


def test_events_time_work_from_when_it_was_queued_however_late_it_runs(monkeypatch):
    now = 100.0

    def spend(seconds):
        nonlocal now
        now += seconds

    monkeypatch.setattr(streams, "perf_counter", lambda: now)
    device = EmulatedDevice()
    computing, communicating, halfway = DeviceStopwatch(device), DeviceStopwatch(device), device.event()
    computing.start()
    device.streams.submit(Stream.COMPUTE, streams.Work("a kernel", lambda: spend(2)))
    halfway.record(Stream.COMPUTE)
    device.streams.submit(Stream.COMPUTE, streams.Work("a kernel", lambda: spend(3)))
    computing.stop()
    communicating.start()
    halfway.synchronize()
    spend(10)  # an allreduce on the host, of which the second kernel hides 3 s
    communicating.stop()
    assert (computing.take_seconds(), communicating.take_seconds()) == (5, 7)
