"""Images that cannot be read."""

import os
import shutil

import numpy as np
import pytest

import kilonet as library
from kilonet.host.storage_faults import StorageError
from kilonet.images.transforms import RandomCrop
from kilonet_workers.data.discovery import open_data_set
from kilonet_workers.data.loading.loader import Loader
from kilonet_workers.data.sampling import SampledBatch
from tests.support.commands import assert_same_run, kilonet, kilonet_json, records, refusal_by_process, saved_steps
from tests.support.datasets import copy_as_shards, write_folders

CROP = RandomCrop(8, (0.3, 1.0), (0.75, 1.33), flip=True)
KEYS = np.arange(48, dtype=np.uint64)
EVERYTHING = SampledBatch(np.arange(48), KEYS, KEYS)


def corrupt_some_images(root):
    """Returns the training files, and the validation file, that are now bad."""
    cut, text, huge, pipe, empty = (
        root / name for name in (*(f"train/red/0{index}.JPEG" for index in range(4)), "val/blue/00.JPEG")
    )
    cut.write_bytes(cut.read_bytes()[:-50])
    text.write_text("<html>")
    empty.write_bytes(b"")
    huge.write_bytes(b"P6 60000 60000 255\n")
    pipe.unlink()
    os.mkfifo(pipe)
    return [cut, text, huge, pipe], empty


def test_a_replacement_brings_its_own_label_and_nothing_else_changes(tmp_path):
    corrupt_some_images(write_folders(tmp_path))
    split = open_data_set(tmp_path).train
    with Loader(48, 8 * 8 * 3, 0) as loader:
        batch = next(loader.stream(split, CROP, iter([EVERYTHING])))
        assert (
            sorted(batch.bad)
            == np.flatnonzero(batch.sampled.indices != EVERYTHING.indices).tolist()
            == [32, 33, 34, 35]
        )
        for row, index in enumerate(batch.sampled.indices):
            assert np.array_equal(batch.images[row], CROP.of_file(split.location(index).read(), "", row))
            assert batch.labels[row] == index // 16


@pytest.mark.slow
def test_bad_images_are_reported_once_and_runs_stay_bitwise_identical(train, run, tmp_path):
    in_training, in_validation = corrupt_some_images(write_folders(data := tmp_path / "data"))
    output = kilonet(*train, "--data", data, "--workers", 0).stdout
    assert [output.count(f"warning: {path}: ") for path in (*in_training, in_validation)] == [1] * 5
    other = "--data", data, "--out", tmp_path / "other"
    assert str(in_training[0]) in kilonet(*train, *other, "--stop-after", 6, "--workers", 2, mpirun=3).stdout
    kilonet(*train, *other)
    assert_same_run(tmp_path / "other", run)
    assert kilonet_json("replay", run, "--step", 2)["comparison"]["agreement"] == "identical"

    good = [path for path in sorted(data.glob("val/*/*")) if path != in_validation]
    model = library.load(run, device="cpu")
    labels = [model.class_names.index(path.parent.name) for path in good]
    scores, logged = model.predict(good), records(run, "val")[-1]
    assert (logged["images"], logged["top5"]) == (7, pytest.approx(600 / 7))
    assert logged["top1"] == pytest.approx(100 * (scores.argmax(axis=1) == labels).sum() / 7)
    assert logged["loss"] == pytest.approx(-np.log(scores[range(6), labels]).mean(), rel=1e-4)
    assert f"{in_validation}: is empty; it counts as a miss" in kilonet("eval", run, "--data", data).stderr


@pytest.mark.slow
def test_too_many_bad_images_stop_the_run_and_lose_nothing(train, run, tmp_path):
    for path in write_folders(data := tmp_path / "data").glob("train/red/*"):
        path.write_bytes(b"")
    message = refusal_by_process(*train, "--data", data, mpirun=2)
    assert "past max_bad_share (0.01)" in message and "red/" in message and "kilonet data check" in message
    assert f"saved after step {saved_steps(run)[-1]}." in message
    assert "resuming" in kilonet(*train, "--data", data, "max_bad_share=0.4").stdout


def test_too_many_bad_validation_images_give_no_score(train, run, finished_run, tmp_path):
    data = write_folders(tmp_path / "data")
    for number in range(5):
        (data / f"val/red/bad{number}.JPEG").write_bytes(b"")
    assert kilonet_json("eval", finished_run, "--data", data)["images"] == 12
    (data / "val/red/bad5.JPEG").write_bytes(b"")
    for command in (("eval", finished_run), train):
        assert "6 of its 13 validation images are bad" in kilonet(*command, "--data", data, status=2).stderr
    assert saved_steps(run) == [4] and not records(run, "val")
    kilonet(*train, "--data", data, "max_bad_share=0.5")
    assert [record["step"] for record in records(run, "val")] == [4, 8, 12]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: shutil.rmtree(root / "train/red"), "red/00.JPEG: cannot be read"),
        (lambda root: (root / "shards/colours1k-train-0020.tar").unlink(), "0020.tar: cannot be read"),
        (
            lambda root: os.truncate(root / "shards/colours1k-train-0020.tar", 5000),
            "0020.tar: has changed since the job began",
        ),
    ],
)
def test_a_failing_file_system_is_not_taken_for_bad_images(tmp_path, damage, message):
    shards = copy_as_shards(write_folders(tmp_path), tmp_path / "shards")
    split = open_data_set(shards if "tar" in message else tmp_path).train
    damage(tmp_path)
    with Loader(48, 8 * 8 * 3, 1) as loader, pytest.raises(StorageError, match=message):
        next(loader.stream(split, CROP, iter([EVERYTHING])))
