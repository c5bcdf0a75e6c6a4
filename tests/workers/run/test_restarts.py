"""--restarts on one host, and the host file. test_lost_hosts.py has several hosts."""

import json
import os
import re
import signal
import subprocess
import time
from itertools import product
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kilonet import InputError
from kilonet.formats.runs import list_checkpoints
from kilonet.formats.snapshot import read_checkpoint
from kilonet.host.resources import core_count
from kilonet_workers.distributed.supervision.hostfile import placed, read_hostfile, with_slots_for
from kilonet_workers.run import saving
from kilonet_workers.run.claim import claim
from kilonet_workers.run.directory import RunInfo
from kilonet_workers.train.loop import _STOP_REQUEST_POLL_S
from tests.support.commands import (
    assert_same_run,
    command,
    files_of,
    kilonet,
    kilonet_json,
    refusal,
    saved_steps,
    success,
)
from tests.support.jobs import Gate, RunningJob, hooked_model, kill

KILL = "os.kill(os.getpid(), signal.SIGKILL)"
# The save after step 4 is made in the background.
SAVED = "[time.sleep(0.05) for _ in iter(lambda: any(here.glob('run/checkpoints/step-*')), True)]"
DYING_PROXY = """
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
int died = !strcmp(program_invocation_short_name, "hydra_pmi_proxy") && !mkdir(ONCE, 0700) && raise(SIGKILL);
"""


def once(statement, rank=0):
    return f"rank == {rank} and not (here / 'struck').exists() and [(here / 'struck').touch(), {statement}]"


@pytest.mark.parametrize(
    ("ranks", "mpi", "fault", "cause"),
    [
        (1, "mpich", KILL, "rank 0 was killed by SIGKILL"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                (2, "mpich", KILL, r"a rank on \S+ \(process \d+\) was killed by SIGKILL"),
                (2, "openmpi", KILL, r"rank 1 on \S+ was killed by SIGKILL"),
                (2, "mpich", "1 / 0", r"rank 1 on \S+ failed: ZeroDivisionError: division by zero"),
                (1, "mpich", "1 / 0", r"rank 0 on \S+ failed: ZeroDivisionError: division by zero"),
                (
                    2,
                    "mpich",
                    "time.sleep(999)",
                    r"rank 1 on \S+ stalled: it made no progress for 6 s \(--stall-limit\)",
                ),
                (2, "mpich", "os.kill(os.getppid(), signal.SIGSTOP), time.sleep(999)", r".* stalled: .*"),
            )
        ),
    ],
    indirect=["mpi"],
)
def test_a_failed_job_goes_on_and_says_what_failed(train, run, tmp_path, finished_run, ranks, mpi, fault, cause):
    model = hooked_model(tmp_path, once(f"{SAVED}, {fault}", ranks - 1), call=8)
    options = "-n", ranks, "--restarts", 1, "--stall-limit", 6
    done = kilonet(*train, model, "log_every=5", *options, env={"OMPI_MCA_orte_execute_quiet": "0"})
    line = f"{cause}; 3 updates after step 4 will be made again; restart 1 of 1\n"
    log = (run / "train.log").read_text()
    assert re.search(f"kilonet: {line}", done.stderr) and re.search(f"{line}(.*\n)*.*  resuming after step 4\n", log), (
        log
    )
    (status,) = kilonet_json("status", run)
    assert (status["state"], status["restarts"], status["updates_made_again"]) == ("finished", 1, 3)
    assert re.fullmatch(f"1 restart, 3 updates made again; last failure: {cause}", status["detail"])
    success(*train, "log_every=5", "--out", tmp_path / "alone")
    assert_same_run(run, tmp_path / "alone")


