"""Jobs of real MPI ranks."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.commands import (
    HANG_S,
    OPEN_MPI,
    REPOSITORY,
    SCRIPTS,
    assert_same_run,
    command,
    kilonet,
    kilonet_json,
    launcher,
    need,
    refusal_by_process,
)
from tests.support.datasets import write_folders
from tests.support.jobs import hooked_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("mpi")]
always_under_both = pytest.mark.parametrize("mpi", ["mpich", "openmpi"], indirect=True)


def test_seven_images_on_three_ranks_count_as_seven(finished_run, data):
    alone, shared = (kilonet_json("eval", finished_run, "--data", data, "--device", "cpu", "-n", n) for n in (1, 3))
    assert shared == alone and shared["images"] == 7


def test_allreduce_across_the_boundaries_of_its_pieces():
    program = """
import ml_dtypes, numpy as np
from kilonet_workers.cli.ranks import join_job
with join_job(None) as job:
    comm, pattern, right = job.comm, np.arange(2_500_003) % 41, []
    for dtype, offset in ((np.float32, 0), (ml_dtypes.bfloat16, 0), (np.int64, 2**59 + 1)):
        values = (pattern * (comm.rank + 1) + offset).astype(dtype)
        comm.allreduce_bucket(values, lambda: False)
        right.append(bool((values == (6 * pattern + 3 * offset).astype(dtype)).all()))
    results = comm.allgather((job.local_rank, all(right)))
    if comm.rank == 0:
        print(results)
