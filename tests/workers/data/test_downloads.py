"""Shards, zips and Parquet files as they arrive: in part, under a pattern, damaged, or with other names."""

import io
import json
import os
import tarfile
import zipfile

import pytest

from kilonet import InputError
from kilonet.formats.imagenet import imagenet_names
from kilonet.images.decoding import BadImageError
from kilonet_workers.data.discovery import ValidationOptions, open_data_set, open_validation
from kilonet_workers.data.loading.read_ahead import ReadAhead
from tests.support import forms
from tests.support.advice import named_contents, resolved
from tests.support.commands import success
from tests.support.datasets import contents, copy_as_shards
from tests.support.forms import write_files, write_parquet, write_zip, write_zip_without_flags

IMAGENET = imagenet_names()


@pytest.fixture
def shards(tmp_path, data):
    """Training has 0000, 0020 and 0040, with 20, 20 and 8 samples."""
    root = copy_as_shards(data, tmp_path / "set")
    for number, path in enumerate(sorted(root.glob("*train*"))):
        path.rename(root / f"train-{number:04d}.tar")
    return root


def test_shards_under_a_pattern(shards):
    val = shards / "colours1k-validation-0000.tar"
    assert len(open_data_set(shards / "train-{0000..0002}.tar").train) == 48
    assert len(open_data_set(shards / "train-{0000..0001}.tar", ValidationOptions(val)).validation) == 7
    write_files(shards, {"dataset.yaml": "train: train-{0000..0001}.tar\nval: train-0002.tar"})
    data = open_data_set(shards)
    assert (len(data.train), len(data.validation)) == (40, 8)
    with pytest.raises(InputError, match=r"lacks train-0003\.tar, train-0004\.tar"):
        open_data_set(shards / "train-{0000..0004}.tar")


def test_shards_that_are_listed_but_missing(shards):
    listed = {"splits": {"train": {"filenames": [f"train-{number:04d}.tar" for number in range(4)]}}}
    write_files(shards, {"_info.json": json.dumps(listed)})
    assert len(resolved(shards, r"are missing, such as train-0003\.tar").train) == 48


def test_parquet_files_that_are_counted_but_missing(tmp_path):
    (root := tmp_path / "set").mkdir()
    (forms.parquet(root) / "data/train-00000-of-00002.parquet").rename(root / "data/train-00000-of-00003.parquet")
    (root / "data/train-00001-of-00002.parquet").rename(root / "data/train-00001-of-00003.parquet")
    assert len(resolved(root, "only 2 of 3 files").train) == len(forms.TRAIN)


def test_a_key_that_a_shard_repeats(shards):
    with tarfile.open(shards / "train-0001.tar", "a") as archive:
        member = archive.getmembers()[0]
        archive.addfile(member, io.BytesIO(b"0" * member.size))
    with pytest.raises(InputError, match=rf"train-0001\.tar: repeats {member.name}"):
        open_data_set(shards)


@pytest.mark.parametrize(
    "make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("gone")], ids=["pipe", "folder", "link"]
)
def test_a_shard_that_is_not_a_regular_file(shards, make):
    make(shards / "train-0003.tar")
    with pytest.raises(InputError, match=r"train-0003\.tar: "):
        open_data_set(shards)


def test_a_zips_names_are_utf8_without_the_flag(tmp_path):
    files = {"train/café/1.jpg": "1", "train/猫/2.jpg": "2", "val/猫/3.jpg": "3"}
    path = write_zip_without_flags(tmp_path / "set.zip", files)
    assert "train/猫/2.jpg" not in zipfile.ZipFile(path).namelist()
    assert named_contents(open_data_set(path).train) == [(b"1", "café"), (b"2", "猫")]


class Unseekable(io.BytesIO):
    """zipfile then puts each CRC after its member, as tools that stream do."""

    def seek(self, *_):
        raise OSError


@pytest.mark.parametrize("file", [io.BytesIO, Unseekable])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_member_that_fails_its_crc_is_a_bad_image(tmp_path, file, method):
    images = {f"{split}/{name}/1.jpg": f"<{split} {name}>" * 9 for split in ("train", "val") for name in "ab"}
    with zipfile.ZipFile(content := file(), "w", method, compresslevel=0) as archive:
        for name, image in images.items():
            archive.writestr(name, image)
    (tmp_path / "set.zip").write_bytes(content.getvalue().replace(b"<train b>", b"<train c>", 1))
    train = open_data_set(tmp_path / "set.zip").train
    assert train.location(0).read().decode() == images["train/a/1.jpg"]
    with pytest.raises(BadImageError, match=r"train/b/1\.jpg: .*CRC"):
        train.location(1).read()


def test_data_check_lists_a_member_that_fails_its_crc(tmp_path, data):
    files = {str(path.relative_to(data)): path.read_bytes() for path in sorted(data.glob("*/*/*"))}
    path, image = write_zip(tmp_path / "set.zip", files), files["train/blue/00.JPEG"]
    path.write_bytes(path.read_bytes().replace(image, image[:-9] + bytes([image[-9] ^ 1]) + image[-8:]))
    assert json.loads(success("data", "check", path, "--json", "--workers", 0))["bad"] == [
        f"{path}: train/blue/00.JPEG"
    ]


@pytest.mark.parametrize("indices", [range(1000), (2, 10, 999)], ids=["all", "some"])
def test_imagenet_v2s_folders_are_an_imagenet_models_indices(tmp_path, indices):
    write_files(tmp_path, {f"imagenetv2-matched-frequency-format-val/{index}/x.jpeg": str(index) for index in indices})
    for names in (IMAGENET, tuple(name.split()[0] for name in IMAGENET)):
        found = contents(open_validation(tmp_path, names))
        assert sorted(label for _, label in found) == list(indices)
        assert all(int(image) == label for image, label in found)


def test_a_parquet_subset_with_imagenets_class_names(tmp_path):
    indices = 701, 0, 217
    words = [IMAGENET[index].partition(" ")[2] for index in indices]
    samples = [(f"{label}.jpg", b"%d" % index, label) for label, index in enumerate(indices)]
    write_parquet(tmp_path / "data/validation-00000-of-00001.parquet", samples, names=words)
    assert contents(open_validation(tmp_path, IMAGENET)) == [(b"%d" % index, index) for index in indices]


def test_class_names_that_match_none_of_the_models(tmp_path):
    write_parquet(tmp_path / "validation.parquet", forms.VAL, names=["x", "y", "z"])
    with pytest.raises(InputError, match=r"none of its classes \(x, y, z\) is among the model's"):
        open_validation(tmp_path, ("cat", "dog", "emu"))


class Counted:
    def __init__(self, size, read):
        self.size, self.read = size, read


@pytest.mark.parametrize(("size", "ahead"), [(10, 10), (40, 2), (500, 1)])
def test_the_loader_reads_ahead_by_bytes(size, ahead):
    begun, reader = [], ReadAhead(budget_bytes=100)
    reader.add([Counted(size, lambda number=number: begun.append(number) or number) for number in range(30)])
    for number in range(30):
        assert reader.take().result() == number
        assert max(begun) <= number + ahead
    assert sorted(begun) == list(range(30))
