"""Class folders and shards."""

import shutil

import pytest

from kilonet import InputError
from kilonet_workers.data.discovery import open_data_set, open_validation
from tests.support.datasets import contents, copy_as_shards, jpeg, write_folders, write_tar

IMAGE = jpeg("red", 0)


def test_class_folders(data):
    found = open_data_set(data)
    assert found.class_names == ("blue", "green", "red")
    assert (len(found.train), found.validation.labels.tolist()) == (48, [0, 0, 0, 1, 1, 2, 2])
    assert found.validation.location(3).read() == (data / "val/green/00.JPEG").read_bytes()


def test_shards_hold_the_same_samples(data, tmp_path):
    shards, folders = open_data_set(copy_as_shards(data, tmp_path)), open_data_set(data)
    assert shards.class_names == ("0", "1", "2")
    assert contents(shards.train) == contents(folders.train)
    assert contents(shards.validation) == contents(folders.validation)


def test_shards_in_a_split_folder_beside_class_folders(data, tmp_path):
    copy_as_shards(data, tmp_path / "train")
    next(tmp_path.glob("train/*validation*")).unlink()
    shutil.copytree(data / "val", tmp_path / "val")
    assert contents(open_data_set(tmp_path).validation) == contents(open_data_set(data).validation)


@pytest.mark.parametrize("saved", [b"blue\ngreen\nred\n", b"\xef\xbb\xbfblue \r\n\r\ngreen\r\nred"])
def test_a_class_list_names_the_shards_labels(data, tmp_path, saved):
    (copy_as_shards(data, tmp_path) / "classes.txt").write_bytes(saved)
    assert open_data_set(tmp_path).class_names == ("blue", "green", "red")


def test_clutter_and_letter_case_change_nothing(data, tmp_path):
    shutil.copytree(data / "train", tmp_path / "Train")
    shutil.copytree(data / "val", tmp_path / "VALIDATION")
    for clutter in ("red/._00.JPEG", "red/Thumbs.db", ".ipynb_checkpoints/a.jpg", "__MACOSX/red/a.jpg", "README.txt"):
        (tmp_path / "Train" / clutter).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "Train" / clutter).write_bytes(b"clutter")
    assert contents(open_data_set(tmp_path).train) == contents(open_data_set(data).train)


def test_a_class_missing_from_validation_shifts_nothing(tmp_path):
    assert open_data_set(write_folders(tmp_path, val=(1, 0, 2))).validation.labels.tolist() == [0, 2, 2]


def test_validation_can_be_named_by_its_own_folder(data):
    assert contents(open_validation(data / "val")) == contents(open_validation(data))


def test_shard_members_as_tools_write_them(tmp_path):
    members = {"./a/1.JPG": IMAGE, "./a/._1.JPG": b"x", "./b/1.cls": b"0", "./a/1.CLS": b" 4\r\n", "./b/1.png": IMAGE}
    write_tar(tmp_path / "train-stations-VAL-0.TAR", members)
    assert contents(open_validation(tmp_path)) == [(IMAGE, 4), (IMAGE, 0)]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: shutil.rmtree(root / "val"), "has no val split.*found train"),
        (lambda root: [file.unlink() for file in root.glob("val/*/*")], "val: is empty"),
        (lambda root: [file.unlink() for file in root.glob("train/red/*")], "train/red: this class has no images"),
        (lambda root: (root / "val/loose.jpg").write_bytes(IMAGE), "loose.jpg: has no label"),
        (lambda root: (root / "val/red").rename(root / "val/pink"), "class 'pink' is not among the 3 training classes"),
        (lambda root: (root / "valid").mkdir(), "both val and valid"),
        (lambda root: (root / "train/red/up").symlink_to(root / "train/red"), "nested more than 16 deep"),
        (lambda root: [shutil.rmtree(root / "train" / name) for name in ("red", "blue")], "has one class"),
        (shutil.rmtree, "No such file or directory"),
    ],
)
def test_bad_folders_are_named(tmp_path, damage, message):
    damage(write_folders(tmp_path / "set", train=(1, 1, 1)))
    with pytest.raises(InputError, match=message):
        open_data_set(tmp_path / "set")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"a.jpg": IMAGE}, "sample 'a' has no label in a.cls"),
        ({"a.cls": b"1"}, "sample 'a' has no image"),
        ({"a.jpg": IMAGE, "a.cls": b"cat"}, "a.cls: should hold a class index.*'cat'"),
        ({"a.jpg": IMAGE, "a.cls": b"-1"}, "a.cls: should hold a class index"),
        ({"a.jpg": IMAGE, "a.cls": b"9" * 20}, "a.cls: should hold a class index"),
        ({"a.jpg": IMAGE, "a.png": IMAGE, "a.cls": b"1"}, "two images for one key"),
        ({"a.jpg": IMAGE, "a.cls": b"3"}, "a.jpg: has label 3, but the model's classes are 0 to 2"),
        ({"notes.txt": b""}, "holds 1 .txt file, and its split has no samples"),
    ],
)
def test_bad_shards_are_named(tmp_path, members, message):
    write_tar(tmp_path / "set-val-0.tar", members)
    with pytest.raises(InputError, match=f"set-val-0.tar: .*{message}"):
        open_validation(tmp_path).labelled_as(("x", "y", "z"))


def test_a_shard_cut_anywhere_is_refused(tmp_path):
    shard = write_tar(tmp_path / "set-val-0.tar", {"a.cls": b"0", "a.jpg": IMAGE, "b.cls": b"1", "b.jpg": IMAGE})
    whole = shard.read_bytes()
    for length in range(0, len(whole.rstrip(b"\0")), 128):
        shard.write_bytes(whole[:length])
        with pytest.raises(InputError, match="not a complete, uncompressed tar file"):
            open_validation(tmp_path)
