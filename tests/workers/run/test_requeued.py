"""A requeue or a restart continues the run as it was, whatever has become of the user's files since."""

import shutil

import pytest

from tests.support import own_code
from tests.support.commands import assert_same_run, kilonet, refusal, saved_steps, success
from tests.support.datasets import TINY_RECIPE
from tests.support.jobs import hooked_model

FIRST = {"SLURM_JOB_ID": "7"}
REQUEUED = FIRST | {"SLURM_RESTART_COUNT": "1"}
CALLBACKS = """
import os, signal, kilonet

class Warned(kilonet.Callback):
    def on_step_end(self, step):
        if step == 3:
            os.kill(os.getpid(), signal.SIGUSR1)

class Stop(kilonet.Callback):
    def on_step_end(self, step):
        if step == 10:
            raise kilonet.StopTraining
"""


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    shutil.copy(own_code.__file__, folder / "mine.py")
    (folder / "hooks.py").write_text(CALLBACKS)
    (folder / "tiny.yaml").write_text(TINY_RECIPE)
    (folder / "recipe.yaml").write_text(
        "extends: tiny.yaml\nmodel: mine.py\nloss: mine.py:focal\naugment: {custom: mine.py:blur}\n"
    )
    return folder


@pytest.fixture
def own(project, data, run):
    return "train", project / "recipe.yaml", "--data", data, "--out", run, "--device", "cpu", "--workers", 0


def test_a_requeue_needs_none_of_the_files_as_they_were(own, project, run, tmp_path):
    success(*own, "--out", tmp_path / "whole")
    warned = *own, f"callbacks={project}/hooks.py:Warned"
    kilonet(*warned, env=FIRST, status=75)
    for name in "recipe.yaml", "mine.py", "hooks.py":
        (project / name).write_text("half: [edited")
    assert "recipe.yaml" in refusal(*warned, env=FIRST)
    log = success(*warned, env=REQUEUED)
    assert "recipe  the run's stored one" in log and f"{project}/mine.py has changed, and the run keeps" in log
    assert_same_run(run, tmp_path / "whole")


@pytest.mark.parametrize(
    ("keys", "environment"),
    [(["seed=5"], REQUEUED), ([], REQUEUED | {"SLURM_JOB_ID": "8"})],
    ids=["another command of the job", "another job"],
)
def test_a_requeue_does_not_take_over_what_it_has_not_trained(own, project, keys, environment):
    success(*own, "--stop-after", 2, env=FIRST)
    with (project / "recipe.yaml").open("a") as recipe:
        recipe.write("label_smoothing: 0.3\n")
    assert "belongs to a different run" in refusal(*own, "--stop-after", 2, *keys, env=environment)


def test_keys_that_no_checkpoint_has_yet_are_read_again(own, run, tmp_path):
    success(*own, "--stop-after", 2)
    dying = "import os, kilonet\nclass Die(kilonet.Callback):\n    def on_start(self, plan):\n"
    (tmp_path / "die.py").write_text(dying + "        'SLURM_RESTART_COUNT' in os.environ or os._exit(9)\n")
    changed = *own, f"callbacks={tmp_path}/die.py:Die", "checkpoint_every=5", "keep_checkpoints=9"
    kilonet(*changed, env=FIRST, status=9)
    success(*changed, env=REQUEUED)
    assert saved_steps(run) == [2, 4, 5, 8, 10, 12]


def test_a_run_that_a_callback_has_ended_stays_ended(own, project, run):
    stopping = *own, f"callbacks={project}/hooks.py:Stop"
    for environment in FIRST, REQUEUED:
        assert "ended early" in success(*stopping, env=environment)
        assert saved_steps(run)[-1] == 10


@pytest.mark.slow
def test_a_restart_needs_no_model_file_and_ends_with_a_callbacks_stop(train, project, run, tmp_path):
    saved = "[time.sleep(0.05) for _ in iter(lambda: any(here.glob('run/checkpoints/step-*')), True)]"
    model = hooked_model(tmp_path, f"rank == 1 and [{saved}, os.remove(__file__), os._exit(9)]")
    done = kilonet(*train, model, f"callbacks={project}/hooks.py:Stop", "-n", 2, "--restarts", 3)
    assert done.stderr.count("will be made again") == 1 and "ended early by Stop" in done.stdout
    assert saved_steps(run)[-1] == 10 and not (tmp_path / "net.py").exists()
