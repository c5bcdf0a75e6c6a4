"""A job writes only into the directory that it claimed, and only while it holds it."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest

from kilonet_workers.run.claim import LostClaimError, claim
from tests.support.commands import (
    REPOSITORY,
    assert_same_run,
    command,
    files_of,
    in_this_process,
    kilonet,
    need,
    refusal,
    saved_steps,
    success,
)
from tests.support.jobs import Gate, RunningJob, hooked_model
from tests.support.writers import suspended_writers

# Bodies for flock(): how a node-local lock behaves on a second node, and how a mount without locks answers.
LOCKS = {"node-local": "return 0;", "failing": "errno = ENOSYS; return -1;"}


def on_another_host(arguments):
    need(subprocess.run(["unshare", "-ru", "true"]).returncode == 0, "user namespaces")
    return ["unshare", "-ru", "sh", "-c", 'hostname node7 && exec "$@"', "sh", *arguments]


def wait_for_first_save(gate, job, run):
    job.wait_until(gate.is_reached)
    job.wait_until(lambda: saved_steps(run) == [4] and json.loads((run / "run.json").read_text())["has_saved"])


@pytest.mark.slow
@pytest.mark.parametrize("locks", LOCKS)
def test_without_a_shared_flock_a_second_job_is_refused_and_stop_works(train, run, tmp_path, monkeypatch, locks):
    need(shutil.which("g++"), "g++")
    source = f'#include <cerrno>\nextern "C" int flock(int, int) {{ {LOCKS[locks]} }}'
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "flock.so"], input=source, text=True, check=True
    )
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "flock.so"))
    gate = Gate(tmp_path)
    with RunningJob(on_another_host(command(*train, gate.model))) as job:
        wait_for_first_save(gate, job, run)
        before = files_of(run)
        assert "is locked by a job that is still running" in kilonet(*train, status=2).stderr
        assert files_of(run) == before and " on node7" in kilonet("status", run).stdout
        assert "on node7 to stop" in kilonet("stop", run).stdout
        gate.open()
        assert job.end() == 75
    assert "resuming after step 6" in kilonet(*train).stdout


@pytest.mark.slow
def test_a_job_that_wakes_after_it_was_taken_over_writes_nothing(train, run, tmp_path, finished_run):
    gate = Gate(tmp_path)
    with RunningJob(on_another_host(command(*train, gate.model))) as job:
        wait_for_first_save(gate, job, run)
        job.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, job.process.pid, os.WSTOPPED)
        os.utime(run / "run.lock", (time.time() - 60,) * 2)
        kilonet(*train)
        before = files_of(run)
        gate.open()
        job.process.send_signal(signal.SIGCONT)
        assert job.end() == 2 and "taken over" in job.output()
    assert files_of(run) == before
    assert_same_run(run, finished_run)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["mv", "rm -r", "rm -r of all in it"])
def test_an_old_job_never_writes_into_a_new_run_of_the_same_name(train, run, tmp_path, finished_run, how):
    gate, old = Gate(tmp_path), tmp_path / "run-old"
    with RunningJob(command(*train, gate.model, "--tensorboard")) as job:
        wait_for_first_save(gate, job, run)
        if how == "mv":
            run.rename(old)
        else:
            subprocess.run(["rm", "-r", *([run] if how == "rm -r" else run.iterdir())], check=True)
        kilonet(*train, "seed=2", "--stop-after", 2)
        before = files_of(run)
        gate.open()
        assert job.end() == (0 if how == "mv" else 2), job.output()
        assert (f"finished {old}: top-1" if how == "mv" else f"{run}: has been removed or taken over") in job.output()
    assert files_of(run) == before
    if how == "mv":
        assert_same_run(old, finished_run)


def test_a_new_job_removes_the_files_that_the_last_one_had_begun(train, run, finished_run):
    success(*train, "--stop-after", 4)
    begun = [
        *("run.json", "run.state", "config.yaml", "metrics.jsonl"),
        *("checkpoints/step-00000005.safetensors", "replay/step-00000005.safetensors"),
        *("insights/history.jsonl", "insights/validation.json", "insights/batch.json"),
    ]
    (export := run / ".model.onnx.0123456789ab.partial").touch()
    with suspended_writers(*(run / name for name in begun)):
        success(*train)
    assert list(run.rglob("*.partial")) == [export]
    assert_same_run(run, finished_run)


def test_removing_the_lock_file_costs_a_job_nothing(train, run, tmp_path, finished_run):
    kilonet(*train, hooked_model(tmp_path, "(here / 'run/run.lock').unlink()"))
    assert_same_run(run, finished_run)


def test_a_new_token_shuts_earlier_ranks_out_and_never_frees_the_run(run):
    with claim(run) as relay, claim(run, relay.token) as earlier, (run / "run.lock").open() as lease:
        earlier.check_claim()
        relay.take_lease()
        assert os.fstat(lease.fileno()).st_nlink == 1  # a waiting job would have had its chance
        relay.check_claim()
        with pytest.raises(LostClaimError):
            earlier.check_claim()
        (run / "run.lock").unlink()
        relay.take_lease()
        assert relay.lease.holder().token == relay.token
    assert not run.exists()


@pytest.mark.parametrize("state", ["finished", "running"])
def test_records_whose_checkpoints_were_cleared_are_never_overwritten(train, run, finished_run, state):
    shutil.copytree(finished_run, run)
    (run / "run.state").write_text(f"{state}\n")
    shutil.rmtree(run / "checkpoints")
    before = files_of(run)
    for arguments in (train, (*train, "seed=5"), ("resume", run), ("slurm", *train[1:])):
        assert "holds the records of a run whose checkpoints are gone" in refusal(*arguments)
    assert files_of(run) == before


@pytest.mark.parametrize("stored", ["run-v1", "run-v3", "run-v5"])
def test_an_earlier_releases_records_without_checkpoints_are_not_overwritten_either(train, run, stored):
    shutil.copytree(REPOSITORY / "tests/stored" / stored, run)
    if stored == "run-v1":  # it ends before its first validation, and has no state to show that it saved
        with (run / "metrics.jsonl").open("a") as file:
            file.write('{"kind": "val", "step": 4}\n')
    shutil.rmtree(run / "checkpoints")
    assert "checkpoints are gone" in refusal(*train)


def test_a_run_that_died_before_its_first_save_starts_again(train, run, tmp_path, finished_run):
    kilonet(*train, hooked_model(tmp_path, "os.kill(os.getpid(), signal.SIGKILL)", call=3), status=-9)
    assert (run / "metrics.jsonl").read_text() and "failed" in success("status", run)
    assert in_this_process(*train).returncode == 0
    assert_same_run(run, finished_run)
