"""The workers as a library: training jobs that run in the caller's own process."""

import gc
import logging
import os
import signal
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from kilonet import InputError
from kilonet.backends.cuda.emulator.streams import Streams
from kilonet.runtime.replica import Replica
from kilonet_workers.distributed.job import Job, JobError
from kilonet_workers.distributed.launch import connect
from kilonet_workers.monitoring.callbacks import Callback
from kilonet_workers.monitoring.dispatch import Callbacks
from kilonet_workers.monitoring.insights import Insights
from kilonet_workers.monitoring.loggers import ProgressBar
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.train.request import TrainingRequest
from kilonet_workers.train.setup import Outcome, train
from tests.support.commands import assert_same_run, records, success


@pytest.fixture
def tiny(recipe, data, run):
    """The request that gives `finished_run`."""
    return TrainingRequest(recipe=str(recipe), data=data, out=run, device="cpu")


@pytest.fixture
def without_the_collector():
    """So that a reference cycle shows as memory that a job has not freed."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


class Recorder(Callback):
    def __init__(self):
        self.events = []

    def on_start(self, plan):
        self.events.append(("start", plan.steps))

    def on_log(self, logged):
        self.events.append(("log", logged.step, logged.loss))

    def on_validation(self, validation):
        self.events.append(("validation", validation.step, validation.accuracy.top1))

    def on_end(self):
        self.events.append(("end",))


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    threads = {thread.name for thread in threading.enumerate() if thread.name.startswith("kilonet-save")}
    files = {os.path.realpath(descriptor) for descriptor in Path("/proc/self/fd").iterdir()}
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text()
    replicas = sum(type(found) is Replica for found in gc.get_objects())
    return replicas, handlers, threads, {file for file in files if "/proc/" not in file}, children


@pytest.mark.usefixtures("without_the_collector")
def test_a_job_raises_its_input_error_and_another_then_runs_in_the_same_process(tiny, run, finished_run, capfd, caplog):
    job, before = Job(connect()), process_state()
    with pytest.raises(InputError, match="batch: 51 is larger than the 48 training images"):
        train(job, replace(tiny, overrides=["batch=51"]))
    assert not run.exists()

    with caplog.at_level(logging.INFO):
        assert train(job, replace(tiny, stop_after=5, workers=1)) == Outcome(5, 12)
        assert train(Job(connect()), tiny) == Outcome(12, 12)
    assert_same_run(run, finished_run)
    assert process_state() == before and RunDirectory(run).lease.holder() is None
    assert capfd.readouterr() == ("", "")
    assert caplog.messages[-1].startswith(f"finished {run}") and caplog.messages[-1] in (run / "train.log").read_text()


@pytest.mark.usefixtures("without_the_collector")
def test_a_job_that_fails_in_the_loop_lets_go_of_its_run_and_its_staged_data(tiny, data, run, tmp_path, finished_run):
    success("data", "pack", data, tmp_path / "pack", "--workers", 0)
    staged = replace(tiny, data=tmp_path / "pack", stage="memory", workers=1, overrides=["optimizer.lr=1e30"])
    job, before = Job(connect()), process_state()
    with pytest.raises(JobError, match="not finite") as raised:
        train(job, staged)
    assert not isinstance(raised.value, InputError) and RunDirectory(run).lease.holder() is None
    del raised  # its traceback holds the loader's memory
    assert process_state() == before
    train(job, replace(tiny, out=tmp_path / "second"))
    assert_same_run(tmp_path / "second", finished_run)


def test_a_callback_sees_what_the_run_records_and_a_built_in_one_that_raises_costs_one_warning(
    tiny, run, finished_run, monkeypatch
):
    def broken(self, step):
        raise RuntimeError("no terminal")

    monkeypatch.setattr(ProgressBar, "on_step_end", broken)
    train(Job(connect()), tiny, [recorder := Recorder()])
    logged = [("log", record["step"], record["loss"]) for record in records(run, "train")]
    validated = [("validation", record["step"], record["top1"]) for record in records(run, "val")]
    in_order = sorted(logged + validated, key=lambda event: event[1])
    assert recorder.events == [("start", range(1, 13)), *in_order, ("end",)]
    assert (run / "train.log").read_text().count("no terminal; training goes on without writing the progress bar") == 1
    assert_same_run(run, finished_run)


def test_no_callback_makes_the_host_wait_for_the_device(tiny, run, monkeypatch):
    """The emulator runs queued work only when the host waits for it, so it shows every wait that would cost time."""
    hooks, work_run_in = [], []
    notify, submit = Callbacks.notify, Streams.submit

    def noting_the_hook(callbacks, hook, *arguments):
        hooks.append(hook)
        notify(callbacks, hook, *arguments)
        hooks.pop()

    def noting_when_it_runs(streams, stream, work):
        submit(streams, stream, work._replace(run=lambda: (work_run_in.append(tuple(hooks)), work.run())))

    monkeypatch.setattr(Callbacks, "notify", noting_the_hook)
    monkeypatch.setattr(Streams, "submit", noting_when_it_runs)
    train(Job(connect()), replace(tiny, device="cuda-emu", overrides=["log_every=2"], stop_after=5, show_norms=True))
    assert set(work_run_in) == {()}
    ratios = {moment.step: moment.ratios for moment in Insights(RunDirectory(run)).history() if moment.ratios}
    assert list(ratios) == [1, 2, 4, 5] and all(0 < ratio < 1 for ratio in ratios[4].values())
