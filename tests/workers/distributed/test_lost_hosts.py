"""A job on three hosts, which loses one."""

import signal
import subprocess

import pytest

from kilonet.formats.runs import list_checkpoints
from tests.support.commands import HANG_S, assert_same_run, command, kilonet_json, records, saved_steps
from tests.support.hosts import network
from tests.support.jobs import Gate, RunningJob, hooked_model, kill, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def hosts(tmp_path):
    with network(tmp_path / "net", ["login", "ada", "bob", "cyd"]) as hosts:
        yield hosts


@pytest.fixture
def across(tmp_path):
    (tmp_path / "hosts").write_text("ada\nbob\ncyd\n")
    return "--hostfile", tmp_path / "hosts", "-n", 3, "--restarts", 2


def run_on(hosts, name, *arguments):
    return subprocess.run(hosts.on(name, command(*arguments)), capture_output=True, text=True, timeout=HANG_S)


def reach(gate, job, run):
    job.wait_until(gate.is_reached)
    job.wait_until(lambda: saved_steps(run) == [4] and "step 5/12" in job.output())


def assert_ends_as_one_process(run, gate, train, tmp_path):
    """Byte for byte. The recipe in a checkpoint names the model's file, so the one process takes the same."""
    alone = tmp_path / "alone"
    subprocess.run(command(*train, gate.model, "--out", alone), check=True, capture_output=True, timeout=HANG_S)
    assert list_checkpoints(run)[-1].read_bytes() == list_checkpoints(alone)[-1].read_bytes()
    assert_same_run(run, alone)


@pytest.mark.parametrize(
    ("fault", "victim", "mpi"),
    [("kill", "ada", "mpich"), ("cut_off", "ada", "mpich"), ("kill", "cyd", "openmpi"), ("cut_off", "bob", "openmpi")],
    indirect=["mpi"],
)
def test_the_job_ends_by_itself_on_the_other_two(hosts, across, train, run, tmp_path, fault, victim, mpi):
    gate = Gate(tmp_path)
    with RunningJob(hosts.on("login", command(*train, gate.model, *across))) as job:
        reach(gate, job, run)
        assert [len(hosts.ranks_on(name)) for name in ("login", "ada", "bob", "cyd")] == [0, 1, 1, 1]
        assert any(hosts.files_on("ada", "cache/indexes").iterdir())
        assert not hosts.files_on("login", "cache/indexes").exists()
        getattr(hosts, fault)(victim)
        gate.open()
        assert job.process.wait(HANG_S) == 0, job.output()
        if fault == "cut_off":  # nothing can reach its rank, which must end all the same
            wait_until(lambda: not hosts.ranks_on(victim))
    log, (status,) = (run / "train.log").read_text(), kilonet_json("status", run)
    assert f"host {victim} stopped answering; 1 update after step 4 will be made again; restart 1 of 2" in log
    assert "resuming after step 4" in log and [line["ranks"] for line in records(run, "train")] == [3] * 4 + [2] * 8
    assert (status["state"], status["restarts"], status["updates_made_again"]) == ("finished", 1, 1)
    assert f"host {victim} stopped answering" in status["detail"]
    assert_ends_as_one_process(run, gate, train, tmp_path)


def test_resume_takes_over_when_the_commands_own_host_has_died(hosts, across, train, run, tmp_path):
    gate = Gate(tmp_path)
    with RunningJob(hosts.on("cyd", command(*train, gate.model, *across))) as job:
        reach(gate, job, run)
        assert "running" in run_on(hosts, "login", "status", run).stdout
        assert "is locked by a job that is still running" in run_on(hosts, "login", "resume", run).stderr
        hosts.cut_off("cyd")  # first, as a host that loses power closes no connection
        hosts.kill("cyd")
        gate.open()
        done = run_on(hosts, "login", "resume", run, "--device", "cpu", *across)
    assert done.returncode == 0 and "host cyd does not answer" in done.stderr, done.stderr
    assert "resuming after step 4" in done.stdout and records(run, "train")[-1]["ranks"] == 2
    assert not hosts.ranks_on("ada") and not hosts.ranks_on("bob")
    assert_ends_as_one_process(run, gate, train, tmp_path)


def test_ranks_that_lose_touch_with_the_command_save_and_are_started_again(hosts, across, train, run, tmp_path):
    is_signalled = "signal.getsignal(signal.SIGUSR1).__self__.stop_signal is not None"
    model = hooked_model(
        tmp_path, f"'KILONET_RESTART' in os.environ or list(iter(lambda: time.sleep(0.05) or {is_signalled}, True))"
    )
    with RunningJob(hosts.on("login", command(*train, model, *across))) as job:
        job.wait_until(lambda: "step 5/12" in job.output())
        (relay,) = job.pids("relay")
        kill(relay, signal.SIGSTOP)
        wait_until(lambda: not any(hosts.ranks_on(name) for name in ("ada", "bob", "cyd")))
        kill(relay, signal.SIGCONT)
        kill(job.process.pid, signal.SIGCONT)  # nsenter stops with its child
        assert job.process.wait(HANG_S) == 0, job.output()
        assert "0 updates after step 6 will be made again; restart 1 of 2" in job.output()


def test_a_run_that_only_the_commands_host_sees_is_refused_or_gives_it_rank_0(hosts, across, train, tmp_path):
    private = "--out", tmp_path / "net/local/run"
    done = run_on(hosts, "login", *train, *private, *across)
    assert done.returncode == 2 and "no host that answers sees this folder" in done.stderr, done.stderr
    assert not hosts.files_on("login", "run").exists()
    done = run_on(hosts, "cyd", *train, *private, *across)
    assert done.returncode == 0 and saved_steps(hosts.files_on("cyd", "run"))[-1] == 12, done.stderr
