"""A Darknet project through the commands."""

import numpy as np
import pytest
from PIL import Image

import kilonet as api
from kilonet import InputError
from kilonet.darknet.recipe.crops import resized
from kilonet_workers.data.discovery import open_data_set, open_validation
from kilonet_workers.data.forms.path_labels import PathLabels
from tests.support.commands import assert_same_run, kilonet, kilonet_json, records, refusal
from tests.support.darknet import LABELS, NAMES, TINY_CFG, TINY_SIZES, tiny_weights, write_project

TRAIN = "train", "cfg/tiny.cfg", "--data", "cfg/colours.data", "--device", "cpu", "log_every=1"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A Darknet project with a finished run and its export."""
    root = write_project(tmp_path_factory.mktemp("darknet"))
    kilonet(*TRAIN, "--out", "run", cwd=root)
    kilonet("export", "run", "trained.weights", cwd=root)
    return root


def test_a_cfg_trains_by_its_own_schedule_and_ends_with_a_validation(project):
    lrs = [record["lr"] for record in records(project / "run", "train")]
    assert lrs == pytest.approx([0.05, *(0.1 * (1 - step / 18) for step in range(2, 19))])
    validations = records(project / "run", "val")
    assert [record["step"] for record in validations] == [4, 8, 12, 16, 18] and validations[-1]["top1"] == 100


@pytest.mark.slow
def test_three_ranks_and_a_resume_from_the_resolved_recipe_are_bitwise_identical(project, run):
    kilonet(*TRAIN, "--out", run, "--stop-after", 7, "-n", 3, cwd=project)
    kilonet("train", run / "config.yaml", "--data", project / "cfg/colours.data", "--out", run, "--device", "cpu")
    assert_same_run(run, project / "run")
    assert kilonet_json("replay", run, "--step", 18)["comparison"]["agreement"] == "identical"


@pytest.mark.slow
def test_the_export_has_the_runs_accuracy_and_names(project):
    model = "trained.cfg", "--weights", "trained.weights", "--device", "cpu"
    found = kilonet_json("eval", *model, "--data", "cfg/colours.data", cwd=project)
    by_folders = kilonet_json("eval", *model, "--data", "images", "--labels", "trained.labels", cwd=project)
    logged = records(project / "run", "val")[-1] | {"bad": 0}
    keys = "images", "loss", "top1", "top5", "bad"
    for entry in (*found["per_class"], *by_folders["per_class"]):  # only --labels names the model's classes
        del entry["name"]
    assert found == by_folders and [found[key] for key in keys] == pytest.approx([logged[key] for key in keys])
    assert "taken to be those of" in kilonet("eval", *model, "--data", "images", cwd=project).stderr
    assert (project / "trained.names").read_text().splitlines() == list(NAMES)
    assert (project / "trained.weights").read_bytes()[:20] == tiny_weights(seen=18 * 12)[:20]


@pytest.mark.slow
@pytest.mark.parametrize("labels", [None, "names.list", "cfg/colours.data"])
def test_predict_shows_darknets_names_and_prepares_as_validation_does(project, labels):
    model = ["cfg/tiny.cfg", "--weights", "trained.weights", "--labels", labels] if labels else ["run"]
    (found,) = kilonet_json("predict", *model, "images/val/blue/00.JPEG", "--device", "cpu", cwd=project)
    pixels = np.asarray(Image.open(project / "images/val/blue/00.JPEG"))
    assert pixels.shape == (29, 30, 3)  # so the largest central box of the network's 14 x 16 is 26 x 30
    x = resized(pixels[1:27], 14, 16).transpose(2, 0, 1) / 255
    probability = pytest.approx(api.load(project / "run", device="cpu").forward([x])[0, 1], abs=1e-6)
    assert found["top"][0] == {"index": 1, "name": "Navy <b>", "probability": probability}


def test_finished_weights_start_again_by_init_and_unfinished_ones_go_on_by_from(project, tmp_path):
    assert "to start again, use --init" in refusal(
        *TRAIN, "--out", tmp_path / "a", "--from", "trained.weights", cwd=project
    )
    done = kilonet(*TRAIN, "--out", tmp_path / "a", "--init", "trained.weights", "--stop-after", 1, cwd=project)
    assert "loaded 9 of 9 tensors" in done.stdout and records(tmp_path / "a", "train")[0]["loss"] < 0.6
    (backup := tmp_path / "tiny.backup").write_bytes(tiny_weights(seen=15 * 12))
    kilonet(*TRAIN, "--out", tmp_path / "b", "--from", backup, cwd=project)
    assert [record["step"] for record in records(tmp_path / "b", "train")] == [16, 17, 18]


def test_a_partial_file_and_a_cfg_for_other_classes(project, tmp_path, run):
    (cfg := tmp_path / "other.cfg").write_text(TINY_CFG.replace("filters=3", "filters=10"))
    (partial := tmp_path / "other.conv.3").write_bytes(tiny_weights(count=TINY_SIZES[1]))
    done = kilonet("train", cfg, *TRAIN[2:], "--out", run, "--init", partial, "--stop-after", 1, cwd=project)
    assert (
        "leaves out layers.3," in done.stdout and "has 10 outputs, so its classifier gets the data's 3" in done.stdout
    )


def test_the_log_says_that_a_run_is_limited_only_if_its_recipe_asked_for_no_limit(project, tmp_path):
    def log(recipe):
        out = tmp_path / recipe.stem
        return kilonet("train", recipe, *TRAIN[2:], "--out", out, "--stop-after", 1, cwd=project).stdout

    (endless := tmp_path / "endless.cfg").write_text(TINY_CFG.replace("max_batches=18", ""))
    assert "endless.cfg sets no max_batches, so the run ends after 90 epochs" in log(endless)
    (recipe := tmp_path / "layers.yaml").write_text(f"model: {project / 'cfg/tiny.cfg'}\nbatch: 12\nimage_size: 16")
    assert "sets no max_batches" not in log(recipe)


def test_a_misspelt_key_is_refused_before_anything_is_written(project, tmp_path, run):
    (cfg := tmp_path / "other.cfg").write_text(TINY_CFG.replace("hue=", "heu="))
    assert "line 15: 'heu' is not a key" in refusal("train", cfg, *TRAIN[2:], "--out", run, cwd=project)
    assert not run.exists()


def test_summary_counts_a_cfgs_own_classes_and_says_that_train_refuses_its_batch(tmp_path):
    (tmp_path / "net.cfg").write_text(TINY_CFG.replace("batch=12\nsubdivisions=3", "batch=1"))
    done = kilonet("summary", tmp_path / "net.cfg", "--device", "cuda")
    assert "with 3 classes" in done.stdout and "line 2: batch: 1 is for testing" in done.stderr


def test_a_data_file_as_windows_saves_it_and_from_another_folder(tmp_path):
    root = write_project(tmp_path)
    clean = open_data_set(root / "cfg/colours.data")
    assert (clean.class_names, clean.display_names, clean.validation.labels.tolist()) == (
        LABELS,
        NAMES,
        [1] * 3 + [2, 2, 0, 0],
    )
    for path in (*root.glob("*.list"), root / "cfg/colours.data"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").replace(b"/", b"\\"))
    saved = open_data_set(root / "cfg/colours.data")
    assert (saved.class_names, saved.display_names, saved.fingerprint()) == (LABELS, NAMES, clean.fingerprint())


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("labels.list", "green", "re", r"val\.list, line 4: images/val/green/00\.JPEG names none of"),
        ("labels.list", "green", "red", r"labels\.list: names 'red' 2 times"),
        (
            "val.list",
            "val/red/01",
            "val/blue/red/01",
            r"line 7: images/val/blue/red/01\.JPEG names several classes: blue, red",
        ),
        ("cfg/colours.data", "classes=3", "classes=9", r"labels\.list: has 4 names, but .* has 9 classes"),
        ("cfg/colours.data", "val.list", "vla.list", r"colours\.data, line 3: valid: there is no file vla\.list"),
        ("cfg/colours.data", "valid ", "#", r"colours\.data: has no valid= line"),
    ],
)
def test_a_fault_in_the_data_is_named_even_after_it_was_indexed(tmp_path, file, old, new, message):
    root = write_project(tmp_path)
    (root / "images/val/blue/red").symlink_to(root / "images/val/red")
    open_validation(root / "cfg/colours.data")
    (root / file).write_text((root / file).read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        open_validation(root / "cfg/colours.data")


@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("bobcat/1.jpg", {"bobcat"}),
        ("wildcat/1.jpg", set()),
        ("train/12_cat.png", {"cat"}),
        ("train/cat12.png", {"cat"}),
        ("train/catPhoto.png", {"cat"}),
        ("dog/with_a_cat.jpg", {"dog"}),
        ("train/dog_and_cat.jpg", {"cat", "dog"}),
        ("train/3_hot_dog.jpg", {"hot_dog"}),
        ("10/7_1.png", {"10"}),
        ("train/img_101.png", set()),
        ("/home/cat/train/3_dog.png", {"dog"}),
        ("/home/cat/3.png", {"cat"}),
    ],
)
def test_which_label_a_path_names(path, found):
    labels = "cat", "bobcat", "dog", "hot_dog", "rain", "png", "10"
    assert PathLabels(labels, "/home/cat").named_in(path) == found
