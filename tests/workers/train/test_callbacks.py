"""A user's callbacks, from a file or from Python."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import kilonet as api
from tests.support.commands import assert_same_run, kilonet, records, refusal, saved_steps, success

FILE = """\
import kilonet


class StopAtFive(kilonet.Callback):
    def on_step_end(self, step):
        if step == 5:
            raise kilonet.StopTraining("five are enough")


class Broken(kilonet.Callback):
    def on_log(self, logged):
        return 1 / (logged.step - 3)


class Misspelt(kilonet.Callback):
    def on_validate(self, validation): ...


class WithoutStep(kilonet.Callback):
    def on_step_end(self): ...


class NeedsArguments(kilonet.Callback):
    def __init__(self, patience): ...


def function(step): ...
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "hooks.py").write_text(FILE)
    return tmp_path / "hooks.py"


@pytest.fixture
def fit(recipe, data, run):
    return lambda *callbacks: api.train(recipe, data, run, callbacks=callbacks, device="cpu", verbose=False)


def test_the_hooks_come_in_order_and_change_nothing(fit, run, finished_run):
    events = []

    class Watcher(api.Callback):
        def on_step_end(self, step):
            events.append(f"step {step}")

        def on_save(self, step, path):
            saved = load_file(path)
            assert all(np.array_equal(values, saved[name]) for name, values in self.weights().items())
            events.append(f"save {step}")

        def on_validation(self, validation):
            assert self.run.history()[-1] == self.run.metrics == validation.record
            events.append(f"validation {validation.step}")

        def on_end(self):
            events.append("end")

    fit(watcher := Watcher())
    assert events[:7] == ["step 1", "step 2", "step 3", "step 4", "save 4", "validation 4", "step 5"]
    assert events[-4:] == ["step 12", "save 12", "validation 12", "end"] and len(events) == 19
    assert_same_run(run, finished_run)
    with pytest.raises(api.InputError, match="only while its run is training"):
        watcher.weights()


def test_a_stop_ends_all_ranks_at_that_step_until_the_run_is_resumed(train, run, file, finished_run):
    stopping = *train, f"callbacks={file}:StopAtFive"
    assert "ended early by StopAtFive: five are enough, after step 5" in kilonet(*stopping, mpirun=2).stdout
    assert saved_steps(run)[-1] == records(run, "val")[-1]["step"] == records(run, "train")[-1]["step"] == 5
    assert "ended early" in success(*stopping) and "ended early" in success("status", run)
    assert saved_steps(run)[-1] == 5
    success("resume", run)
    assert [record["loss"] for record in records(run, "train")] == [r["loss"] for r in records(finished_run, "train")]


@pytest.mark.parametrize(("hook", "step"), [("on_save", 4), ("on_validation", 4), ("on_log", 1), ("on_end", 12)])
def test_each_hook_can_stop_the_run(hook, step, fit):
    def stop(*_):
        raise api.StopTraining

    run = fit(type("Stop", (api.Callback,), {hook: stop}))
    assert (run.step, run.metrics["step"]) == (step, step)
    assert run.state == ("finished" if step == 12 else "ended early")
    assert [record["step"] for record in run.history()].count(step) == 1


def test_an_error_ends_all_ranks_with_its_line_and_loses_nothing(train, run, file, finished_run):
    done = kilonet(*train, f"callbacks=[{file}:Broken]", mpirun=2, status=2)
    problem = "Broken.on_log: ZeroDivisionError: division by zero. The run is saved after step 3"
    assert done.stderr == f"kilonet: {file}, line 12: {problem}\n"
    assert saved_steps(run) == [3]
    file.write_text(FILE.replace("logged.step - 3", "logged.step"))
    success(*train, f"callbacks=[{file}:Broken]")
    assert_same_run(run, finished_run)
    assert "logged.step - 3" not in (run / "code/callbacks/hooks.py").read_text()


@pytest.mark.parametrize("hook", ["on_start", "on_end"])
def test_an_error_at_the_start_or_the_end_is_raised(hook, fit):
    with pytest.raises(api.InputError, match=rf"test_callbacks.py, line \d+: Broken.{hook}: KeyError"):
        fit(type("Broken", (api.Callback,), {hook: lambda *_: {}[0]}))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Misspelt", "Misspelt.on_validate would never be called; did you mean 'on_validation'?"),
        ("WithoutStep", "WithoutStep.on_step_end should take (self, step)"),
        ("NeedsArguments", "missing 1 required positional argument: 'patience'"),
        ("function", "'function' should be a subclass of kilonet.Callback"),
        ("StopAtFiv", "did you mean 'StopAtFive'?"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_at_once(name, message, train, run, file):
    refused = refusal(*train, f"callbacks={file}:{name}")
    assert str(file) in refused and message in refused
    assert not run.exists()
