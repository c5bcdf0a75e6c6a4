"""A run reports how it read the data and what it left unused. Ambiguous data is refused, with the fix."""

import json
import shutil
import unicodedata

import pytest

from kilonet import InputError
from kilonet_workers.data.discovery import open_data_set, open_splits
from tests.support import forms
from tests.support.advice import named_contents, resolved, saved_advice
from tests.support.commands import in_this_process, kilonet, refusal, success
from tests.support.datasets import COLOURS, jpeg, write_folders
from tests.support.forms import write_files, write_zip


def two_splits(classes=("cat", "dog"), splits=("train", "val")):
    """Each image's bytes are its path, which shows where a sample came from."""
    paths = (f"{split}/{name}/{number}.jpg" for split in splits for name in classes for number in range(2))
    return {path: path for path in paths}


def labels_of(split):
    return {image.decode(): name for image, name in named_contents(split)}


def by_folder(files, split, level=1):
    return {path: path.split("/")[level] for path in files if path.startswith(split)}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


def test_a_runs_first_lines_and_data_check_report_the_same(tmp_path, recipe, run):
    root = write_folders(tmp_path / "set")
    write_files(root, {"test/1.jpg": "a", "test/2.jpg": "b", "README.md": "", "train/red/boxes.xml": "", ".git/x": ""})
    lines = success("train", recipe, "--data", root, "--out", run, "--device", "cpu", "--dry-run").splitlines()
    unused = "2 images (test/), 1 .xml file (in the class folders), 1 .md file (README.md)"
    assert lines[1:7] == [
        "data    3 classes, 48 images to train, 7 to validate",
        "classes blue, green, red",
        f"train   {root}/train, as class folders",
        f"val     {root}/val, as class folders",
        "labels  from the names of the class folders",
        f"unused  {unused}",
    ]
    assert f"unused: {unused}" in success("data", "check", root, "--workers", 0).splitlines()
    report = json.loads(success("data", "check", root, "--workers", 0, "--json"))
    assert report["unused"] == {"image": 2, ".xml file": 1, ".md file": 1}
    assert report["splits"]["val"]["labels"] == "the names of the class folders"


def test_images_that_a_list_leaves_out_are_counted(root):
    files = {f"images/{number}.jpg": str(number) for number in range(7)}
    lists = {"train.txt": "images/0.jpg 0\n./images/1.jpg 1\n", "val.txt": "images/2.jpg 1\n"}
    assert open_data_set(write_files(root, files | lists)).unused.counts == {"image": 4}


@pytest.mark.parametrize("write", forms.NAMED + forms.UNNAMED, ids=lambda write: write.__name__)
def test_imagenets_forms_cause_no_warning(tmp_path, recipe, run, write):
    (root := tmp_path / "set").mkdir()
    data = write(root)
    for command in (
        ("train", recipe, "--data", data, "--out", run, "--device", "cpu", "--dry-run"),
        ("data", "check", data),
    ):
        done = in_this_process(*command, "--workers", 0)
        assert done.returncode == 0 and all("converted once" in line for line in done.stderr.splitlines())


@pytest.mark.parametrize("table", ["id,name\n0,dog\n1,cat\n", "0 dog\n1 cat\n"])
def test_a_numbered_class_list_is_not_taken_for_labels_of_numbered_images(root, table):
    files = {"train/cat/0.jpg": "0", "train/dog/1.jpg": "1", "val/cat/2.jpg": "2", "mapping.csv": table}
    assert open_data_set(write_files(root, files)).unused.counts == {".csv file": 1}


def test_other_files_that_cannot_be_read_are_only_counted(root):
    others = {"README.txt": "café".encode("cp1252"), "credits.csv": "file,author\n0.jpg,Lee, Ann\n", "notes.json": "{"}
    assert sum(open_data_set(write_files(root, two_splits() | others)).unused.counts.values()) == 3


def test_imagenettes_table_of_noisy_labels_is_only_counted(root):
    files = two_splits(forms.WNIDS[:2])
    rows = [f"{path},{path.split('/')[1]},{forms.WNIDS[0]},{path[0] == 'v'}\n" for path in files]
    table = "path,noisy_labels_0,noisy_labels_50,is_valid\n" + "".join(rows)
    data = open_data_set(write_files(root, files | {"noisy_imagenette.csv": table}))
    assert (labels_of(data.train), data.unused.counts) == (by_folder(files, "train"), {".csv file": 1})


def test_data_check_reports_a_missing_validation_split_and_exits_0(tmp_path):
    shutil.rmtree(write_folders(tmp_path) / "val")
    assert "There is no validation split" in success("data", "check", tmp_path, "--workers", 0)


