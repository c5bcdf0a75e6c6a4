"""eval, predict and embed on a small run, against the Python API."""

import csv
import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import kilonet as api
from kilonet_workers.evaluation.real_labels import read_real_labels
from tests.support.commands import in_this_process, kilonet, refusal, success
from tests.support.datasets import write_tagged

ON_CPU = "--device", "cpu", "--workers", 0


def as_json(*arguments):
    return json.loads(success(*arguments, "--json", *ON_CPU))


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def two_classes(data, tmp_path):
    """Folders of blue and red, with two green images among them."""
    folder = shutil.copytree(data / "val", tmp_path / "two")
    for path, other in zip(sorted(folder.glob("green/*")), ("blue", "red"), strict=True):
        path.rename(folder / other / "green.JPEG")
    (folder / "green").rmdir()
    return folder


def test_overrides_score_as_a_recipe_with_those_keys_does(finished_run, recipe, data, tmp_path):
    success("export", finished_run, weights := tmp_path / "net.safetensors")
    (other := tmp_path / "other.yaml").write_text(f"extends: {recipe}\nval_size: 24\nval_flip: true\nmean: 0.3")
    keys, images = ("val_size=24", "val_flip=true", "mean=0.3"), sorted(data.glob("val/*/*"))
    expected = api.load(other, weights, device="cpu", classes=3).predict(images)
    loss = -np.log(expected[np.arange(7), [0, 0, 0, 1, 1, 2, 2]]).mean()
    assert as_json("eval", finished_run, "--data", data, *keys)["loss"] == pytest.approx(loss, rel=1e-3)
    assert as_json("eval", finished_run, "--data", data)["loss"] != pytest.approx(loss, rel=0.05)
    predicted = as_json("predict", finished_run, keys[0], data / "val", *keys[1:])
    assert [each["top"][-1]["probability"] for each in predicted] == pytest.approx(expected.min(axis=1), rel=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["val_sise=24"], "did you mean 'val_size'"),
        (["epochs=3"], "epochs: is not a key that eval takes"),
        (["val_size=big"], "val_size"),
        (["val_size=24", "image_size=32"], "image_size: has no effect"),
        (["image_width=20"], "image_width"),
    ],
)
def test_a_key_without_effect_is_refused(finished_run, data, keys, message):
    assert message in refusal("eval", finished_run, "--data", data, *keys, *ON_CPU)


@pytest.mark.parametrize("flip", ["false", "true"])
def test_only_present_classes_leaves_the_others_out_of_the_softmax(finished_run, two_classes, tmp_path, flip):
    command = "eval", finished_run, "--data", two_classes, f"val_flip={flip}"
    assert [entry["name"] for entry in as_json(*command)["per_class"]] == ["blue", "green", "red"]
    found = as_json(*command, "--only-present-classes", "--predictions", tmp_path / "out.csv")
    assert [entry["name"] for entry in found["per_class"]] == ["blue", "red"]
    model, pictures = api.load(finished_run, device="cpu"), list(map(Image.open, sorted(two_classes.glob("*/*"))))
    views = [pictures, [picture.transpose(Image.FLIP_LEFT_RIGHT) for picture in pictures]][: 1 + (flip == "true")]
    scores = np.array([model.predict(view)[:, [0, 2]] for view in views])
    expected = (scores / scores.sum(axis=2, keepdims=True)).mean(axis=0)[np.arange(7), [0, 0, 0, 0, 1, 1, 1]]
    probabilities = [float(row["label_probability"]) for row in rows_of(tmp_path / "out.csv")]
    # The mirror of a crop may lie a pixel beside the crop of the mirror.
    assert probabilities == pytest.approx(expected, abs=0.03 if flip == "true" else 1e-5)
    assert found["top1"] == pytest.approx(100 * (expected > 0.5).mean())


def test_one_class_is_nothing_to_choose_among(finished_run, two_classes):
    shutil.rmtree(two_classes / "red")
    shutil.move(two_classes, root := two_classes.with_name("val"))
    assert "two classes or more" in refusal("eval", finished_run, "--data", root.parent, "--only-present-classes")


def test_eval_prints_each_class(finished_run, two_classes):
    lines = [line.split() for line in success("eval", finished_run, "--data", two_classes, *ON_CPU).splitlines()]
    assert lines[-2:] == [["blue", "4", "75.00%", "100.00%", "85.71%"], ["red", "3", "66.67%", "100.00%", "80.00%"]]


def test_real_labels_as_people_save_them(finished_run, data, tmp_path):
    path, labels = tmp_path / "real.json", [[1, 999], []] * 25_000
    path.write_text("\ufeff" + json.dumps(labels, indent=1), newline="\r\n")
    assert read_real_labels(path) == labels
    assert "ImageNet's name for it" in refusal("eval", finished_run, "--data", data, "--real-labels", path)
    for wrong, message in ((labels[1:], "49,999 entries"), ([[], [1000]], "image 2 "), ({}, "should be ReaL's")):
        path.write_text(json.dumps(wrong))
        assert message in refusal("eval", finished_run, "--data", data, "--real-labels", path)