@pytest.mark.slow
def test_it_gives_up_after_its_restarts_even_before_the_first_checkpoint(train, run, tmp_path):
    done = kilonet(*train, hooked_model(tmp_path, KILL, call=3), "--restarts", 2, status=137)
    assert "not restarting, as --restarts is 2" in done.stderr
    assert (run / "train.log").read_text().count("resuming after step 0\n") == 2
    (status,) = kilonet_json("status", run)
    assert status["state"] == "failed" and status["detail"].startswith(
        "rank 0 was killed by SIGKILL; 2 restarts, 4 updates"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "status"), [("batch=96", 2), ("optimizer.lr=1e30", 1), ("--stop-after=3", 0), ("--dry-run", 0)]
)
def test_bad_input_divergence_and_an_early_end_are_not_restarted(train, run, change, status):
    done = kilonet(*train, "--out", run / "within", change, "-n", 2, "--restarts", 3, status=status)
    assert "restart" not in done.stderr and done.stdout.count("\nranks ") <= 1
    assert run.exists() == (change in ("optimizer.lr=1e30", "--stop-after=3"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "dies_too"),
    [*product(["kilonet stop", "signal"], [False, True]), ("signal to a rank", False), ("mv", True)],
)
def test_a_run_that_was_asked_to_stop_or_has_moved_is_not_restarted(train, run, tmp_path, how, dies_too):
    gate = Gate(tmp_path)
    with RunningJob(command(*train, gate.model, "-n", 2, "--restarts", 3)) as job:
        job.wait_until(gate.is_reached)
        if how == "kilonet stop":
            assert f"asked process {job.process.pid} on" in success("stop", run)
            time.sleep(_STOP_REQUEST_POLL_S)  # or the tiny run may end before it next looks
        elif how == "mv":
            run.rename(tmp_path / "moved")
        else:
            os.kill(job.process.pid if how == "signal" else job.pids("rank")[0], signal.SIGTERM)
            job.wait_until(lambda: how != "signal" or "stopping" in job.output())
        kill(job.pids("rank")[0]) if dies_too else gate.open()
        assert (job.end() == 75) != dies_too and job.output().count("\nranks ") == 1, job.output()
        assert ("not restarting, as the run" in job.output()) == dies_too and run.exists() == (how != "mv")


@pytest.mark.slow
def test_restart_checkpoints_bound_the_loss_and_displace_no_other(train, run, tmp_path, finished_run):
    slow = f"Replica.update = lambda *a: (time.sleep(0.5), next(calls) == 8 and {once(KILL)}, original(*a))[-1]"
    model = hooked_model(tmp_path, slow, call=1)
    with (tmp_path / "net.py").open("a") as file:
        file.write(
            "from kilonet_workers.run import saving\nsaving.RESTART_INTERVAL_S, saving._MAX_TIME_SHARE = 0.1, 1\n"
        )
    kilonet(*train, model, "--restarts", 1, "keep_checkpoints=4")
    (failure,) = map(json.loads, (run / "failures.jsonl").read_text().splitlines())
    assert failure["step"] + failure["updates_lost"] == 7 and saved_steps(run) == [4, failure["step"], 8, 12]
    assert_same_run(run, finished_run)


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [0, 1])
def test_a_proxy_that_dies_before_it_calls_back_is_no_hang(train, run, tmp_path, finished_run, restarts):
    library, arguments = tmp_path / "dying.so", command(*train, "-n", 2, "--restarts", restarts)
    compiling = ["g++", "-shared", "-fPIC", f'-DONCE="{tmp_path}/struck"', "-o", library, "-x", "c++", "-"]
    subprocess.run(compiling, input=DYING_PROXY, text=True, check=True)
    with RunningJob(["env", f"LD_PRELOAD={library}", *arguments]) as job:
        assert job.end() == (0 if restarts else 1), job.output()
        assert "kilonet: a helper of mpiexec died before the ranks had started" in job.output()
    if restarts:
        assert_same_run(run, finished_run)


