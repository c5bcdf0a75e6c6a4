"""The simulated GPU must catch what it claims to, above all bugs in ptx.cuh, which the emulator replaces."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from kilonet.backends.cuda import sources
from kilonet.backends.cuda.launch import Launch
from kilonet.backends.cuda.launchers.tiles import WGMMA_TILES
from kilonet.backends.selection import open_backend
from kilonet.graph import ops
from kilonet.graph.tensor import DType, Tensor
from tests.simulated_gpu import ptx
from tests.simulated_gpu.errors import SimulationError
from tests.support.commands import HANG_S, REPOSITORY, command
from tests.support.kernels import RAMP, assert_matches_cpu, conv_ops, fixed_point, plant, run_op


@pytest.fixture
def gpu(simulate, simulated_runtime):
    simulate()
    return open_backend("cuda", "bf16")


def check_forward(gpu):
    assert_matches_cpu(conv_ops(1, 7, 9, 24, 24, 3, 1, 1)[0], gpu)


def check_weight_gradient(gpu):
    assert_matches_cpu(fixed_point(conv_ops(1, 7, 9, 24, 24, 3, 1, 1)[2]), gpu)


def check_wgmma(gpu):
    op = conv_ops(1, 7, 9, 24, 24, 3, 1, 1)[1]
    gpu.tuned[op] = WGMMA_TILES[0]
    assert_matches_cpu(op, gpu)


def check_activation(gpu):
    x = Tensor("x", (2, 3, 3, 8))
    assert_matches_cpu(ops.Pointwise(RAMP.function, (x,), x.like("y")), gpu)


def check_label_ranks(gpu):
    labels, label_ranks = (Tensor(name, (9,), DType.INDEX, channel_axes=()) for name in ("labels", "label_ranks"))
    assert_matches_cpu(ops.LabelRank(Tensor("x", (9, 1, 1, 100)), labels, label_ranks), gpu)


def check_overflow(gpu):
    op = fixed_point(conv_ops(1, 1, 1, 8, 8, 1)[2])
    assert run_op(op, gpu, {op.x: 1, op.dy: np.inf, op.dweight: 0, op.overflow: 0})[op.overflow].tolist() == [1]


# For each wrapper: the correct text, the bug that replaces it, the check that must then fail, and the error.
PLANTED = {
    "KERNEL": ("__launch_bounds__(max_threads,", "__launch_bounds__(max_threads / 2,", check_forward, "launch bounds"),
    "shared_memory": ("<T*>(shared_bytes)", "<T*>(shared_bytes + 16)", check_forward, "illegal address in shared"),
    "shared_address": ("_to_shared(pointer))", "_to_shared(pointer)) + 8", check_forward, "misaligned"),
    "shuffle_xor": ("value, lane_mask);", "value, lane_mask / 2);", check_label_ranks, "not equal"),
    "raise_flag": ("(flag) = 1;", "(flag) = 0;", check_overflow, "assert"),
    "pack_bf16": ('"f"(high), "f"(low)', '"f"(low), "f"(high)', check_activation, "Not equal"),
    "cp_async": ("inside ? 16 : 0", "16", check_forward, "Not equal"),
    "cp_async_commit": ('"cp.async.commit_group;"', '""', check_forward, "nan location"),
    "cp_async_wait": ('"n"(PENDING)', '"n"(PENDING + 1)', check_forward, "nan location"),
    "ldmatrix": ("x4.shared.b16 {%0, %1, %2, %3}", "x4.shared.b16 {%0, %2, %1, %3}", check_forward, "Not equal"),
    "ldmatrix, transposed": ("x4.trans.shared", "x4.shared", check_weight_gradient, "Not equal"),
    "mma_sync": ("{%4, %5, %6, %7}", "{%4, %6, %5, %7}", check_forward, "Not equal"),
    "fence_shared_for_wgmma": ('"fence.proxy.async.shared::cta;"', '""', check_wgmma, "no fence.proxy.async"),
    "wgmma_fence": ('"wgmma.fence.sync.aligned;"', '""', check_wgmma, "no wgmma.fence"),
    "wgmma_commit": ('"wgmma.commit_group.sync.aligned;"', '""', check_wgmma, "never committed"),
    "wgmma_wait": ("wait_group.sync.aligned 0;", "wait_group.sync.aligned 1;", check_wgmma, "never waited for"),
    "wgmma": ("1, 1, 1, %66, %67;", "1, 1, 1, %67, %66;", check_wgmma, "Not equal|nan location|illegal address"),
}


def test_a_bug_is_planted_in_every_wrapper():
    wrappers = re.findall(r"^DEVICE .*?(\w+)\(", (sources.KERNELS / "ptx.cuh").read_text(), re.MULTILINE)
    assert {*wrappers, "KERNEL"} == {name.partition(",")[0] for name in PLANTED}


def test_the_checks_pass_with_nothing_planted(gpu):
    for check in {check for _, _, check, _ in PLANTED.values()}:
        check(gpu)


@pytest.mark.parametrize("wrapper", PLANTED)
def test_a_bug_planted_in_ptx_cuh_is_caught(kernels, gpu, wrapper):
    right, wrong, check, symptom = PLANTED[wrapper]
    plant(kernels / "ptx.cuh", right, wrong)
    with pytest.raises((RuntimeError, AssertionError), match=symptom):
        check(gpu)


def launch_of(gpu, kernels, body, values=()):
    """Returns a launch of a kernel with that body, as one block of 64 threads on an array of 128 floats."""
    (kernels / "probe.cu").write_text(f'#include "common.cuh"\nKERNEL(BLOCK) probe(float* data) {{ {body} }}')
    data = gpu.view(gpu.zeros(512), 0, (128,), np.dtype(np.float32))
    gpu.write(data, np.resize(np.float32(values), 128))
    return Launch(sources.Module("probe.cu", (("OPERAND", "float"),)), "probe", (1, 1, 1), 64, 256, (data,))


@pytest.mark.parametrize(
    ("body", "symptom"),
    [
        ("data[threadIdx.x + 65] = 1.0f;", "illegal address in global memory, at `st.global"),
        ("data[threadIdx.x] = shared_memory<float>()[threadIdx.x + 1];", "illegal address in shared memory"),
        ("store(data + 1, Vec{});", "misaligned"),
        ("if (threadIdx.x < 5) data[0] = shuffle_xor(data[1], 1);", "diverges"),
        ("atomicAdd(data, 1.0f);", "does not know the opcode atom.global.add"),
        ("data[0] = threadIdx.z;", "does not know the operand %tid.z"),
    ],
)
def test_a_faulty_or_unknown_instruction_is_an_error(kernels, gpu, body, symptom):
    with pytest.raises(RuntimeError, match=symptom):
        gpu.device.bind(launch_of(gpu, kernels, body))()


@pytest.mark.parametrize(
    ("formula", "function"),
    [
        ("expf(x)", np.exp),
        ("log1pf(x * x)", lambda x: np.log1p(x * x)),
        ("tanhf(x)", np.tanh),
        ("floorf(x) + rintf(x)", lambda x: np.floor(x) + np.rint(x)),
        ("int(7 * x) / 3 + int(7 * x) % 5", lambda x: np.trunc(np.trunc(7 * x) / 3) + np.fmod(np.trunc(7 * x), 5)),
        ("x * 1e-30f * 1e-10f * 1e30f", np.zeros_like),  # -ftz
    ],
)
def test_cudas_own_functions_give_numpys_results(kernels, gpu, formula, function):
    values = np.arange(-32, 32) / 4
    launch = launch_of(gpu, kernels, f"const float x = data[threadIdx.x]; data[threadIdx.x] = {formula};", values)
    gpu.device.bind(launch)()
    np.testing.assert_allclose(gpu.read(launch.arguments[0])[:64], function(values), rtol=3e-7)


@pytest.mark.parametrize("opcode", ["add.sat.s32", "add.f16", "ld.local.u32", "cvt.rz.bf16x2.f32", "wgmma.fence"])
def test_a_variant_of_a_known_opcode_is_not_taken_for_it(opcode):
    with pytest.raises(SimulationError, match="does not know"):
        ptx.decode_opcode(opcode)


def test_an_unknown_call_is_an_error(gpu):
    from cupy.cuda import runtime

    with pytest.raises(runtime.CUDARuntimeError, match="does not know the call cudaMallocManaged"):
        runtime.mallocManaged(16)


def test_freed_memory_and_another_gpus_are_out_of_bounds(kernels, gpu):
    launch = launch_of(gpu, kernels, "data[threadIdx.x] = 1.0f;")
    gpu.device.bind(launch)()
    with pytest.raises(RuntimeError, match="illegal address"):
        open_backend("cuda:1").device.bind(launch)()
    with pytest.raises(RuntimeError, match="of GPU 0 is used on GPU 1"):
        gpu.synchronize()
    gpu.device.make_current()
    launch = replace(launch, arguments=(replace(launch.arguments[0], owner=None),))
    with pytest.raises(RuntimeError, match="illegal address"):
        gpu.device.bind(launch)()


def test_launches_are_checked_even_where_they_are_not_executed(kernels, gpu, simulate):
    simulate(card="L4", executes=False)
    device = open_backend("cuda").device
    launch = launch_of(gpu, kernels, "data[1000] = 1.0f;")
    device.bind(launch)()
    for change in ({"grid": (1, 70_000, 1)}, {"threads": 512}, {"shared_bytes": 100 << 10}):
        with pytest.raises(RuntimeError, match="InvalidValue"):
            device.bind(replace(launch, **change))()


def test_it_shares_no_code_with_the_emulator():
    files = [path for path in (REPOSITORY / "tests/simulated_gpu").rglob("*") if path.suffix in (".py", ".h", ".cpp")]
    imports = {name for file in files for name in re.findall(r"^\s*from (kilonet\S*)", file.read_text(), re.MULTILINE)}
    includes = {name for file in files for name in re.findall(r'#include "(.*)"', file.read_text())}
    assert imports == {"kilonet.backends.cuda.kernel_cache", "kilonet.host.cache"}
    assert includes <= {file.name for file in files}


def test_a_command_runs_on_the_card_that_is_asked_for(simulate):
    simulate()  # or skips
    options = "--card", "T4", "--gpus", "1", "--no-execute"
    wrapped = [sys.executable, "-m", "tests.simulated_gpu", *options, *command("doctor")]
    output = subprocess.check_output(wrapped, text=True, cwd=REPOSITORY, timeout=HANG_S)
    assert "GPU 0    Simulated T4, sm_75, 15 GiB, float32 only\n" in output and "GPU 1" not in output
    assert "self-test of GPU 0: skipped" in output