AMBIGUOUS = {
    "unread images": (
        {"train/cat/scan.dcm": "x", "train/dog/scan.DCM": "y"},
        r"cat/scan\.dcm: is a DICOM image, as are 1 more",
    ),
    "an empty class": ({"train/emu/notes.txt": ""}, r"train/emu: this class has no images, only 1 \.txt file"),
    "a run": ({"train/run/run.json": "{}", "train/run/checkpoints/x": ""}, "train/run: is a run directory inside"),
    "a loose image": ({"train/cover.jpg": "x"}, r"train/cover\.jpg: has no label"),
    "a table that is not UTF-8": ({"train/labels.csv": "path,label".encode("utf-16")}, "UTF-8.*It may hold labels"),
    "a broken table": ({"labels.csv": 'path,label\n0.jpg,"cat\n'}, "do not pair up.*It may hold labels"),
    "unclear columns": ({"train/x.csv": "Photographs\ncat/0;dog\ndog/0;cat\n"}, "in columns that are not clear"),
    "a spreadsheet": ({"Labels.xlsx": "PK"}, "spreadsheets are not read"),
    "an image without its suffix": ({"train/cat/9.jpg_large": jpeg("red", 0)}, "is an image without an image's suffix"),
    "a rival split": ({"valid/cat/9.jpg": "x"}, "both val and valid could be the val split"),
}


@pytest.mark.parametrize("fault", AMBIGUOUS)
def test_files_that_would_be_skipped_are_refused_until_they_are_ignored(root, recipe, run, fault):
    extra, message = AMBIGUOUS[fault]
    data = resolved(write_files(root, (files := two_splits()) | extra), message)
    assert (labels_of(data.train), labels_of(data.validation)) == (by_folder(files, "train"), by_folder(files, "val"))
    assert data.unused.counts
    training = in_this_process("train", recipe, "--data", root, "--out", run, "--device", "cpu")
    checking = in_this_process("data", "check", root)
    assert (training.returncode, checking.returncode, run.exists()) == (2, 2, False)
    assert training.stderr == checking.stderr


@pytest.mark.parametrize("link", ["train/cat/9.jpg", "train/emu", "val/dog/more", "extra"])
def test_a_broken_link_is_refused(root, link):
    (write_files(root, files := two_splits()) / link).symlink_to("gone")
    assert labels_of(resolved(root, f"{link}: is a broken link").train) == by_folder(files, "train")


def test_a_run_directory_among_the_classes_is_refused(tmp_path, recipe):
    root = write_folders(tmp_path / "set")
    message = refusal("train", recipe, "--data", root, "--out", root / "train/first", "--device", "cpu")
    assert message.endswith(f"give --out {root}/runs/first") and not (root / "train/first").exists()
    for said in ("step 12", "finished"):
        assert said in success("train", recipe, "--data", root, "--out", root / "runs/first", "--device", "cpu")


def test_a_table_that_disagrees_with_the_folders(root):
    truth = {path: "young" if "0" in path else "old" for path in two_splits()}
    table = "path,label\n" + "".join(f"{path},{label}\n" for path, label in truth.items())
    data = resolved(write_files(root, two_splits() | {"labels.csv": table}), r"labels\.csv, line 3: labels .* as 'old'")
    assert labels_of(data.train) | labels_of(data.validation) == truth


@pytest.mark.parametrize("spelling", [{"cat": "cat", "dog": "Dog"}, {"cat": 1, "dog": 0}])
def test_a_table_that_agrees_with_the_folders_is_only_counted(root, spelling):
    table = "path,label\n" + "".join(f"{path},{spelling[path.split('/')[1]]}\n" for path in two_splits())
    data = open_data_set(write_files(root, two_splits() | {"labels.csv": table}))
    assert (data.class_names, data.unused.counts) == (("cat", "dog"), {".csv file": 1})


@pytest.mark.parametrize("splits", [("seg_train", "seg_valid"), ("Train Set", "val-set"), ("trainImages", "valImages")])
@pytest.mark.parametrize("top", ["", "archive (3)/", "a/b/"])
def test_splits_with_a_prefix_or_suffix_under_any_top_folder(root, splits, top):
    files = two_splits(splits=splits)
    data = open_data_set(write_files(root, {top + path: image for path, image in files.items()}))
    assert [labels_of(split) for split in (data.train, data.validation)] == [
        by_folder(files, split) for split in splits
    ]