"""
    arguments = [launcher(), "-n", "3", sys.executable, "-c", program]
    assert subprocess.check_output(arguments, text=True, timeout=HANG_S) == "[(0, True), (1, True), (2, True)]\n"


@pytest.mark.parametrize(("arguments", "message"), [(["epoch=1"], "'epochs'"), (["--data", "nowhere"], "nowhere")])
def test_bad_input_on_all_ranks_gets_one_message(train, arguments, message):
    assert message in refusal_by_process(*train, *arguments, mpirun=3)


def model_that_breaks_on_rank_one(tmp_path, statement):
    (tmp_path / "net.py").write_text(
        "import os\n"
        "from kilonet.runtime.replica import Replica\n"
        "def layers():\n"
        f"    if os.environ.get('PMI_RANK', os.environ.get('PMIX_RANK')) == '1': {statement}\n"
        "    return [{'type': 'connected', 'outputs': 'classes'}]\n"
    )
    return f"model={tmp_path / 'net.py'}"


def test_bad_input_on_one_rank_names_it(train, tmp_path):
    model = model_that_breaks_on_rank_one(tmp_path, "open('only-on-other-nodes')")
    assert re.match(r"kilonet: rank 1: .*net\.py, line 4", refusal_by_process(*train, model, mpirun=3))


def test_a_crash_on_one_rank_names_it_and_ends_the_job(train, tmp_path):
    model = model_that_breaks_on_rank_one(tmp_path, "Replica.update = lambda *_: 1 / 0")
    error = kilonet(*train, model, mpirun=3, status=1).stderr
    assert re.search("kilonet: rank 1 on .* failed: ZeroDivisionError", error) and "Traceback" in error


def test_a_failed_read_names_its_rank_and_file(train, tmp_path):
    data = write_folders(tmp_path / "data")
    vanishing = hooked_model(tmp_path, "rank or os.rename(here / 'data/val/green', here / 'gone')", call=1)
    error = kilonet(*train, vanishing, "--data", data, mpirun=2, status=1).stderr
    assert re.search(f"kilonet: rank 1 on .*: {data}/val/green/00.JPEG: cannot be read", error)
    assert "Traceback" not in error


def test_divergence_ends_all_ranks_with_one_message(train):
    assert kilonet(*train, "optimizer.lr=1e30", mpirun=2, status=1).stderr.count("not finite") == 1


@always_under_both
def test_a_launcher_that_mpi_does_not_know_is_refused(train, mpi):
    message = refusal_by_process(*train, env={"SLURM_STEP_NUM_TASKS": "2"})
    assert "does not match the MPI library" in message
    assert f"srun --mpi={'pmix' if mpi == 'openmpi' else 'pmi2'}" in message


def test_the_other_librarys_mpirun_is_refused(train, run, mpi):
    need(shutil.which("mpirun.openmpi"), "Open MPI")
    other = SCRIPTS / "mpirun" if mpi == "openmpi" else "mpirun.openmpi"
    environment = os.environ | {name: value for name, value in OPEN_MPI.items() if name.startswith("OMPI")}
    done = subprocess.run(
        [other, "-n", "2", *command(*train)], capture_output=True, text=True, env=environment, timeout=HANG_S
    )
    assert done.returncode == 2 and "does not match the MPI library" in done.stderr and not run.exists()


def two_ranks(train, *changes):
    """Rank 1 gets further arguments."""
    arguments = [*command(*train, mpirun=1), ":", "-n", "1", *command(*train, *changes)]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=HANG_S)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["optimizer.lr=0.2"], "optimizer.lr is 0.2 here and 0.1 on rank 0"),
        (
            ["model=alexnet", "--stop-after", 3],
            "the model is alexnet here and a list of 7 layers on rank 0; --stop-after is 3 here and None on rank 0",
        ),
    ],
)
def test_ranks_with_different_recipes_are_refused(train, run, changes, message):
    done = two_ranks(train, *changes)
    assert done.returncode == 2 and not run.exists()
    assert done.stderr.startswith(f"kilonet: rank 1: the ranks see different recipes: {message}")


def test_a_ranks_own_copy_of_the_data_must_be_the_same(train, run, data, tmp_path, finished_run):
    copy = shutil.copytree(data, tmp_path / "copy")
    shutil.copy(data / "train/red/01.JPEG", copy / "train/red/00.JPEG")
    done = two_ranks(train, "--data", copy)
    assert done.returncode == 2 and "rank 1: the ranks see different data" in done.stderr and not run.exists()
    shutil.copy(data / "train/red/00.JPEG", copy / "train/red/00.JPEG")
    assert two_ranks(train, "--data", copy, "--out", tmp_path / "unseen").returncode == 0
    assert_same_run(run, finished_run)
    assert not (tmp_path / "unseen").exists()


@always_under_both
def test_the_mpirun_example_trains_on_a_host_file(train, run, tmp_path, finished_run, mpi):
    (tmp_path / "hosts").write_text(
        "# this machine\n" + ("localhost slots=2" if mpi == "openmpi" else "localhost:2") + "\n"
    )
    environment = os.environ | {"MPIRUN": launcher(), "PATH": f"{SCRIPTS}:{os.environ['PATH']}"}
    arguments = map(str, (REPOSITORY / "deploy/mpirun.sh", tmp_path / "hosts", 2, *train[1:]))
    assert "ranks   2" in subprocess.check_output(list(arguments), env=environment, text=True, timeout=HANG_S)
    assert_same_run(run, finished_run)


@pytest.mark.parametrize("mpi", ["mpich"], indirect=True)
def test_ranks_join_under_a_launcher_that_like_pals_gives_no_size(train, run, finished_run):
    as_pals = 'export PALS_RANKID=$PMI_ID; unset PMI_SIZE; exec "$@"'
    arguments = [launcher(), "-pmi-port", "-n", "2", "sh", "-c", as_pals, "sh"]
    assert "ranks   2" in subprocess.check_output([*arguments, *command(*train)], text=True, timeout=HANG_S)
    assert_same_run(run, finished_run)
    for alone in ({"PALS_RANKID": "1"}, {"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "4"}):
        assert "does not match the MPI library" in refusal_by_process(*train, env=alone)


@always_under_both
def test_mpi_is_asked_for_no_more_threads_than_it_needs():
    program = "from kilonet_workers.distributed.launch import connect; connect(); from mpi4py import MPI; "
    program += "assert MPI.Query_thread() == MPI.THREAD_SERIALIZED"
    subprocess.run([launcher(), "-n", "2", sys.executable, "-c", program], check=True, timeout=HANG_S)
