"""`kilonet resume`, and what a run keeps when its command or its weights change."""

import shutil

import pytest
import yaml

import kilonet as api
from tests.support.commands import assert_same_run, kilonet, records, refusal, success
from tests.support.datasets import TINY_RECIPE

ON_CPU = "--device", "cpu", "--workers", 0


@pytest.fixture
def halfway(tmp_path, data, run):
    """A run that stopped after step 6 of 12, and whose recipe file has since been deleted."""
    (tmp_path / "gone.yaml").write_text(TINY_RECIPE)
    success("train", "gone.yaml", "--data", data, "--out", run, "--stop-after", 6, *ON_CPU, cwd=tmp_path)
    (tmp_path / "gone.yaml").unlink()
    return run


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_resume_needs_nothing_but_the_run(halfway, finished_run, ranks):
    kilonet("resume", halfway, "-n", ranks, *ON_CPU)
    assert_same_run(halfway, finished_run)


def test_a_key_that_changes_the_result_needs_a_branch(halfway):
    assert "epochs was 3 and is now 5" in refusal("resume", halfway, "epochs=5", *ON_CPU)
    success("resume", halfway, "log_every=3", *ON_CPU)
    assert [record["step"] for record in records(halfway, "train")] == [1, 2, 3, 4, 5, 6, 9, 12]


def test_a_branch_keeps_every_other_setting_and_says_what_the_learning_rate_will_do(finished_run, run):
    output = success("resume", finished_run, "--out", run, "epochs=6", *ON_CPU)
    parent, branch = (yaml.safe_load((path / "config.yaml").read_text()) for path in (finished_run, run))
    assert branch == parent | {"epochs": 6}
    before, lrs = records(finished_run, "train")[-1]["lr"], [record["lr"] for record in records(run, "train")]
    assert f"rate was {before:.3g}. It goes on at {lrs[0]:.3g}, " in output and f"to {lrs[-1]:.3g} at step 24" in output
    assert "finished" in success("resume", finished_run, "--out", run, "epochs=6", *ON_CPU)


@pytest.mark.parametrize(("keys", "bits"), [((), 40), (("loss=bce",), 46), (("loss=bce", "gradient_bits=50"), 50)])
def test_a_run_stores_its_gradient_bits_and_a_branch_with_another_loss_chooses_anew(finished_run, run, keys, bits):
    success("resume", finished_run, "--out", run, "epochs=4", *keys, *ON_CPU)
    assert yaml.safe_load((run / "config.yaml").read_text())["gradient_bits"] == bits


def test_a_run_that_cannot_be_resumed_is_refused(halfway, data, tmp_path):
    assert "not a run directory" in refusal("resume", data)
    (info := halfway / "run.json").write_text(info.read_text().replace(str(data), "/moved"))
    assert "no longer at /moved; give --data" in refusal("resume", halfway)
    info.write_text('{"format_version": 99}')
    assert "needs a newer kilonet" in refusal("resume", halfway, "--data", data)


def test_a_key_taken_out_of_the_users_file_keeps_its_stored_value(halfway, data, tmp_path, finished_run):
    (tmp_path / "less.yaml").write_text(TINY_RECIPE.replace("label_smoothing: 0.1\n", ""))
    output = success("train", tmp_path / "less.yaml", "--data", data, "--out", halfway, *ON_CPU)
    assert "keeping the run's label_smoothing: 0.1" in output
    assert_same_run(halfway, finished_run)


def test_a_changed_init_is_refused(train, run, recipe, finished_run, tmp_path):
    first, second = tmp_path / "first.safetensors", tmp_path / "second.safetensors"
    api.load(finished_run, device="cpu").save(first)
    api.load(recipe, device="cpu", classes=3).save(second)
    success(*train, "--workers", 0, "--init", first)
    assert "finished" in success(*train, "--init", shutil.copy(first, tmp_path / "copy.safetensors"))
    assert f"did not begin from these weights, but from {first}" in refusal(*train, "--init", second)
    shutil.copy(second, first)
    assert "did not begin from these weights" in refusal(*train, "--init", first)


def test_init_is_refused_for_a_run_that_began_without_it(train, halfway, finished_run):
    assert "but from random ones" in refusal(*train, "--init", finished_run)
