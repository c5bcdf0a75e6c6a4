"""Tables of labels: their columns, their rows, and the images that those mean."""

import json
import unicodedata

import pytest

from kilonet import InputError, load
from kilonet_workers.data.discovery import open_splits
from tests.support.advice import named_contents, resolved
from tests.support.commands import kilonet, refusal, success
from tests.support.datasets import write_folders
from tests.support.forms import write_files

TRUTH = [(b"a", "cat"), (b"b", "dog"), (b"c", "cat")]


def written(root, table, name="train.csv", folder="train_images"):
    return write_files(root / "set", {f"{folder}/{stem}.jpg": stem for stem in "abc"} | {name: table})


def training(root):
    return named_contents(open_splits(root)[0]["train"])


@pytest.mark.parametrize("heading", ["label", "Class", "class_id", "ClassId", "CATEGORY", "target", "_label"])
def test_a_clear_heading_is_found_among_others(tmp_path, heading):
    table = f"age,{heading},notes,image_id\n4,cat,dog,a.jpg\n5,dog,,b.jpg\n6,cat,x,c.jpg\n"
    assert training(written(tmp_path, table)) == TRUTH


@pytest.mark.parametrize(
    "path", ["{}", "{}.jpg", "/{}.jpg", "train_images/{}.jpg", "/train_images/{}", r"train_images\{}.jpg"]
)
def test_paths_as_tables_give_them(tmp_path, path):
    table = "id,label\n" + "".join(f"{path.format(stem.decode())},{name}\n" for stem, name in TRUTH)
    assert training(written(tmp_path, table)) == TRUTH


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("metadata.csv", "file_name,label\nc.jpg,cat\na.jpg,cat\nb.jpg,dog\n"),
        (
            "metadata.jsonl",
            "".join(json.dumps({"label": n, "file_name": f"{s.decode()}.jpg"}) + "\n" for s, n in TRUTH),
        ),
        ("_classes.csv", "filename,dog,cat\na.jpg,,1.000e+00\nb.jpg,TRUE,FALSE\nc.jpg,0.0,1.0\n"),
        ("_classes.csv", "filename, dog, cat\na.jpg, 0, 1\nb.jpg, 1, 0\nc.jpg, 0, 1\n"),
    ],
)
def test_a_table_inside_its_split(tmp_path, name, table):
    assert training(written(tmp_path, table, f"train/{name}", "train")) == TRUTH


def test_quotes_keep_a_class_whole_and_nothing_else_leaks_in(tmp_path):
    table = 'path,label,notes\na.jpg,"tench, Tinca","two\nlines"\nb.jpg,"5"" disk",x\nc.jpg,#1,\n'
    assert training(written(tmp_path, table)) == [(b"a", "tench, Tinca"), (b"b", '5" disk'), (b"c", "#1")]


def test_a_row_that_begins_with_a_hash_is_not_a_comment(tmp_path):
    table = "label,path,notes\n#1,a.jpg\n# checked, twice\n#2,b.jpg,x\n#1,c.jpg\n"
    assert training(written(tmp_path, table)) == [(b"a", "#1"), (b"b", "#2"), (b"c", "#1")]


def test_names_that_differ_only_in_normal_form_are_one_class(tmp_path):
    table = f"path,label\na.jpg,café\nb.jpg,tea\nc.jpg,{unicodedata.normalize('NFD', 'café')}\n"
    assert training(written(tmp_path, table)) == [(b"a", "café"), (b"b", "tea"), (b"c", "café")]


@pytest.mark.parametrize(
    ("table", "message", "labels"),
    [
        ("id,age,breed\na,4,cat\nb,5,dog\nc,6,cat\n", "holds the labels: id, age, breed", ["cat", "dog", "cat"]),
        ("id,label,class\na,cat,x\nb,dog,x\nc,cat,y\n", "label.*class", ["cat", "dog", "cat"]),
        ("id,label\na,cat\nb,Cat\nc,dog\n", "differ only in letter case", ["cat", "cat", "dog"]),
        ("id,label\na,1\nb,5\nc,1\n", "classes with no images: 0, 2, 3", ["1", "5", "1"]),
        ("id,label\na,1\nb,many\nc,1\n", "line 3: has a name, 'many', but line 2 has an index", ["1", "many", "1"]),
        ("a.jpg,cat,4\nb.jpg,dog,5\nc.jpg,cat,6\n", "no header says which is the label", ["cat", "dog", "cat"]),
    ],
)
def test_an_ambiguity_is_resolved_by_the_printed_file(tmp_path, table, message, labels):
    splits, _, _ = resolved(written(tmp_path, table), message, open_splits)
    assert [name for _, name in named_contents(splits["train"])] == labels


