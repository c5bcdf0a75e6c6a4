"""Full-size runs on the simulated GPU, which follows their memory and executes no kernel."""

import subprocess
import sys
import uuid

import pytest

from kilonet.models.lookup import load_blueprint
from tests.support.commands import HANG_S, kilonet, kilonet_json, refusal_by_process
from tests.support.datasets import write_folders

pytestmark = pytest.mark.slow

WITHOUT_COLLECTOR = "import gc; gc.disable(); from kilonet_workers.cli.main import main; main()"


@pytest.fixture(scope="module")
def many_images(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("data"), train=(171, 171, 171))


@pytest.mark.parametrize(
    ("card", "recipe"),
    [
        ("A4000", ["resnet50", "batch=256", "micro_batch=256", "epochs=1"]),
        ("H100", ["resnet50-ffcv", "batch=512", "epochs=3", "grow_epochs=[0, 1]", "optimizer.base_batch=512"]),
    ],
    ids=["resnet50 on 16 GiB", "resnet50-ffcv"],
)
def test_a_run_with_a_cold_tuner_peaks_at_summarys_memory(simulate, many_images, run, card, recipe):
    planned = kilonet_json("summary", *recipe, "--device", "cuda", "--classes", 3)["memory_bytes"]
    machine = simulate(card=card, executes=False, revision=uuid.uuid4().hex)
    arguments = "train", *recipe, "--data", many_images, "--out", run, "--device", "cuda"
    subprocess.run([sys.executable, "-c", WITHOUT_COLLECTOR, *arguments], check=True, timeout=HANG_S)
    peak = max(event["used_bytes"] for event in machine.events("allocate"))
    assert peak == pytest.approx(planned, rel=0.02)
    assert sum(kernel["is_timed"] for kernel in machine.events("kernel")) > 500, "the tuner's races"
    shipped, shortened = (load_blueprint(recipe[0], overrides).recipe for overrides in ([], recipe[1:]))
    assert {*map(shortened.size_in, range(shortened.epochs))} == {*map(shipped.size_in, range(shipped.epochs))}


def test_the_memory_check_counts_nccls_buffers(simulate, train, run):
    simulate(card="A4000", executes=False, nccl_gib=15.7)
    assert "has 0.3 GiB free" in refusal_by_process(*train, "--device", "cuda", mpirun=2) and not run.exists()
    kilonet(*train, "--device", "cuda", "--no-nccl", "--stop-after", 1, mpirun=2)


def test_a_run_and_its_dry_run_say_once_that_micro_batches_could_merge(simulate, train):
    simulate(executes=False)
    keys = "batch=16", "micro_batch=2", "--stop-after", 1
    for options, mpirun, size in ((["--dry-run"], None, 16), ([], 2, 8)):
        output = kilonet(*train, *keys, "--device", "cuda", *options, mpirun=mpirun).stdout
        assert output.count("micro_batch=") == output.count(f"A new run with micro_batch={size} would fit") == 1
