"""Validation images stay apart from training, whether the split is found, named or held out."""

import csv
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kilonet import InputError
from kilonet_workers.data.discovery import ValidationOptions, open_data_set
from tests.support.commands import assert_same_run, in_this_process, kilonet, records, refusal, success
from tests.support.datasets import contents, jpeg, write_folders
from tests.support.forms import write_files

ON_CPU = "--device", "cpu", "--workers", 0


def with_copies(root, copies, validated):
    """All the images have one size and one middle, so only the whole file tells them apart."""

    def image(number):
        return b"%04d" % number + bytes(9000)

    files = {f"train/{'ab'[number % 2]}/{number}.jpg": image(number) for number in range(validated)}
    numbers = [*range(copies), *range(5000, 5000 + validated - copies)]
    return write_files(root, files | {f"val/{'ab'[number % 2]}/v{number}.jpg": image(number) for number in numbers})


@pytest.mark.parametrize("validated", [20, 600])
def test_validation_that_leaks_into_training_is_refused_unless_given_with_val(tmp_path, validated):
    assert len(open_data_set(with_copies(tmp_path / "few", validated // 10, validated)).validation) == validated
    root = with_copies(tmp_path / "many", copies := validated // 10 + 1, validated)
    with pytest.raises(InputError, match=f"{copies} of its {validated} images are also in .* give --val {root}/val$"):
        open_data_set(root)
    assert len(open_data_set(root, ValidationOptions(val=root / "val")).validation) == validated


def test_only_train_refuses_duplicates_across_splits(tmp_path, data, finished_run):
    for split in ("train", "val"):
        shutil.copytree(data / "train", tmp_path / "set" / split)
    assert json.loads(success("eval", finished_run, "--data", tmp_path / "set", "--json", *ON_CPU))["images"] == 48
    success("data", "pack", tmp_path / "set", tmp_path / "pack", "--workers", 0)
    assert "more than a tenth" in success("data", "check", tmp_path / "set", "--workers", 0)


def test_val_is_remembered_by_resume_and_replay_and_moves_with_the_data(tmp_path, recipe, data, run, finished_run):
    root = shutil.copytree(data, tmp_path / "set")
    (root / "val").rename(root / "test")
    train = "train", recipe, "--data", root, "--out", run, "--device", "cpu"
    assert f"give --val {root}/test; or" in refusal(*train)
    kilonet(*train, "--val", "set/test", "--stop-after", 5, mpirun=2, cwd=tmp_path)
    success("resume", run, "--data", root.rename(tmp_path / "moved"), *ON_CPU)
    assert_same_run(run, finished_run)
    assert json.loads(success("replay", run, "--step", 2, "--json"))["comparison"]["agreement"] == "identical"


def test_val_goes_into_a_batch_script(tmp_path, recipe, data, run):
    assert (
        f"--val {data}/val" in kilonet("slurm", recipe, "--data", data, "--val", "val", "--out", run, cwd=data).stdout
    )


def test_val_and_a_holdout_exclude_one_another(train, data):
    assert "both say what to validate on" in refusal(*train, "--val", data / "val", "holdout=0.1")


def test_eval_counts_bad_images(tmp_path, data, finished_run):
    root = write_files(shutil.copytree(data / "val", tmp_path / "val"), {f"red/bad{n}.jpg": "x" for n in range(6)})
    scoring = "eval", finished_run, "--data", root, "--json", *ON_CPU
    assert in_this_process(*scoring).returncode == 2
    found = json.loads(success(*scoring, "max_bad_share=0.5"))
    assert (found["images"], found["bad"], found["top1"]) == (13, 6, pytest.approx(100 * 7 / 13))


def held(root, share=0.25):
    data = open_data_set(root, ValidationOptions(holdout=share))
    return [{split.name(index) for index in range(len(split))} for split in (data.train, data.validation)]


@given(st.sets(st.integers(0, 99), min_size=3, max_size=30), st.integers(100, 199), st.sampled_from([0.1, 0.25, 0.5]))
@settings(max_examples=40)
def test_adding_an_image_moves_at_most_one_other_across_the_holdout(tmp_path_factory, numbers, added, share):
    files = {f"{name}/{number}.jpg": f"{name}{number}" for name in "ab" for number in numbers}
    without, with_it = (
        held(write_files(tmp_path_factory.mktemp("set"), version), share)[1]
        for version in (files, files | {f"a/{added}.jpg": "new"})
    )
    assert len((without ^ with_it) - {f"a/{added}.jpg"}) <= 1
    assert len(without) == 2 * max(1, round(share * len(numbers)))


def test_duplicates_stay_on_one_side_of_a_holdout(tmp_path):
    files = {
        f"{name}/{n}{copy}.jpg": f"{name}{n}" for name in "ab" for n in range(20) for copy in ("", " (1)", " copy")
    }
    data = open_data_set(write_files(tmp_path, files | {"b/stray.jpg": "a0"}), ValidationOptions(holdout=0.25))
    trained, validated = ({image for image, _ in contents(split)} for split in (data.train, data.validation))
    assert trained.isdisjoint(validated) and (len(validated), len(data.validation)) == (10, 30)


@pytest.fixture(scope="module")
def holdout_run(tmp_path_factory, recipe):
    """A run with a holdout, and its folder of images, which has no splits. Tests must change neither."""
    photos, run = write_folders(tmp_path_factory.mktemp("held")) / "train", tmp_path_factory.mktemp("held") / "run"
    photos = photos.rename(tmp_path_factory.mktemp("held") / "photos")
    success("train", recipe, "--data", photos, "--out", run, *ON_CPU, "holdout=0.25")
    return run, photos


def scored(model, data, folder, *keys):
    done = in_this_process("eval", model, "--data", data, "--csv", folder / "scores.csv", *keys, *ON_CPU)
    assert done.returncode == 0, done.stderr
    rows = list(csv.reader((folder / "scores.csv").read_text().splitlines()))[1:]
    return {"/".join(row[0].split("/")[-2:]) for row in rows}, done.stderr


def test_eval_on_a_runs_own_folder_scores_what_it_held_out(tmp_path, holdout_run):
    run, photos = holdout_run
    trained, validated = held(photos)
    success("export", run, tmp_path / "model.safetensors")
    for model in (run, tmp_path / "model.safetensors"):
        images, said = scored(model, photos, tmp_path)
        assert images == validated and "scoring the 12 held-out images" in said
    assert scored(run, photos, tmp_path, "holdout=0")[0] == trained | validated
    found = json.loads(success("eval", run, "--data", photos, "--json", *ON_CPU))
    assert found["loss"] == records(run, "val")[-1]["loss"]


def test_eval_on_other_images_with_the_same_names_scores_them_all(tmp_path, holdout_run):
    run, photos = holdout_run
    others = {path.relative_to(photos): jpeg(path.parent.name, [9, n]) for n, path in enumerate(photos.glob("*/*"))}
    images, said = scored(run, write_files(tmp_path / "others", others), tmp_path)
    assert len(images) == 48 and "held-out" not in said


def test_a_branch_never_validates_on_what_its_parent_trained_on(tmp_path, recipe, holdout_run):
    parent, photos = holdout_run
    trained, validated = held(photos)
    photos = shutil.copytree(photos, tmp_path / "photos")
    for name in sorted(validated)[::2]:
        (photos / name).unlink()
    assert held(photos)[1] & trained
    branch = "train", recipe, "--data", photos, "--from", parent, *ON_CPU, "epochs=4", "--out"
    success(*branch, tmp_path / "branch", "holdout=0.25")
    assert scored(tmp_path / "branch", photos, tmp_path)[0] == set(sorted(validated)[1::2])
    assert "would take images that it trained on" in refusal(*branch, tmp_path / "more", "holdout=0.5")


def test_a_branch_of_a_run_without_a_holdout_gets_none(train, finished_run):
    assert "held out nothing" in refusal(*train, "--from", finished_run, "epochs=4", "holdout=0.25")


@pytest.mark.parametrize(
    ("has_val", "keys", "counts"),
    [(True, (), (48, 7)), (False, (), (39, 9)), (True, ("holdout=0.25",), (36, 12))],
)
def test_a_shipped_recipe_holds_out_only_without_a_validation_split(tmp_path, finished_run, run, has_val, keys, counts):
    root = write_folders(tmp_path / "set", val=(3, 2, 2) if has_val else (0, 0, 0))
    tuning = "train", "finetune", "--init", finished_run, "--data", root, "--out", run, "batch=12", *keys, *ON_CPU
    for step in (1, 2):
        assert "{} images to train, {} to validate".format(*counts) in success(*tuning, "--stop-after", step)