def test_a_column_of_splits_is_not_ignored(tmp_path):
    root = written(tmp_path, "id,label,split\na,cat,train\nb,dog,train\nc,cat,val\n")
    splits, _, _ = resolved(root, "its column split assigns the rows to splits", open_splits)
    assert [named_contents(split) for split in splits.values()] == [TRUTH[:2], TRUTH[2:]]


def test_a_path_that_could_be_two_images(tmp_path):
    root = write_files(written(tmp_path, "id,label\na,cat\nb,dog\nc,cat\n"), {"train_images/a.png": "mask"})
    with pytest.raises(InputError, match=r"line 2: a could be .*a\.jpg or .*a\.png"):
        open_splits(root)
    assert training(write_files(root, {"dataset.yaml": "train: {path: train.csv, suffix: .jpg}"})) == TRUTH


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.jpg,cat\nb.jpg,\nc.jpg,dog", "line 3: has no label"),
        ("a.jpg,cat\nb.jpg,dog\nd.jpg,cat", r"line 4: d\.jpg is not in"),
        ("a.jpg,cat\nb.jpg,tench, Tinca\nc.jpg,cat", "line 3: has 3 cells under a header of 2"),
        ('a.jpg,"cat\nb.jpg,dog"\nc.jpg,cat', "line 2: opens a quote that runs into the row on line 3"),
        ('a.jpg,cat\nb.jpg,"dog\nc.jpg,cat', "line 3: its quotes do not pair up"),
        ("a.jpg,cat\nb.jpg,dog\nc.jpg,cat\na.jpg,dog", "an image has one class"),
    ],
)
def test_no_row_is_dropped_or_merged(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        open_splits(written(tmp_path, f"path,label\n{rows}\n"))


@pytest.mark.parametrize(
    ("bits", "message"), [("1,1", "marks cat, dog"), ("0,", "marks no class"), ("1,NA", "has 'NA' under dog")]
)
def test_a_one_hot_row_marks_one_class(tmp_path, bits, message):
    table = f"filename,cat,dog\na.jpg,1,0\nb.jpg,{bits}\nc.jpg,0,1\n"
    with pytest.raises(InputError, match=f"line 3: {message}"):
        open_splits(written(tmp_path, table, "train/_classes.csv", "train"))


def test_a_table_without_rows_is_named_as_the_cause(tmp_path):
    with pytest.raises(InputError, match=r"metadata\.csv: has no row of an image"):
        open_splits(written(tmp_path, "file_name,label\n", "train/metadata.csv", "train"))


def renamed(root, name):
    for split in write_folders(root).iterdir():
        (split / "red").rename(split / name)
    return root


@pytest.mark.parametrize("name", ["# red", "rouge, vif", "赤", "2 red"])
def test_a_class_name_survives_a_pack_and_an_export(tmp_path, recipe, run, name):
    success("data", "pack", renamed(tmp_path / "set", name), tmp_path / "pack", "--workers", 0)
    success("train", recipe, "--data", tmp_path / "pack", "--out", run, "--device", "cpu", "epochs=1")
    (tmp_path / "pack/pack.json").unlink()  # as other tools read it
    expected = sorted(["blue", "green", name])
    assert list(open_splits(tmp_path / "pack")[0]["train"].classes.names) == expected
    success("export", run, tmp_path / "model.safetensors")
    success("export", run, tmp_path / "net.weights")
    assert load(tmp_path / "model.safetensors", device="cpu").class_names == expected
    assert (tmp_path / "net.labels").read_text("utf-8").splitlines() == expected


@pytest.mark.parametrize("name", ["red ", "dark\nred"])
def test_a_class_name_that_a_list_would_change_is_refused_there(tmp_path, recipe, run, name):
    root = renamed(tmp_path / "set", name)
    success("train", recipe, "--data", root, "--out", run, "--device", "cpu", "epochs=1")
    assert f"cannot list the class {name!r}" in refusal("data", "pack", root, tmp_path / "pack")
    assert f"cannot list the class {name!r}" in refusal("export", run, tmp_path / "net.weights")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "set"]


def test_names_are_printed_in_an_ascii_locale(tmp_path, recipe, run):
    root, ascii_only = renamed(tmp_path / "set", "赤"), {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for command in (
        ("train", recipe, "--data", root, "--out", run, "--device", "cpu", "epochs=1"),
        ("predict", run, root / "val/blue/00.JPEG", "--device", "cpu"),
    ):
        assert "\\u8d64" in kilonet(*command, env=ascii_only).stdout
    assert json.loads(success("data", "check", root, "--json", "--workers", 0))["classes"] == ["blue", "green", "赤"]
    assert "finished" in success("resume", run, "--device", "cpu")
