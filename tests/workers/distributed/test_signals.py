"""Stopping a job in good order, and the ways in which it can die."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from kilonet_workers.distributed.supervision.processes import status_of_process
from tests.soak import FAULTS, MOMENTS, soak
from tests.support.commands import assert_same_run, command, kilonet, launcher, records, refusal, saved_steps
from tests.support.jobs import Gate, RunningJob, hooked_model, kill

pytestmark = pytest.mark.slow

# As MPI_Init does while it waits for the other ranks.
HOLD_THE_GIL = "[ctypes.PyDLL(None).pthread_mutex_lock(m) for m in [ctypes.create_string_buffer(64)] * 2]"


@pytest.fixture
def train(train):
    """With loader processes, which a small machine would not start by default."""
    return *train, "--workers", 1


def assert_stops_and_resumes(job, train, run, finished_run, step=6):
    assert job.end() == 75, job.output()
    assert f"interrupted after step {step} of 12" in job.output() and "Traceback" not in job.output()
    assert saved_steps(run)[-1] == records(run, "train")[-1]["step"] == step
    kilonet(*train)
    assert_same_run(run, finished_run)


@pytest.mark.parametrize(
    ("number", "ranks", "mpi"),
    [
        (signal.SIGTERM, 1, "mpich"),
        (signal.SIGINT, 1, "mpich"),
        (signal.SIGTERM, 2, "openmpi"),
        (signal.SIGINT, 2, "mpich"),
    ],
    indirect=["mpi"],
)
def test_a_signal_to_the_job_saves_and_exits_75(train, run, tmp_path, finished_run, number, ranks, mpi):
    gate = Gate(tmp_path)
    with RunningJob(command(*train, gate.model, "-n", ranks)) as job:
        job.wait_until(gate.is_reached)
        os.killpg(job.process.pid, number)  # as a terminal does
        job.wait_until(lambda: "stopping" in job.output())
        gate.open()
        assert_stops_and_resumes(job, train, run, finished_run)


def test_sigusr1_passes_through_mpirun(mpi, train, run, tmp_path, finished_run):
    gate = Gate(tmp_path)
    with RunningJob(command(*train, gate.model, mpirun=3)) as job:
        job.wait_until(gate.is_reached)
        job.process.send_signal(signal.SIGUSR1)
        job.wait_until(lambda: "stopping" in job.output())
        job.process.send_signal(signal.SIGUSR1)  # only Ctrl-C is more urgent the second time
        gate.open()
        assert_stops_and_resumes(job, train, run, finished_run)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_to_one_rank_stops_all_at_the_same_step(train, run, tmp_path, finished_run, name):
    model = hooked_model(tmp_path, f"rank == 2 and os.kill(os.getpid(), signal.{name})")
    with RunningJob(command(*train, model, mpirun=3)) as job:
        assert_stops_and_resumes(job, train, run, finished_run)


def test_a_signal_in_the_last_validation_leaves_that_for_the_next_job(train, run, tmp_path, finished_run):
    model = hooked_model(tmp_path, "os.kill(os.getpid(), signal.SIGUSR1)", call=7, method="infer")
    with RunningJob(command(*train, model)) as job:
        job.end()
        assert len(records(run, "val")) == 2 and (run / "run.state").read_text() == "interrupted\n"
        assert_stops_and_resumes(job, train, run, finished_run, step=12)


def test_a_signal_during_the_imports_waits_for_the_first_update(train, run, finished_run):
    with RunningJob(command(*train)) as job:
        job.wait_until(lambda: "numpy" in Path(f"/proc/{job.process.pid}/maps").read_text())
        job.process.send_signal(signal.SIGUSR1)
        assert_stops_and_resumes(job, train, run, finished_run, step=1)


def test_kilonet_stop(mpi, train, run, tmp_path, finished_run):
    gate = Gate(tmp_path)
    assert "not a run directory" in refusal("stop", tmp_path)
    with RunningJob(command(*train, gate.model, mpirun=2)) as job:
        job.wait_until(gate.is_reached)
        assert "asked process" in kilonet("stop", run).stdout
        gate.open()
        job.end()
        assert "no job" in kilonet("stop", run).stdout and (run / "run.state").read_text() == "stopped\n"
        assert_stops_and_resumes(job, train, run, finished_run)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_ctrl_c_ends_the_job_at_once(train, tmp_path, ranks):
    gate = Gate(tmp_path)
    with RunningJob(command(*train, gate.model, "-n", ranks)) as job:
        job.wait_until(gate.is_reached)
        os.killpg(job.process.pid, signal.SIGINT)
        job.wait_until(lambda: "press Ctrl-C again" in job.output())
        os.killpg(job.process.pid, signal.SIGINT)
        assert job.end() == 130


@pytest.mark.parametrize(("victim", "which"), [("rank", 1), ("loader", 1), ("launcher", 0), ("launcher", -1)])
def test_a_dead_process_ends_the_job_and_leaves_nothing(mpi, train, tmp_path, victim, which):
    gate = Gate(tmp_path)  # which stays shut, so no rank can notice in the course of its work
    with RunningJob(command(*train, gate.model, mpirun=2)) as job:
        job.wait_until(gate.is_reached)
        memory = job.shared_memory()
        kill(job.pids(victim)[which])
        assert job.end() not in (0, 75)
        assert memory and not any(map(Path.exists, memory))
        if victim == "loader":
            assert re.search(r"rank \d on .*: loader process \d+ ended with status -9", job.output())


def test_a_rank_that_holds_the_gil_ends_with_its_launcher_even_without_a_stall_limit(train, tmp_path):
    model = hooked_model(tmp_path, f"rank == 1 and [(here / 'reached').touch(), {HOLD_THE_GIL}]")
    with RunningJob(command(*train, model, "--stall-limit", 0, mpirun=2)) as job:
        job.wait_until((tmp_path / "reached").exists)
        kill(status_of_process(job.pids("rank")[0]).parent)
        assert job.end() not in (0, 75)


@pytest.mark.parametrize(
    ("stall", "words"),
    [
        (HOLD_THE_GIL, "it made no progress"),
        ("(os.kill(os.getpid(), signal.SIGSTOP), time.sleep(999))", "it was stopped by a signal"),
    ],
    ids=["stuck", "stopped"],
)
def test_a_stalled_rank_ends_the_job_with_its_stack(train, run, tmp_path, stall, words):
    model = hooked_model(tmp_path, f"rank == 1 and {stall}")
    with RunningJob(command(*train, model, "--stall-limit", 6, mpirun=3)) as job:
        assert job.end() not in (0, 75)
        for text in (job.output(), (run / "train.log").read_text()):
            assert re.findall(r"rank (\d) on .* stalled", text) == ["1"]
            assert words in text and re.search(r'net\.py", line \d+ in planted_hook', text)


def test_a_hang_while_mpi_starts_ends_at_the_stall_limit():
    waits = (
        "from kilonet_workers.cli import ranks\n"
        "from kilonet_workers.distributed.supervision import stalls; stalls._MPI_S = 0\n"
        "with ranks.join_job(None, stall_limit_s=2): pass"
    )
    first, second = (["-n", "1", sys.executable, "-c", program] for program in (waits, "import time; time.sleep(999)"))
    with RunningJob([launcher(), *first, ":", *second]) as job:
        assert job.end() != 0 and re.search(r"a rank on \S+ stalled: it waited for other ranks", job.output())


def test_a_short_soak(tmp_path):
    every_kind = [(kind, restarts) for restarts, kinds in FAULTS.items() for kind in kinds]
    faults, _ = soak(tmp_path, len(every_kind))
    assert {(fault.kind, fault.restarts) for fault in faults} == set(every_kind)
    assert {fault.moment for fault in faults} == set(MOMENTS) and not any(fault.left_behind for fault in faults)
