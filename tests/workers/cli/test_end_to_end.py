"""The demo from an installed wheel, and the main job on real photographs."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import uuid
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kilonet.models.lookup import load_blueprint
from tests.support.commands import HANG_S, REPOSITORY, SCRIPTS, kilonet, latest_tensors, records, saved_steps
from tests.support.datasets import shared
from tests.support.networks import cosine

pytestmark = pytest.mark.slow


def test_the_demo_learns_from_a_wheel_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([*build, REPOSITORY], check=True, capture_output=True)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}"}

    def installed(*arguments):
        return subprocess.check_output(arguments, cwd=tmp_path, env=environment, text=True, timeout=HANG_S)

    where = "import kilonet.config.catalog as c; print(c.shipped_recipes()['demo'])"
    assert installed(sys.executable, "-c", where).startswith(str(tmp_path / "site"))
    (tmp_path / "random.py").write_text("raise SystemExit('a file in the working folder was imported')")
    output = installed(SCRIPTS / "kilonet", "demo")
    final = records(tmp_path / "runs/demo", "val")[-1]
    assert final["top1"] >= 90 and final["images"] == 1000
    assert (
        "ranks   2" in output and f"top-1 {final['top1']:.2f}%  top-5 {final['top5']:.2f}%" in output.splitlines()[-1]
    )
    assert "images_per_s" in installed(
        SCRIPTS / "kilonet", "bench", "step", "demo", "--device=cuda-emu", "--batch=2", "--steps=1", "--json"
    )


@pytest.fixture(scope="module")
def imagenette(tmp_path_factory):
    root = tmp_path_factory.mktemp("imagenette")
    with tarfile.open(shared("data/imagenette-96.tar.gz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        archive.extractall(root)
    return root / "imagenette-96"


def test_bf16_tensor_core_kernels_follow_the_cpu_on_photographs(imagenette, tmp_path):
    start = load_blueprint("imagenette-64").network(10).initial_weights(0)
    # At zero, the blocks' last scales would hide the gradients of the convolutions before them.
    start |= {name: np.full_like(values, 0.5) for name, values in start.items() if name.endswith("bn2.weight")}
    save_file(start, tmp_path / "start.safetensors")
    arguments = "--data", imagenette, "--init", tmp_path / "start.safetensors", "--stop-after", 2
    overrides = "batch=8", "micro_batch=4", "log_every=1"
    for device in ("cpu", "cuda-emu"):
        done = kilonet(
            "train", "imagenette-64", *arguments, *overrides, "--out", tmp_path / device, "--device", device, mpirun=2
        )
    assert "cuda-emu (bf16)" in done.stdout
    expected_losses, losses = (
        [record["loss"] for record in records(tmp_path / name, "train")] for name in ("cpu", "cuda-emu")
    )
    assert len(losses) == 2 and losses == pytest.approx(expected_losses, rel=0.01)
    expected, found = latest_tensors(tmp_path / "cpu"), latest_tensors(tmp_path / "cuda-emu")
    convolutions = {
        name: values for name, values in load_file(tmp_path / "start.safetensors").items() if values.ndim == 4
    }
    assert len(convolutions) == 20
    for name, values in convolutions.items():
        change, wanted = found[name] - values, expected[name] - values
        assert cosine(change, wanted) > 0.9, name
        assert np.linalg.norm(change) == pytest.approx(np.linalg.norm(wanted), rel=0.1), name


def test_the_main_job_runs_through_cupy_on_the_simulated_gpu(imagenette, simulate, tmp_path):
    for split, count in (("train", 2), ("val", 1)):
        for folder in (imagenette / split).iterdir():
            (tmp_path / "data" / split / folder.name).mkdir(parents=True)
            for photograph in sorted(folder.iterdir())[:count]:
                shutil.copy(photograph, tmp_path / "data" / split / folder.name)
    recipe = "imagenette-64", "batch=8", "micro_batch=4", "log_every=1"  # so two updates are an epoch

    def train(device, last_step):
        options = "--data", tmp_path / "data", "--out", tmp_path / device, "--device", device, "--stop-after", last_step
        return kilonet("train", *recipe, *options, mpirun=2)

    train("cpu", 2)
    machine = simulate(revision=uuid.uuid4().hex)
    first = train("cuda", 1)
    assert "(bf16)" in first.stdout and "through NCCL" in first.stdout and saved_steps(tmp_path / "cuda") == [1]
    tuned = [kernel["name"] for kernel in machine.events("kernel") if kernel["is_timed"]]
    assert tuned.count("conv_forward") > 200
    Path(machine.journal).write_text("")
    second = train("cuda", 2)
    assert "resum" in second.stdout and saved_steps(tmp_path / "cuda")[-1] == 2 and first.stderr == second.stderr == ""
    for kind, count in (("train", 2), ("val", 1)):
        expected, found = ([record["loss"] for record in records(tmp_path / name, kind)] for name in ("cpu", "cuda"))
        assert len(found) == count and found == pytest.approx(expected, rel=0.01)
    # The resumed job found the self-test and the tuner's choices in the cache, so its steps were only graphs.
    kernels = machine.events("kernel")
    assert {kernel["name"] for kernel in kernels if not kernel["in_graph"]} == {"resize_filters", "resize_images"}
    assert all(kernel["tensor_cores"] == kernel["name"].startswith("conv_") for kernel in kernels)
    assert sum(event["count"] for event in machine.events("ncclAllReduce")) > 2 * 11e6
    assert len(machine.events("ncclCommDestroy")) == 2
