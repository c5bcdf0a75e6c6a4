"""The best result that `status` shows is a checkpoint that is kept and that `--which best` opens."""

import json
import shutil

import pytest

from kilonet.formats.runs import best_of
from tests.support.commands import records, saved_steps, success
from tests.support.datasets import write_folders

ON_CPU = "--device", "cpu", "--workers", 0


def as_json(*arguments):
    found = json.loads(success(*arguments, "--json"))
    return found[0] if isinstance(found, list) else found


def test_the_best_may_be_an_early_checkpoints_ema_weights(train, run, tmp_path):
    """One validation label is wrong, so the least confident weights have the lowest loss, which breaks a tie."""
    data = write_folders(tmp_path / "data")
    shutil.move(data / "val/red/00.JPEG", data / "val/blue/wrong.JPEG")
    success(*train, "--workers", 0, "--data", data, "ema_decay=0.25", "epochs=5", "keep_checkpoints=2")
    scores = [
        (-record[f"{prefix}top1"], record[f"{prefix}loss"], record["step"], prefix)
        for record in records(run, "val")
        for prefix in ("", "ema_")
    ]
    top1, loss, step, best_prefix = min(scores)
    assert best_prefix == "ema_" and saved_steps(run) == [step, 16, 20]
    found = as_json("eval", run, "--which", "best", "--data", data, *ON_CPU)
    assert (found["top1"], found["loss"]) == pytest.approx((-top1, loss))
    assert as_json("status", run)["best_top1"] == -top1


def test_scores_on_other_images_are_not_ranked():
    def record(top1, **keys):
        return {"images": 10, "loss": 1, "top1": top1, "top5": 100} | keys

    validations = {1: record(90), 2: record(50, validation_set="b"), 3: record(40, validation_set="b")}
    assert best_of([1, 2, 3], validations).step == 2
    assert best_of([1, 2, 3, 4], validations | {4: record(10)}).step == 1


def test_a_run_whose_validation_images_change_forgets_its_earlier_best(train, run, tmp_path):
    data = write_folders(tmp_path / "data")
    success(*train, "--workers", 0, "--data", data, "--stop-after", 8)
    easy = as_json("status", run)["best_top1"]
    shutil.move(data / "val/red/00.JPEG", data / "val/blue/wrong.JPEG")
    success(*train, "--workers", 0, "--data", data)
    assert as_json("status", run)["best_top1"] == pytest.approx(600 / 7) and easy == 100
