"""Jobs of real MPI ranks."""

import re
import subprocess
import sys

import numpy as np
import pytest

from kilonet_workers.comm.gradients import Seat, obstacle_to_nccl
from kilonet_workers.data.discovery import open_data_set
from tests.support.commands import HANG_S, SCRIPTS, kilonet, kilonet_json, latest_tensors, records, refusal
from tests.support.datasets import write_folders


@pytest.fixture
def train(recipe, data, tmp_path):
    return "train", recipe, "--data", data, "--out", tmp_path / "run", "--device", "cpu"


def assert_same_to_rounding(run, expected):
    found = latest_tensors(run)
    for name, values in latest_tensors(expected).items():
        np.testing.assert_allclose(found[name], values, atol=2e-5, err_msg=name)
    for kind, key in (("train", "loss"), ("val", "loss"), ("val", "top1"), ("val", "images")):
        values = [[record[key] for record in records(path, kind)] for path in (run, expected)]
        assert values[0] == pytest.approx(values[1], abs=1e-4)


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_any_number_of_ranks_gives_one_ranks_weights(train, tmp_path, finished_run, ranks):
    # Four micro-batches: dealt evenly, unevenly, and with a rank left idle.
    output = kilonet(*train, mpirun=ranks).stdout
    assert_same_to_rounding(tmp_path / "run", finished_run)
    assert {record["ranks"] for record in records(tmp_path / "run", "train")} == {ranks}
    assert output.count("finished") == 1 and ("warning" in output) == (ranks == 5)


def test_a_run_moves_between_rank_counts(train, tmp_path, finished_run):
    kilonet(*train, "-n", 3, "--stop-after", 5)
    kilonet(*train, "-n", 2)
    assert [record["ranks"] for record in records(tmp_path / "run", "train")] == [3] * 5 + [2] * 7
    assert_same_to_rounding(tmp_path / "run", finished_run)


def test_the_cuda_kernels_on_three_ranks_give_the_cpus_run(train, tmp_path, finished_run):
    output = kilonet(*train, "--device", "cuda-emu", "precision=fp32", mpirun=3).stdout
    assert "pinned host memory" in output
    assert_same_to_rounding(tmp_path / "run", finished_run)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_gpu_gives_the_cpus_run(train, tmp_path, finished_run, ranks):
    if kilonet_json("summary", "demo")["device"] != "cuda":
        pytest.skip("needs a GPU")
    kilonet(*train, "--device", "cuda", "precision=fp32", "-n", ranks)
    assert_same_to_rounding(tmp_path / "run", finished_run)


def test_seven_images_on_three_ranks_count_as_seven(finished_run, data):
    alone, shared = (kilonet_json("eval", finished_run, "--data", data, "--device", "cpu", "-n", n) for n in (1, 3))
    assert shared == alone and shared["images"] == 7


def test_allreduce_across_the_boundaries_of_its_pieces():
    program = """
import numpy as np
from kilonet_workers.comm.mpi import MpiCommunicator
from kilonet_workers.job import Job
comm, pattern = MpiCommunicator(), (np.arange(2_500_003) % 1001).astype(np.float32)
values = pattern * (comm.rank + 1)
comm.allreduce(values)
verdicts = comm.allgather((Job(comm).local_rank, bool((values == 6 * pattern).all())))
if comm.rank == 0:
    print(verdicts)
"""
    arguments = [SCRIPTS / "mpirun", "-n", "3", sys.executable, "-c", program]
    assert subprocess.check_output(arguments, text=True, timeout=HANG_S) == "[(0, True), (1, True), (2, True)]\n"


@pytest.mark.parametrize(("arguments", "message"), [(["epoch=1"], "'epochs'"), (["--data", "nowhere"], "nowhere")])
def test_bad_input_on_all_ranks_gets_one_message(train, arguments, message):
    assert message in refusal(*train, *arguments, mpirun=3)


def model_that_breaks_on_rank_one(tmp_path, statement):
    (tmp_path / "net.py").write_text(
        "import os\n"
        "from kilonet.replica import Replica\n"
        "def layers():\n"
        f"    if os.environ['PMI_RANK'] == '1': {statement}\n"
        "    return [{'type': 'connected', 'outputs': 'classes'}]\n"
    )
    return f"model={tmp_path / 'net.py'}"


def test_bad_input_on_one_rank_names_it(train, tmp_path):
    model = model_that_breaks_on_rank_one(tmp_path, "open('only-on-other-nodes')")
    assert re.match(r"kilonet: rank 1: .*net\.py, line 4", refusal(*train, model, mpirun=3))


def test_a_crash_on_one_rank_names_it_and_ends_the_job(train, tmp_path):
    model = model_that_breaks_on_rank_one(tmp_path, "Replica.update = lambda *_: 1 / 0")
    error = kilonet(*train, model, mpirun=3, status=1).stderr
    assert re.search("kilonet: rank 1 on .* failed: ZeroDivisionError", error) and "Traceback" in error


def test_a_bad_image_names_its_rank_and_file(train, tmp_path):
    data = write_folders(tmp_path / "data")
    damaged = open_data_set(data).validation.location(4).path  # in the second batch of three
    with open(damaged, "r+b") as file:  # noqa: PTH123
        file.truncate(200)
    error = kilonet(*train, "--data", data, mpirun=2, status=2).stderr
    assert re.search(f"kilonet: rank 1 on .*: {damaged}: cannot decode", error) and "Traceback" not in error


def test_divergence_ends_all_ranks_with_one_message(train):
    assert kilonet(*train, "optimizer.lr=1e30", mpirun=2, status=1).stderr.count("not finite") == 1


def test_a_launcher_that_mpi_does_not_know_is_refused(train):
    assert "does not match the MPI library" in refusal(*train, env={"SLURM_STEP_NUM_TASKS": "2"})


def test_nccl_is_used_when_each_rank_has_its_own_gpu():
    first, second, remote = Seat("a", "0000:01", True), Seat("a", "0000:02", True), Seat("b", "0000:01", True)
    assert obstacle_to_nccl([first, second, remote]) is None
    assert "share" in obstacle_to_nccl([first, second, first])
    assert "not installed" in obstacle_to_nccl([first, remote._replace(has_nccl=False)])
