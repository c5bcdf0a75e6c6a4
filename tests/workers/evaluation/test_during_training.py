"""A run's further validation sets, and the classes that it never gets right."""

import json
import shutil

import pytest

from kilonet.formats.runs import best_of
from tests.support.commands import kilonet, latest_tensors, records, refusal, success
from tests.support.datasets import write_folders, write_tagged

ON_CPU = "--device", "cpu", "--workers", 0


@pytest.fixture
def other(tmp_path):
    """Images of the second and third class alone, of which one has the wrong label."""
    folder = write_folders(tmp_path / "other", train=(0, 4, 3)) / "train"
    (folder / "green/00.JPEG").rename(folder / "red/green.JPEG")
    return folder.rename(tmp_path / "sketches")


def test_further_sets_are_scored_as_by_eval_and_change_nothing(train, run, finished_run, other):
    log = success(*train, *ON_CPU, f"val_sets.sketch={other}")
    found, scored = records(run, "val"), json.loads(success("eval", run, "--data", other, "--json", *ON_CPU))
    further = {key: value for key, value in found[-1].items() if "/" in key}
    assert further == {f"sketch/{key}": scored[key] for key in ("images", "loss", "top1", "top5")}
    assert further["sketch/top1"] == pytest.approx(100 * 6 / 7) and "epoch 3/3  sketch      top-1 85.71%" in log
    without = [{key: value for key, value in record.items() if "/" not in key} for record in found]
    assert without == records(finished_run, "val")
    assert all((values == latest_tensors(finished_run)[name]).all() for name, values in latest_tensors(run).items())


@pytest.mark.slow
@pytest.mark.parametrize("has_several_labels", [False, True])
def test_validation_is_the_same_on_three_ranks_and_after_a_resume(train, run, other, tmp_path, has_several_labels):
    keys = [f"val_sets.sketch={other}", "ema_decay=0.5", "epochs=2"]
    if has_several_labels:
        write_tagged(tmp_path / "tagged")
        keys += "--data", tmp_path / "tagged"
    success(*train, *ON_CPU, *keys, "--out", tmp_path / "alone")
    success(*train, *ON_CPU, *keys, "--stop-after", 2)
    kilonet("resume", run, *ON_CPU, "-n", 3)
    assert records(run, "val") == records(tmp_path / "alone", "val")
    last = records(run, "val")[-1]
    assert "sketch/ema_top1" in last and ({"map", "ema_map", "sketch/map"} < last.keys()) == has_several_labels


def test_a_set_that_cannot_be_used_is_refused_before_anything_is_written(train, run, other):
    assert "val_sets.a: " in (message := refusal(*train, f"val_sets.a={other}x")) and "no such file" in message
    (other / "green").rename(other / "violet")
    assert "val_sets.a: " in (message := refusal(*train, f"val_sets.a={other}")) and "'violet'" in message
    assert not run.exists()


def test_a_run_resumes_without_a_set_that_is_gone(train, run, other):
    success(*train, *ON_CPU, f"val_sets.a={other}", "--stop-after", 4)
    shutil.rmtree(other)
    assert "val_sets.a=null" in refusal("resume", run, *ON_CPU)
    success("resume", run, *ON_CPU, "val_sets.a=null")
    assert ["a/top1" in record for record in records(run, "val")] == [True, False, False]


def test_a_set_of_bad_images_does_not_end_the_run(train, run, other):
    for path in other.glob("*/*"):
        path.write_bytes(path.read_bytes()[:30])
    success(*train, *ON_CPU, f"val_sets.a={other}")
    assert (run / "train.log").read_text().count("Training goes on without that set") == 1
    assert len(records(run, "val")) == 3 and not any("a/top1" in record for record in records(run, "val"))


def test_a_class_that_is_never_right_is_named_midway_and_at_the_end(train, run, finished_run, tmp_path):
    data = write_folders(tmp_path / "data")
    for path in data.glob("val/red/*"):
        path.write_bytes((data / "val/green" / path.name).read_bytes())
    success(*train, *ON_CPU, "--data", data, "epochs=6")
    named = [line.partition("epoch ")[2] for line in (run / "train.log").read_text().splitlines() if "never " in line]
    assert named == [f"{epoch}/6  never right: 'red' (0 of 2)" for epoch in (4, 6)]
    assert "never right" not in (finished_run / "train.log").read_text()


def test_a_multi_label_runs_best_checkpoint_has_the_highest_map():
    def record(top1, mean_ap, **others):
        return {"images": 10, "loss": 1, "top1": top1, "top5": 100, "map": mean_ap} | others

    ema = {"ema_loss": 1, "ema_top1": 10, "ema_top5": 100, "ema_map": 70}
    validations = {1: record(90, 50), 2: record(50, 60), 3: record(40, 55, **ema)}
    assert best_of([1, 2], validations).step == 2 and best_of([1, 2, 3], validations).score.is_ema
