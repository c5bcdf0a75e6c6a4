"""Running a command again, branching, and the lock."""

import os
import re
import shutil

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from kilonet.formats.runs import checkpoint_path, list_checkpoints
from tests.support.commands import (
    REPOSITORY,
    assert_same_run,
    command,
    files_of,
    kilonet,
    latest_tensors,
    records,
    refusal,
    saved_steps,
)
from tests.support.datasets import TINY_RECIPE, write_folders
from tests.support.jobs import Gate, RunningJob


@pytest.fixture(scope="module")
def halfway(tmp_path_factory, recipe, data):
    run = tmp_path_factory.mktemp("halfway") / "run"
    output = kilonet("train", recipe, "--data", data, "--out", run, "--device", "cpu", "--stop-after", 6).stdout
    assert "stopped after step 6 of 12" in output
    return run


@pytest.mark.slow
def test_a_stopped_run_resumes_to_a_bitwise_identical_result(train, run, halfway, finished_run, data, tmp_path):
    shutil.copytree(halfway, run)
    assert "stopped after step 6" in kilonet(*train, "--stop-after", 5).stdout
    assert files_of(run) == files_of(halfway)
    harmless = "checkpoint_every=1", "precision=fp32", "val_resize=18", "schedule.factor=1", "keep_checkpoints=4"
    output = kilonet(*train, "--workers", 0, "--data", shutil.copytree(data, tmp_path / "moved"), *harmless).stdout
    assert "resuming after step 6" in output and "warning" not in output
    assert (run / "metrics.jsonl").read_bytes().startswith((halfway / "metrics.jsonl").read_bytes())
    assert saved_steps(run)[-4:] == [9, 10, 11, 12] and (run / "run.state").read_text() == "finished\n"
    assert "finished" in kilonet(*train).stdout
    assert_same_run(run, finished_run)


def test_records_past_the_checkpoint_are_rewritten_and_not_duplicated(train, run, finished_run):
    shutil.copytree(finished_run, run)
    list_checkpoints(run)[-1].rename(run / "checkpoints/.step-00000011.safetensors.partial")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('\0\0\0\0\n{"kind": "tra')
    kilonet(*train)
    assert_same_run(run, finished_run)
    assert not list(run.rglob("*.partial"))


def test_unreadable_validation_images_do_not_cost_the_epoch(train, run, tmp_path, finished_run):
    data = write_folders(tmp_path / "data")
    images = {path: path.read_bytes() for path in data.glob("val/*/*.JPEG")}
    for path, whole in images.items():
        path.write_bytes(whole[:200])
    assert "none of its 7 validation images" in kilonet(*train, "--data", data, status=2).stderr
    for path, whole in images.items():
        path.write_bytes(whole)
    output = kilonet(*train, "--data", data).stdout
    assert "resuming after step 4" in output and "the validation images have changed" in output
    assert_same_run(run, finished_run)


def overwrite_a_byte(data):
    with (data / "train/red/03.JPEG").open("r+b") as file:
        file.seek(-10, os.SEEK_END)
        file.write(b"\x01")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: (data / "train/red/03.JPEG").unlink(), "training images of 'red' was 16 and is now 15"),
        (lambda data: shutil.copytree(data / "train/red", data / "train/tan"), "class 3 was absent and is now 'tan'"),
        (lambda data: (data / "train/red/03.JPEG").rename(data / "train/red/99.JPEG"), "names and labels was"),
        (overwrite_a_byte, "the training images' content was"),
    ],
)
def test_changed_data_is_refused_with_the_difference(train, run, halfway, data, tmp_path, change, message):
    shutil.copytree(halfway, run)
    change(shutil.copytree(data, tmp_path / "data"))
    assert message in refusal(*train, "--data", tmp_path / "data")
    assert files_of(run) == files_of(halfway)


def test_a_changed_recipe_is_refused_with_the_difference(train, run, halfway, tmp_path):
    shutil.copytree(halfway, run)
    (tmp_path / "edited.yaml").write_text(TINY_RECIPE.replace("probability: 0.2", "probability: 0.3"))
    message = refusal("train", tmp_path / "edited.yaml", *train[2:], "optimizer.lr=0.2", "reduce=fp32")
    changes = "optimizer.lr was 0.1 and is now 0.2; reduce was exact and is now fp32; layers.2's probability was 0.2"
    assert changes in message and "--from" in message
    assert files_of(run) == files_of(halfway)


def test_other_hardware_gives_a_warning(train, run, halfway):
    shutil.copytree(halfway, run)
    output = kilonet(*train, "--device", "cuda-emu", "--stop-after", 7).stdout
    assert "not be bitwise identical to an uninterrupted run's, because device was cpu and is now cuda-emu" in output


def test_an_edited_installation_gives_a_warning(train, run, halfway, tmp_path):
    shutil.copytree(halfway, run)
    shutil.copytree(REPOSITORY / "workers", tmp_path / "edited")
    (tmp_path / "edited/kilonet_workers/addition.py").write_text("ADDED = 2\n")
    output = kilonet(*train, "--stop-after", 7, env={"PYTHONPATH": str(tmp_path / "edited")}).stdout
    assert re.search(r"not be bitwise identical .* because kilonet was \S+ and is now \S+\n", output)


def test_a_branch_with_no_change_continues_as_its_parent_would(train, run, halfway, finished_run, tmp_path):
    parent = shutil.copytree(halfway, tmp_path / "parent")
    assert "nothing has changed" in kilonet(*train, "--from", parent, "--stop-after", 7).stdout
    assert files_of(parent) == files_of(halfway)
    shutil.rmtree(parent)
    kilonet(*train, "--from", parent)
    assert list_checkpoints(run)[-1].read_bytes() == list_checkpoints(finished_run)[-1].read_bytes()
    assert [record["step"] for record in records(run, "train")] == list(range(7, 13))


def test_a_branch_takes_the_change_and_keeps_its_position_in_epochs(train, run, finished_run):
    parent = checkpoint_path(finished_run, 8)
    output = kilonet(*train, "--from", parent, "batch=6", "optimizer.lr=0", "-n", 2).stdout
    assert "after step 16: batch was 12 and is now 6; optimizer.lr was 0.1 and is now 0.0" in output
    assert [(record["step"], record["epoch"]) for record in records(run, "train")] == [(n, 3) for n in range(17, 25)]
    assert yaml.safe_load((run / "config.yaml").read_text())["batch"] == 6
    np.testing.assert_array_equal(latest_tensors(run)["layers.3.weight"], load_file(parent)["layers.3.weight"])


def test_a_branch_that_cannot_work_is_refused(train, run, finished_run, tmp_path):
    kilonet("export", finished_run, tmp_path / "export.safetensors")
    assert "use --init" in refusal(*train, "--from", tmp_path / "export.safetensors")
    assert "epochs must be more" in refusal(*train, "--from", finished_run)
    assert "has no tensor" in refusal(*train, "--from", finished_run, "model=resnet18")
    assert "another --out" in refusal(*train, "--from", checkpoint_path(finished_run, 4), "--out", finished_run)
    assert not run.exists()


@pytest.mark.slow
def test_a_second_job_is_locked_out_until_the_first_is_killed(train, run, tmp_path, finished_run):
    gate = Gate(tmp_path)
    with RunningJob(command(*train, gate.model)) as job:
        job.wait_until(gate.is_reached)
        assert f"is locked by a job that is still running (process {job.process.pid} on" in refusal(*train)
        assert len(records(run, "train")) == 5
        job.process.kill()
        kilonet(*train)
    assert_same_run(run, finished_run)
