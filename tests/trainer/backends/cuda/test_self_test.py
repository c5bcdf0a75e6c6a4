"""The self-test, on a simulated GPU of a kind that has not been seen before."""

import uuid

import pytest

import kilonet
from kilonet import InputError
from kilonet.backends.selection import open_backend
from kilonet.runtime import self_test
from tests.support.commands import kilonet as run_command
from tests.support.commands import refusal
from tests.support.kernels import plant

pytestmark = pytest.mark.slow

WRONG_FRAGMENT = "gemm_tensor_core.cuh", "b[n][1] = two[1]", "b[n][1] = two[3]"


@pytest.fixture
def new_gpu(simulate, simulated_runtime):
    return lambda card="small": simulate(card=card, revision=uuid.uuid4().hex)


def test_a_kind_of_gpu_is_tested_once_in_each_precision(new_gpu, simulated_runtime):
    machine, launches = new_gpu(), []
    used_before = simulated_runtime.memories[1].used_bytes
    for device, precision in (("cuda:1", "bf16"), ("cuda:2", "bf16"), ("cuda:0", "fp32")):
        self_test.run_once(open_backend(device, precision))
        launches.append(machine.events("kernel"))
    assert 100 < len(launches[0]) == len(launches[1]) < len(launches[2])
    assert {"conv_forward", "conv_backward_input", "conv_backward_weights", "update"} < {k["name"] for k in launches[0]}
    assert simulated_runtime.memories[1].used_bytes == used_before


@pytest.mark.parametrize("card", ["L4", "T4"])
def test_other_cards_pass(new_gpu, card):
    machine = new_gpu(card)
    self_test.run_once(open_backend("cuda"))
    assert any(kernel["tensor_cores"] for kernel in machine.events("kernel")) == (card == "L4")


@pytest.mark.parametrize(
    ("file", "right", "wrong", "named"),
    [
        (*WRONG_FRAGMENT, "Conv of layer stem, on the 128 x 128 tile with 3 stages, differs from the CPU"),
        ("input_gradient.cuh", "g += inputs.addend.unpack();", ";", "ConvBackwardInput of layer narrow"),
        (
            "conv_backward_weights.cu",
            "* split_pixels;",
            "* split_pixels + (WGMMA && TILE_ROWS == 64);",
            "64 x 128 wgmma tile",
        ),
        ("conv_forward.cu", "row < result.rows", "row <= result.rows", "Conv of .* illegal address"),
        ("expression.cuh", "exp(-a)", "exp(a)", "BatchNorm of layer smooth"),
        (
            "space_to_depth.cuh",
            "row * side.value - pad",
            "row * side.value",
            "a whole update through CUDA graphs",
        ),
    ],
    ids=["the main loop", "an epilogue", "one tile", "a crash", "a smooth activation", "the folded stem"],
)
def test_a_planted_bug_stops_the_run_and_is_named(kernels, new_gpu, train, run, file, right, wrong, named):
    new_gpu()
    plant(kernels / file, right, wrong)
    message = refusal(*train, "--device", "cuda")
    assert "failed the self-test" in message and "`kilonet doctor`" in message and "NVRTC" in message
    with pytest.raises(InputError, match=named):  # a failure is never cached
        kilonet.load("demo", device="cuda")
    assert not run.exists()


@pytest.mark.parametrize(
    ("file", "right", "wrong", "named"),
    [
        ("resize.cu", "size - 1 - x : x", "x : x", "enlarging of bilinear images differs from Pillow's"),
        ("effects.cu", "4 * centre[channel]", "5 * centre[channel]", "sharpness of bilinear images differs"),
        ("resize.cu", "first - span.window", "first - 9000", "the image kernels ended with .* illegal address"),
    ],
    ids=["a flip", "an effect", "a crash"],
)
def test_a_bug_in_the_image_kernels_is_named_with_the_way_round_it(kernels, new_gpu, file, right, wrong, named):
    new_gpu()
    plant(kernels / file, right, wrong)
    with pytest.raises(InputError, match=f"{named}.* --no-gpu-transforms"):
        self_test.run_once_on_images(open_backend("cuda"))


def test_the_variable_skips_it(kernels, new_gpu, monkeypatch):
    machine = new_gpu()
    plant(kernels / WRONG_FRAGMENT[0], *WRONG_FRAGMENT[1:])
    monkeypatch.setenv("KILONET_SELF_TEST", "0")
    kilonet.load("demo", device="cuda")
    assert not machine.events("kernel")
    monkeypatch.setenv("KILONET_SELF_TEST", "off")
    with pytest.raises(InputError, match="KILONET_SELF_TEST: should be 0"):
        kilonet.load("demo", device="cuda")


def test_doctor_tests_every_gpu_whatever_the_cache_says(simulate):
    machine = simulate(gpus=2)
    assert run_command("doctor").stdout.count(": passed in") == 2
    assert [event["name"] for event in machine.events("kernel")].count("update") == 2


def test_doctor_fails_with_the_gpu(kernels, new_gpu, capsys):
    from typer import Exit

    from kilonet_workers.cli.doctor import doctor

    new_gpu()
    plant(kernels / WRONG_FRAGMENT[0], *WRONG_FRAGMENT[1:])
    with pytest.raises(Exit) as ending:
        doctor()
    assert ending.value.exit_code == 1 and "self-test of GPU 0: FAILED" in capsys.readouterr().out