def test_restart_checkpoints_come_within_a_minute_unless_they_would_take_a_hundredth_of_the_time(
    run, finished_run, monkeypatch
):
    stored, clock = read_checkpoint(list_checkpoints(finished_run)[-1]), SimpleNamespace(now=0.0, used=0.0)
    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.used))

    def seconds_between(copying_s, for_restarts, checked_s=0, writing_s=0, on_host=True):
        def frozen():
            clock.used += writing_s
            return stored.weights, stored.state

        def snapshot():
            clock.now += copying_s
            return frozen

        replica = SimpleNamespace(snapshot=snapshot, backend=SimpleNamespace(on_host=on_host))
        with claim(run) as own:
            own.begin(stored.recipe, 0, RunInfo())
            with saving.Saver(own, replica, stored, for_restarts=for_restarts) as saver:
                saver.save(1, checked_s=checked_s)
                saver.finish()
                saved_at = clock.now
                while not (saver.is_restart_save_due or saver.is_due):
                    clock.now += 1
        return round(clock.now - saved_at)

    assert 30 < seconds_between(0.1, True) < 60 and 200 < seconds_between(2, True) < 300
    assert 200 < seconds_between(1, True, checked_s=1) < 300
    assert 200 < seconds_between(1, True, writing_s=core_count()) < 300
    assert seconds_between(0.1, True, writing_s=core_count(), on_host=False) < 60
    assert seconds_between(0.1, False) in (600, 601)


@pytest.mark.slow
def test_a_second_job_is_refused_between_two_attempts_too(train, run, tmp_path):
    with RunningJob(command(*train, hooked_model(tmp_path, KILL, call=1), "--restarts", 1000)) as job:
        job.wait_until(lambda: "restart 1 of" in job.output())
        for arguments in (train, (*train, "--restarts", 1)):
            assert f"still running (process {job.process.pid} on" in kilonet(*arguments, status=2).stderr
        assert kilonet_json("status", run)[0]["state"] == "running"


def test_the_options_are_refused_where_they_cannot_act(train, run, tmp_path, finished_run):
    (tmp_path / "hosts").write_text("a:2\nb:1\n")
    assert "--restarts: is for ranks that kilonet starts" in refusal(*train, "--restarts", 1, env={"PMI_SIZE": "2"})
    assert "has only 3 slots" in refusal(*train, "--hostfile", tmp_path / "hosts", "-n", 4)
    assert "nowhere: No such file" in refusal(*train, "--hostfile", "nowhere") and not run.exists()
    run.mkdir()
    (run / "config.yaml").write_text("mine")
    assert "would be overwritten" in kilonet(*train, "--restarts", 1, status=2).stderr and len(files_of(run)) == 1


@pytest.mark.parametrize(
    "text",
    [
        "a:2\nb:1\n",
        "\ufeffA slots=2  # the first\r\n\r\nb\tSLOTS = 1 max_slots=4\r\n",
        "# as PBS writes it\na\na\nb",
    ],
)
def test_a_host_file_in_each_launchers_form(tmp_path, text):
    (tmp_path / "hosts").write_bytes(text.encode())
    assert read_hostfile(tmp_path / "hosts") == {"a": 2, "b": 1}


@pytest.mark.parametrize("line", ["-oProxyCommand=x", "a:0", "a,b", "a b", "a:two", "$(id)"])
def test_a_bad_host_file_names_the_line(tmp_path, line):
    (tmp_path / "hosts").write_text(f"good\n{line}\n")
    with pytest.raises(InputError, match="hosts, line 2: should be HOST"):
        read_hostfile(tmp_path / "hosts")


@given(st.integers(1, 9), st.integers(1, 40), st.sets(st.integers(0, 8)))
def test_no_host_gets_more_ranks_for_anothers_loss(hosts, ranks, lost):
    slots = with_slots_for(dict.fromkeys(map(str, range(hosts))), ranks, "hosts")
    whole, left = placed(slots, ranks), placed({name: n for name, n in slots.items() if int(name) not in lost}, ranks)
    assert sum(whole.values()) == ranks >= sum(left.values())
    assert all(0 < count <= max(whole.values()) for count in left.values())