@given(
    st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=3), st.lists).map(json.dumps) | st.text()
)
def test_any_other_file_of_real_labels_is_refused_by_name(tmp_path, text):
    (tmp_path / "real.json").write_text(text)
    with pytest.raises(api.InputError, match=r"real\.json: "):
        read_real_labels(tmp_path / "real.json")


def test_predict_writes_a_row_for_every_image_below_a_folder(finished_run, data, tmp_path):
    photos = shutil.copytree(data / "val", tmp_path / "=photos")
    good = sorted(photos.glob("*/*"))
    for name in ("green/cut.jpg", "notes.txt", "._00.JPEG"):
        (photos / name).write_text("no image")
    (photos / "red/loop").symlink_to(photos)
    command = "predict", finished_run, "=photos", "missing/a.jpg", "--csv", "out.csv", *ON_CPU
    for top in (9, 2):  # the second replaces the first
        done = in_this_process(*command, "--top", top, cwd=tmp_path)
        assert done.returncode == 2 and "kilonet: =photos/green/cut.jpg: " in done.stderr and ".txt" in done.stderr
    rows = rows_of(tmp_path / "out.csv")
    assert [row["image"] for row in rows if not row["predicted"]] == ["'=photos/green/cut.jpg", "missing/a.jpg"]
    rows = [row for row in rows if row["predicted"]]
    assert [(row["image"], row["predicted_name"]) for row in rows] == [
        (f"'{path.relative_to(tmp_path)}", path.parent.name) for path in good
    ]
    expected = np.sort(api.load(finished_run, device="cpu").predict(good))[:, -2]
    assert [float(row["probability_2"]) for row in rows] == pytest.approx(expected, rel=1e-4)
    (tmp_path / "out.csv").write_text("image,label\n")
    assert "--force" in refusal(*command, cwd=tmp_path)


def test_predict_reads_a_pipe_and_refuses_an_empty_folder(finished_run, data, tmp_path):
    reading, writing = os.pipe()
    os.write(writing, (data / "val/red/00.JPEG").read_bytes())
    os.close(writing)
    assert as_json("predict", finished_run, f"/dev/fd/{reading}")[0]["top"][0]["name"] == "red"
    os.close(reading)
    assert "holds no image" in refusal("predict", finished_run, tmp_path, *ON_CPU)
    assert "is empty" in refusal("predict", finished_run, "", *ON_CPU)


def test_embed_gives_what_the_classifier_reads(finished_run, data, two_classes, tmp_path):
    (two_classes / "blue/01.JPEG").write_bytes(b"\xff\xd8")
    success("embed", finished_run, "--data", two_classes, "--out", out := tmp_path / "out.npz", *ON_CPU)
    found, model = np.load(out), api.load(finished_run, device="cpu")
    assert list(found["classes"][found["labels"]]) == ["blue"] * 3 + ["red"] * 3 and found["labels"][-1] == 2
    weights = model.weights()
    scores = np.exp(found["features"] @ weights["layers.5.weight"].T + weights["layers.5.bias"])
    np.testing.assert_allclose(scores / scores.sum(axis=1, keepdims=True), model.predict(found["files"]), 1e-4)
    success("embed", finished_run, "--data", data, "--split", "train", "--out", out, *ON_CPU)
    assert np.load(out)["features"].shape == (48, 16)
    success("embed", finished_run, "--data", data / "val/red", "--out", out, *ON_CPU)
    assert list(np.load(out)["labels"]) == [-1, -1]
    np.savez(out, features=[1])
    assert "--force" in refusal("embed", finished_run, "--data", data, "--out", out)


def test_a_multi_label_models_files_list_every_label(train, run, tmp_path):
    targets, names = write_tagged(data := tmp_path / "data"), np.array(["blue", "green", "red"])
    success(*train, *ON_CPU, "--data", data)
    success("eval", run, "--data", data, "--predictions", tmp_path / "out.csv", *ON_CPU)
    scores = api.load(run, device="cpu").predict(sorted(data.glob("val/*")))
    found = [[row["label_name"], row["predicted_name"]] for row in rows_of(tmp_path / "out.csv")]
    assert found == [["|".join(names[row]) for row in pair] for pair in zip(targets, scores > 0.5, strict=True)]
    success("embed", run, "--data", data, "--out", tmp_path / "out.npz", *ON_CPU)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["labels"], targets)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eval", "predict", "embed"])
def test_three_ranks_write_what_one_does(finished_run, two_classes, tmp_path, name):
    (two_classes / "red/01.JPEG").write_bytes(b"\xff\xd8")
    arguments = {
        "eval": ("--data", two_classes, "--only-present-classes", "--json", "--csv"),
        "predict": (two_classes, "--csv"),
        "embed": ("--data", two_classes, "--out"),
    }
    out = tmp_path / "out.npz"
    command = name, finished_run, *ON_CPU, "micro_batch=2", *arguments[name], out
    alone, written = in_this_process(*command), out.read_bytes()
    out.unlink()
    shared = kilonet(*command, "-n", 3, status=alone.returncode)
    assert (shared.stdout, shared.stderr, out.read_bytes()) == (alone.stdout, alone.stderr, written)