def test_containers_are_not_taken_for_classes(root):
    files = two_splits(splits=("images", "annotations"))
    splits, unused, _ = resolved(write_files(root, files), "images", open_splits)
    assert (labels_of(splits["train"]), unused.counts) == (by_folder(files, "images"), {"image": 4})


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (("animals/cat", "animals/dog", "plants/oak"), ("cat", "dog", "oak")),
        (("a/abbey", "c/church/indoor", "c/church/outdoor"), ("a/abbey", "c/church/indoor", "c/church/outdoor")),
    ],
)
def test_classes_that_hold_only_further_folders(root, classes, expected):
    data = resolved(write_files(root, files := two_splits(classes)), "holds only further folders")
    assert data.class_names == expected
    assert all(f"/{name}/" in path for path, name in labels_of(data.validation).items())
    kept = write_files(root, {"dataset.yaml": "depth: 1"})
    assert labels_of(open_data_set(kept).train) == by_folder(files, "train")


@pytest.mark.parametrize(
    ("inner", "taken"), [(("images", "masks"), ("images",)), (("train", "test"), ("train", "test"))]
)
def test_classes_with_their_own_splits_or_masks(root, inner, taken):
    files = two_splits(classes=inner, splits=("cat", "dog"))
    splits, _, _ = resolved(write_files(root, files), "cat", open_splits)
    assert labels_of(splits["train"]) == {path: path[:3] for path in files if path.split("/")[1] in taken}


@pytest.mark.parametrize(("folders", "heading"), [(("skin_part_1", "skin_part_2"), "grade"), (("old", "new"), "dx")])
def test_a_downloads_parts_are_not_taken_for_classes(root, folders, heading):
    truth = {f"{folders[number % 2]}/ISIC_{number}.jpg": ("mel", "nv", "bcc")[number // 2] for number in range(6)}
    table = f"image_id,{heading}\n" + "".join(f"{path[-10:-4]},{label}\n" for path, label in truth.items())
    splits, _, _ = resolved(
        write_files(root, {path: path for path in truth} | {"skin.csv": table}), "skin.csv", open_splits
    )
    assert labels_of(splits["train"]) == truth


def test_a_zip_among_the_classes_is_refused_unless_they_came_from_it(root):
    write_zip(write_files(root, two_splits()) / "train/download.zip", {"photos/cat/0.jpg": "x"})
    assert open_data_set(root).unused.counts == {"archive": 1}
    write_zip(root / "train/emu.zip", {"0.jpg": "x"})
    assert resolved(root, r"emu\.zip: holds images, and may be a class").class_names == ("cat", "dog")


def test_a_class_called_train_among_others(root):
    files = {f"{name}/{number}.jpg": f"{name}/{number}.jpg" for name in ("bus", "car", "train") for number in range(3)}
    splits, _, _ = resolved(
        write_files(root, files), "train: could be a split, or a class beside bus, car", open_splits
    )
    assert labels_of(splits["train"]) == by_folder(files, "", level=0)


def test_a_class_with_a_splits_word_in_its_name_is_a_class(root):
    classes = "bullet_train", "cat", "dog", "test_tube"
    assert open_data_set(write_files(root, two_splits(classes))).class_names == classes


def test_classes_that_differ_only_in_letter_case(root):
    files = two_splits(("Cat", "cat", "dog"))
    data = resolved(write_files(root, files), "'Cat' and 'cat' differ only in letter case")
    assert labels_of(data.train) == {path: name.lower() for path, name in by_folder(files, "train").items()}
    both = open_data_set(write_files(root, {"dataset.yaml": "classes: [Cat, cat, dog]"}))
    assert labels_of(both.train) == by_folder(files, "train")


def test_folders_that_differ_only_in_normal_form_are_one_class(root):
    data = open_data_set(write_files(root, two_splits(("café", unicodedata.normalize("NFD", "café"), "tea"))))
    assert (data.class_names, data.fingerprint().class_counts) == (("café", "tea"), (4, 2))


def test_a_class_that_is_listed_twice_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"classes\.txt: names 'crane' 2 times"):
        open_data_set(write_files(forms.lists(tmp_path), {"classes.txt": "crane\nemu\ncrane\n"}))


@pytest.mark.parametrize(
    ("name", "kind"),
    [("train-00000-of-01024", "TFRecord"), ("train.rec", "RecordIO"), ("train/data.mdb", "LMDB"), ("x.h5", "HDF5")],
)
def test_a_form_that_is_not_read_is_named(root, name, kind):
    write_files(root, {name: "x"})
    for path in (root, root / name):
        message = refusal("data", "check", path)
        assert f"{kind} file" in message and "is empty" not in message


def test_a_job_of_several_ranks_prints_the_suggested_yaml_once(root, recipe, run):
    write_files(write_folders(root), {"train/red/1.dcm": ""})
    done = kilonet("train", recipe, "--data", root, "--out", run, "--device", "cpu", mpirun=2, status=2)
    assert open_data_set(saved_advice(done.stderr.splitlines(), run)).class_names == tuple(COLOURS)
