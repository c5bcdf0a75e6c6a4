"""Published data sets train with their true classes, as they are or as kilonet's own messages say."""

import csv

import pytest

import kilonet
from kilonet_workers.data.discovery import ValidationOptions, open_data_set
from kilonet_workers.run.directory import RunDirectory
from tests.support import published
from tests.support.advice import named_contents, options_after
from tests.support.commands import in_this_process, records, success

# What each needs beyond --data. docs/data.md has the same table.
NEEDS = {
    "": "places365 inaturalist2021 inaturalist2018 roboflow",
    "--val": "cifar10 food101 food101_as_downloaded stanford_cars_in_folders gtsrb gtsrb_from_kaggle "
    "kaggle_scenes hugging_face",
    "holdout=0.1": "kaggle_cassava kaggle_cifar10",
    "--data": "oxford_pets stanford_cars places365_as_torchvision_leaves_it",
    "--data holdout=0.1": "cub200 places365_images_alone kaggle_dog_breeds kaggle_dogs_vs_cats",
}


@pytest.mark.parametrize("rebuild", published.ALL, ids=lambda rebuild: rebuild.__name__)
def test_a_published_layout_trains_with_the_true_labels(tmp_path, recipe, run, rebuild):
    (tmp_path / "the set").mkdir()
    (root, truth), added = rebuild(tmp_path / "the set"), []
    train = "train", recipe, "--data", root, "--out", run, "--device", "cpu", "--workers", 0, "batch=3", "epochs=1"
    while (done := in_this_process(*train, *added)).returncode:
        assert done.returncode == 2 and len(added) < 3, done.stderr
        added += options_after(done.stderr.splitlines(), tmp_path / "elsewhere")
    needed = " ".join(option for option in added if str(option).startswith(("--", "hold")))
    assert rebuild.__name__ in NEEDS.get(needed, "").split(), added
    assert "warning" not in done.stdout + done.stderr

    stored, wanted = RunDirectory(run), sorted(truth["train"].items())
    data = open_data_set(
        stored.recorded_data(), ValidationOptions(stored.recorded_val(root), 0.0 if truth["val"] else 0.1)
    )
    trained, validated = (named_contents(split, data.class_names) for split in (data.train, data.validation))
    assert (
        (trained, validated) == (wanted, sorted(truth["val"].items()))
        if truth["val"]
        else sorted(trained + validated) == wanted
    )
    assert sorted(kilonet.load(run, device="cpu").class_names) == sorted(set(truth["train"].values()))

    success(
        "eval",
        run,
        "--data",
        root,
        *(option for option in added if option != "holdout=0.1"),
        "--csv",
        tmp_path / "scores.csv",
    )
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert sorted(row["label_name"] for row in rows) == sorted(name for _, name in validated)
    assert len(rows) == records(run, "val")[-1]["images"]
