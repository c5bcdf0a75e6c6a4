import signal

import pytest

from tests.support.commands import assert_same_run, command, files_of, in_this_process, kilonet, records, refusal
from tests.support.jobs import Gate, RunningJob, hooked_model, kill

MINE = """
import kilonet
from kilonet import nn

def plain(logits, targets):
    return -nn.sum(targets * nn.log_softmax(logits))

class Stop(kilonet.Callback):
    def on_step_end(self, step):
        raise kilonet.StopTraining("one is enough")
"""


@pytest.fixture
def sweep(train):
    return "sweep", *train[1:], "--workers", 0


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.slow
def test_a_grid_goes_past_a_diverged_run_and_trains_nothing_twice_when_it_grows(sweep, run, finished_run):
    done = kilonet(*sweep, "--sweep", "optimizer.lr=1e30,0.1", status=1)
    assert done.stderr.endswith("of the sweep's runs: 1 done, 1 diverged\n")
    assert_same_run(run / "optimizer.lr=0.1", finished_run)
    before = files_of(run / "optimizer.lr=0.1")

    done = kilonet(*sweep, "--sweep", "seed=0,1", "--sweep", "optimizer.lr=1e-1", "-n", 2)
    assert names_in(run) == ["optimizer.lr=0.1", "optimizer.lr=1e-1,seed=1", "optimizer.lr=1e30"]
    assert files_of(run / "optimizer.lr=0.1") == before
    assert records(run / "optimizer.lr=1e-1,seed=1", "train")[0]["ranks"] == 2
    assert done.stdout.splitlines()[-1].split()[:5] == ["1", "100.00%", "±", "0.00", "2"]

    assert "belongs to a different run (epochs was 3" in refusal(*sweep, "--sweep", "optimizer.lr=0.1", "epochs=4")
    # The same recipe from other weights is another run.
    done = in_this_process(*sweep, "--sweep", "seed=0", "--init", finished_run, "--stop-after", 1)
    assert done.returncode == 0 and "seed=0" in names_in(run)


@pytest.mark.slow
def test_ctrl_c_saves_the_current_run_and_the_same_command_goes_on(sweep, run, finished_run, tmp_path):
    gate = Gate(tmp_path)
    arguments = *sweep, gate.model, "--sweep", "seed=0,1"
    with RunningJob(command(*arguments)) as job:
        job.wait_until(gate.is_reached)
        kill(job.process.pid, signal.SIGINT)
        job.wait_until(lambda: "saving and stopping" in job.output())
        gate.open()
        assert job.end() == 75 and "1 interrupted, 1 not started; run the command again" in job.output()
    assert names_in(run) == ["seed=0"]
    assert "resuming after step 6" in kilonet(*arguments).stdout
    assert_same_run(run / "seed=0", finished_run)
    assert kilonet(*arguments).stdout.count("done, so it is skipped") == 2


@pytest.mark.slow
def test_a_second_sweep_skips_the_run_in_progress_and_a_killed_one_leaves_no_process(sweep, run, tmp_path):
    gate = Gate(tmp_path)
    arguments = *sweep, gate.model, "--sweep", "seed=0,1"
    with RunningJob(command(*arguments)) as job:
        job.wait_until(gate.is_reached)
        assert "1 done, 1 with another job" in kilonet(*arguments, "--stop-after", 1).stderr
        kill(job.process.pid)
        job.end()


@pytest.mark.slow
def test_a_run_that_crashes_does_not_end_the_sweep(sweep, run, tmp_path):
    model = hooked_model(tmp_path, "os.kill(os.getpid(), 9)", call=6)
    done = kilonet(*sweep, model, "--sweep", "epochs=2,1", status=1)
    assert "epochs=2: its job was killed by signal 9" in done.stdout and "1 done, 1 failed" in done.stderr
    assert (run / "epochs=1/run.state").read_text() == "finished\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sweep", "seed=0,1", "--sweep", "batch=12,96"], "with seed=0 batch=96: batch: 96 is larger than the 48"),
        (["--sweep", "optimizer.lr=0.1,fast"], "optimizer.lr: should be a valid number"),
        (["--sweep", "sead=1,2"], "did you mean 'seed'"),
        (["--sweep", "seed=1", "2"], "2: an override should be KEY=VALUE"),
        (["--sweep", "model=resnet18,gone.py"], "gone.py: no such file"),
        (["--sweep", "seed=1,2", "--hostfile", "gone"], "gone"),
    ],
)
def test_every_point_is_checked_before_the_first_starts(sweep, run, arguments, message):
    assert message in refusal(*sweep, *arguments)
    assert not run.exists()


@pytest.mark.slow
def test_own_code_is_checked_first_and_a_run_that_a_callback_ended_is_done(sweep, run, tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    for values in (
        "callbacks=mine.py:Stop,mine.py:Stp",
        "loss=mine.py:plain,mine.py:plan",
        "augment.custom=none,mine.py:plan",
    ):
        assert "did you mean" in refusal(*sweep, "--sweep", values, cwd=tmp_path) and not run.exists()
    arguments = *sweep, "--sweep", "loss=mine.py:plain", "callbacks=mine.py:Stop"
    assert "ended early by a callback" in kilonet(*arguments, cwd=tmp_path).stdout
    assert "done, so it is skipped" in in_this_process(*arguments, cwd=tmp_path).stdout


def test_a_sweep_needs_a_folder_that_is_no_run_and_no_launcher(sweep, finished_run, recipe):
    assert "is a run, and a sweep needs" in refusal(*sweep, "--sweep", "seed=1", "--out", finished_run)
    assert "is a file, and a sweep needs" in refusal(*sweep, "--sweep", "seed=1", "--out", recipe)
    assert "give -n" in refusal(*sweep, "--sweep", "seed=1", env={"PMI_SIZE": "2"})
