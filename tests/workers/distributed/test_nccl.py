"""Real MPI ranks on simulated GPUs: the two routes of the gradients, and how NCCL starts, fails and ends."""

import subprocess
from collections import Counter

import pytest

from kilonet.formats.runs import list_checkpoints
from tests.support.commands import HANG_S, command, kilonet, kilonet_json, launcher
from tests.support.jobs import hooked_model

pytestmark = pytest.mark.slow


@pytest.fixture
def train(train):
    """An epoch of four updates, and its validation."""
    return *train, "--device", "cuda", "--stop-after", 4


@pytest.fixture(scope="module")
def one_ranks_checkpoints():
    return []


@pytest.fixture
def expected(one_ranks_checkpoints, simulate, train, tmp_path):
    """The checkpoint of one rank, which is made once."""
    if not one_ranks_checkpoints:
        simulate(journal=None)
        assert "ranks   1, without MPI" in kilonet(*train, "--out", tmp_path / "alone", mpirun=1).stdout
        one_ranks_checkpoints.append(checkpoint_of(tmp_path / "alone"))
    return one_ranks_checkpoints[0]


def checkpoint_of(run):
    return list_checkpoints(run)[-1].read_bytes()


def ranks_of(machine, event):
    return sorted(entry["rank"] for entry in machine.events(event))


@pytest.mark.parametrize("ranks", [2, 3])
def test_nccl_gives_one_ranks_checkpoint_and_is_destroyed_on_every_rank(expected, simulate, train, run, ranks):
    machine = simulate()
    done = kilonet(*train, mpirun=ranks)
    assert "allreduce through NCCL\n" in done.stdout and done.stderr == "" and checkpoint_of(run) == expected
    assert ranks_of(machine, "ncclCommDestroy") == list(range(ranks)) and not machine.events("ncclCommAbort")
    # Three at the start, and one bucket in each update.
    assert Counter(ranks_of(machine, "ncclAllReduce")) == dict.fromkeys(range(ranks), 3 + 4)
    # No rank makes a context on another's GPU.
    assert len({(event["process"], event["gpu"]) for event in machine.events("set device")}) == ranks
    assert sorted(event["gpu"] for event in machine.events("ncclCommInitRank")) == list(range(ranks))


@pytest.mark.parametrize(
    ("ranks", "gpus", "options", "reason"),
    [
        (2, 4, ["--no-nccl"], "--no-nccl was given"),
        (3, 4, ["--no-nccl"], "--no-nccl was given"),
        (3, 2, [], "ranks share a GPU"),
    ],
)
def test_mpi_gives_one_ranks_checkpoint(expected, simulate, train, run, ranks, gpus, options, reason):
    machine = simulate(gpus=gpus)
    done = kilonet(*train, *options, mpirun=ranks)
    assert f"through MPI by way of pinned host memory, as {reason}\n" in done.stdout and done.stderr == ""
    assert checkpoint_of(run) == expected and not machine.events("ncclCommInitRank")


@pytest.mark.parametrize(
    ("faults", "cause", "aborting"),
    [
        ({"ncclGetUniqueId": ["error", 0]}, "rank 0 (NCCL_ERROR_UNHANDLED_CUDA_ERROR", []),
        ({"ncclCommInitRank": ["error", 1]}, "rank 1 (NCCL_ERROR_UNHANDLED_CUDA_ERROR", [2]),
        ({"ncclAllReduce": ["error", 2]}, "rank 2 (NCCL_ERROR_UNHANDLED_CUDA_ERROR", [0, 1, 2]),
        ({"ncclAllReduce": ["wrong", 1]}, "rank 1 (an allreduce of 1,024 bytes gave a wrong sum", [0, 1, 2]),
        ({"ncclAllReduce": ["hang", 1], "ncclCommGetAsyncError": ["error", 1]}, "rank 1 (NCCL_ERROR_SYSTEM", [0, 1, 2]),
    ],
    ids=["no id", "initialisation", "the first allreduce", "a wrong sum", "a transfer"],
)
def test_if_nccl_fails_on_one_rank_all_take_mpi(expected, simulate, train, run, faults, cause, aborting):
    machine = simulate(nccl_faults=faults)
    assert kilonet(*train, mpirun=3).stderr == ""
    (line,) = (line for line in (run / "train.log").read_text().splitlines() if "through MPI" in line)
    assert f"as NCCL failed on {cause}" in line and "--gpu-bind=none" in line
    assert checkpoint_of(run) == expected
    assert ranks_of(machine, "ncclCommAbort") == aborting and not machine.events("ncclCommDestroy")


def test_a_hang_as_nccl_starts_has_the_plain_stall_limit_and_says_where_to_look(simulate, train):
    simulate(nccl_faults={"ncclCommInitRank": ["hang", 1]})
    done = subprocess.run(command(*train, "--stall-limit", 2, mpirun=2), capture_output=True, text=True, timeout=HANG_S)
    assert done.returncode and "for 2 s (--stall-limit). NCCL has not started" in done.stderr
    assert "NCCL_DEBUG" in done.stderr and "NCCL_SOCKET_IFNAME" in done.stderr


def test_a_failure_aborts_nccl(simulate, train, tmp_path):
    machine = simulate()
    error = kilonet(*train, hooked_model(tmp_path, "1 / (rank - 1)", call=2), mpirun=2, status=1).stderr
    assert "rank 1 on" in error and "ZeroDivisionError" in error
    assert ranks_of(machine, "ncclCommAbort") == [1] and not machine.events("ncclCommDestroy")


def test_ranks_that_each_see_only_their_own_gpu_use_nccl(expected, simulate, train, run):
    machine = simulate()
    first, second = (["-n", "1", "env", f"CUDA_VISIBLE_DEVICES={gpu}", *command(*train)] for gpu in (3, 1))
    assert "through NCCL" in subprocess.check_output([launcher(), *first, ":", *second], text=True, timeout=HANG_S)
    assert {(event["rank"], event["gpu"]) for event in machine.events("ncclCommInitRank")} == {(0, 3), (1, 1)}
    assert checkpoint_of(run) == expected


def test_bench_allreduce_times_nccl_in_every_format(simulate):
    machine = simulate()
    assert kilonet_json("bench", "allreduce", "-n", 2, "--max-mb", 1)["route"] == "NCCL"
    assert {event["dtype"] for event in machine.events("ncclAllReduce")} == {"int64", "float32", "bfloat16"}
    assert ranks_of(machine, "ncclCommDestroy") == [0, 1]
