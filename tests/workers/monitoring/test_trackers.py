"""Runs are read back from MLflow's local store and from W&B's offline files. Nothing leaves this machine."""

import json
import os
import shutil
import socket
import sqlite3
import struct
import sys
from contextlib import closing

import pytest

from kilonet.formats.runs import list_checkpoints
from kilonet.host.release import VERSION
from kilonet_workers.monitoring.trackers import callback
from tests.support.commands import assert_same_run, command, files_of, in_this_process, records, refusal, success
from tests.support.jobs import Gate, RunningJob, kill

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {
        **{"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_X_DISABLE_STATS": "true"},
        **{f"WANDB_{name}": str(tmp_path) for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")},
        **{"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"},
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(callback, "CLOSING_S", 300.0)
    monkeypatch.chdir(tmp_path)


def mlflow_runs(folder, experiment):
    """Each run, oldest first, with a function that gives a metric's history."""
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    found = client.search_runs([client.get_experiment_by_name(experiment).experiment_id], order_by=["start_time"])
    return found, lambda run, key: sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, key))


def wandb_jobs(folder):
    """The records of each offline folder, oldest first. The file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime):
        content, offset, pending, found = path.read_bytes(), 7, b"", []
        while offset + 7 <= len(content):
            if (left := -offset % 32768) and left < 7:
                offset += left
                continue
            _, length, part = struct.unpack_from("<IHB", content, offset)
            pending += content[offset + 7 : offset + 7 + length]
            offset += 7 + length
            if part in (1, 4):  # whole, or the last
                found.append(Record.FromString(pending))
                pending = b""
        yield found


def values_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_rows(job):
    return [values_of(record.history.item) for record in job if record.HasField("history")]


def history(run, name):
    kind, key = name.split("/", 1)
    return [(record["step"], record[key]) for record in records(run, kind)]


def test_a_killed_and_resumed_run_is_one_tracked_run_and_its_branch_is_another(
    train, run, finished_run, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "flowers")
    monkeypatch.setenv("WANDB_PROJECT", "flowers")
    gate = Gate(tmp_path, call=8)

    def reached_step_7():
        with closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
            return store.execute("select 1 from metrics where step = 7").fetchone()

    with RunningJob(command(*train, gate.model, "track=[wandb,mlflow]", "--workers", 0)) as job:
        job.wait_until(lambda: gate.is_reached() and "in sqlite" in job.output() and "wandb sync" in job.output())
        job.wait_until(reached_step_7)
        job.wait_until(lambda: '"train": 7' in (run / "tracking.json").read_text())
        kill(job.process.pid)
        job.end()
    (killed,), _ = mlflow_runs(tmp_path, "flowers")
    assert killed.info.status == "FAILED"
    assert list_checkpoints(run)[-1].name == "step-00000004.safetensors"

    # The run remembers where it is tracked, whatever the next shell and working directory are.
    for name in ("MLFLOW_TRACKING_URI", "WANDB_PROJECT"):
        monkeypatch.delenv(name)
    done = in_this_process("resume", run, "keep_checkpoints=5", "--workers", 0, cwd=run)
    assert done.returncode == 0 and "warning" not in done.stdout + done.stderr
    assert_same_run(run, finished_run)
    branch = tmp_path / "branch"
    success("resume", run, "--out", branch, "epochs=4", "--workers", 0)

    (tracked, branched), metric = mlflow_runs(tmp_path, "flowers")
    assert (tracked.info.run_name, tracked.info.status) == (str(run), "FINISHED")
    assert (tracked.data.params["optimizer.lr"], tracked.data.params["schedule.name"]) == ("0.1", "cosine")
    assert tracked.data.tags["job.first_command"].startswith("kilonet train ")
    assert tracked.data.tags["job.command"].startswith("kilonet resume ")
    assert tracked.data.tags["job.kilonet"].startswith(VERSION)
    assert branched.data.params["epochs"] == "4"
    assert metric(branched, "train/loss") == history(branch, "train/loss")

    jobs = list(wandb_jobs(tmp_path))
    first, second, third = (next(record.run for record in job if record.HasField("run")) for job in jobs)
    assert first.run_id == second.run_id != third.run_id
    assert first.project == second.project == "flowers"
    assert [next(record.exit.exit_code for record in job if record.HasField("exit")) for job in jobs] == [1, 0, 0]
    config = values_of(item for record in jobs[1] for item in record.config.update)
    assert (config["optimizer.lr"], config["job"]["command"].split()[1]) == (0.1, "resume")
    rows = wandb_rows(jobs[0]) + wandb_rows(jobs[1])
    assert [row["_step"] for row in rows] == list(range(15))
    for name in ("train/loss", "train/lr", "val/top1", "val/loss"):
        assert metric(tracked, name) == history(run, name)
        assert [(row[name.split("/")[0] + "/step"], row[name]) for row in rows if name in row] == history(run, name)


def test_a_tracker_that_failed_gets_the_whole_history_from_a_resume_of_the_finished_run(
    train, run, finished_run, tmp_path
):
    (tmp_path / "mlflow.db").write_text("not a database, " * 100)
    quick = {"MLFLOW_EXPERIMENT_NAME": "late"}
    output = success(*train, "track=[mlflow]", "--workers", 0, env=quick)
    assert output.count("training goes on, and the tracker is tried again") == 1
    assert "mlflow may lack the last records" in output
    (tmp_path / "mlflow.db").unlink()
    success("resume", run, "--workers", 0, env=quick)
    assert_same_run(run, finished_run)
    (tracked,), metric = mlflow_runs(tmp_path, "late")
    assert metric(tracked, "train/loss") == history(run, "train/loss") and tracked.info.status == "FINISHED"
    before = files_of(run)
    success("resume", run)
    assert files_of(run) == before


def test_a_server_that_never_answers_holds_up_nothing(train, run, finished_run, monkeypatch):
    monkeypatch.setattr(callback, "CLOSING_S", 2.0)
    with socket.create_server(("127.0.0.1", 0)) as server:
        env = {"MLFLOW_TRACKING_URI": f"http://me:secret@127.0.0.1:{server.getsockname()[1]}", "no_proxy": "127.0.0.1"}
        output = success(*train, "track=[mlflow]", "--workers", 0, env=env)
    assert "mlflow may lack the last records" in output
    assert_same_run(run, finished_run)
    assert not any(b"secret" in path.read_bytes() for path in run.iterdir() if path.is_file())


def test_another_recipe_in_a_folder_without_checkpoints_is_another_tracked_run(train, run, tmp_path):
    success(*train, "track=[wandb]", "--stop-after", 2, "--workers", 0)
    shutil.rmtree(run / "checkpoints")
    (run / "metrics.jsonl").unlink()
    success(*train, "track=[wandb]", "seed=5", "--stop-after", 2, "--workers", 0)
    jobs = list(wandb_jobs(tmp_path))
    assert len({record.run.run_id for job in jobs for record in job if record.HasField("run")}) == 2
    assert [len(wandb_rows(job)) for job in jobs] == [2, 2]


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_tracker_that_is_not_installed_is_refused_before_the_run(train, run, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    assert f"pip install '.[{name}]'" in refusal(*train, f"track=[{name}]")
    assert not run.exists()
