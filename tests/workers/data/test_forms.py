"""Every form in which ImageNet is published, and matching classes by name."""

import gzip
import io
import shutil
import tarfile
import unicodedata

import pytest

import kilonet
from kilonet import InputError
from kilonet.backends.selection import open_backend
from kilonet.formats.opening import open_snapshot
from kilonet.runtime.replica import Replica
from kilonet_workers.data.discovery import open_data_set, open_splits, open_validation
from kilonet_workers.data.loading.bad_images import BadImages
from kilonet_workers.data.loading.loader import Loader
from kilonet_workers.distributed.comm.base import SingleProcess
from kilonet_workers.evaluation.metrics import Accuracy
from kilonet_workers.evaluation.predictions import predict_split
from kilonet_workers.evaluation.scores import Scorer
from tests.support import commands, forms
from tests.support.datasets import contents, shared, write_tar
from tests.support.forms import TRAIN, VAL, WNIDS, by_class, flat, write_files

every_form = pytest.mark.parametrize("form", forms.NAMED + forms.UNNAMED, ids=lambda form: form.__name__)


def expected(samples):
    return sorted((image, label) for _, image, label in samples)


@pytest.mark.slow
@every_form
def test_every_form_holds_the_same_samples(tmp_path, form):
    root = form(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    for _ in ("indexed", "from the cache"):
        data = open_data_set(root)
        assert data.class_names == (WNIDS if form in forms.NAMED else ("0", "1", "2"))
        assert (sorted(contents(data.train)), sorted(contents(data.validation))) == (expected(TRAIN), expected(VAL))
        assert data.warnings == [] and sorted(tmp_path.rglob("*")) == before


@pytest.fixture(scope="module")
def official_run(tmp_path_factory, recipe):
    root = tmp_path_factory.mktemp("official")
    commands.kilonet("train", recipe, "--data", forms.official(root), "--out", root / "run", "--device", "cpu")
    return root / "run"


@pytest.mark.slow
@every_form
def test_every_form_gives_the_same_accuracy(tmp_path, form, official_run):
    snapshot = open_snapshot(str(official_run))
    replica = Replica(snapshot.network, snapshot.recipe, open_backend("cpu"))
    replica.load(snapshot.weights)
    with Loader(3, 16 * 16 * 3, 0) as loader:
        split = open_validation(form(tmp_path)).labelled_as(snapshot.class_names)
        accuracy = Accuracy.of(predict_split(SingleProcess(), Scorer(replica, split), loader, BadImages(print)))
    logged = commands.records(official_run, "val")[-1]
    assert (accuracy.images, accuracy.top1, accuracy.loss) == (7, logged["top1"], pytest.approx(logged["loss"]))


def test_the_classes_are_stored_with_the_weights(official_run):
    assert kilonet.load(official_run, device="cpu").class_names == list(WNIDS)


def test_unpacking_the_official_tars_changes_no_training_sample(tmp_path_factory):
    packed, unpacked = (open_data_set(form(tmp_path_factory.mktemp("set"))) for form in (forms.official, forms.folders))
    assert contents(packed.train) == contents(unpacked.train)
    assert packed.train.names_digest + packed.train.content_digest == (
        unpacked.train.names_digest + unpacked.train.content_digest
    )


@pytest.mark.parametrize("packed_devkit", [True, False])
def test_the_real_devkit_labels_real_images(tmp_path, packed_devkit):
    answers = dict(line.split() for line in shared("data/ilsvrc-val/val.txt").read_text().splitlines())
    images = {
        path.removeprefix("images/"): shared(f"data/ilsvrc-val/{path}").read_bytes() for path in forms.shuffled(answers)
    }
    write_tar(tmp_path / "ILSVRC2012_img_val.tar", images)
    devkit = {f"ILSVRC2012_devkit_t12/data/{file.name}": file.read_bytes() for file in shared("data/devkit").iterdir()}
    write_tar(tmp_path / "ILSVRC2012_devkit_t12.tar.gz", devkit) if packed_devkit else write_files(tmp_path, devkit)
    wnids = tuple(line.split()[0] for line in shared("data/synset_words.txt").read_text().splitlines())
    for class_names in (wnids, tuple(map(str, range(1000)))):
        split = open_validation(tmp_path).labelled_as(class_names)
        assert {f"images/{split.name(index)}": str(label) for index, label in enumerate(split.labels)} == answers


@pytest.mark.parametrize(
    ("form", "part"),
    [
        (forms.official, "ILSVRC2012_img_val.tar"),
        (forms.kaggle, "ILSVRC/Data/CLS-LOC/val"),
        (forms.tiny, "val"),
        (forms.tiny, "val/images"),
        (forms.lists, "val.txt"),
        (forms.parquet, "data/validation-00000-of-00001.parquet"),
    ],
)
def test_validation_can_be_named_alone(tmp_path, form, part):
    assert sorted(contents(open_validation(form(tmp_path) / part).labelled_as(WNIDS))) == expected(VAL)


def test_the_training_tar_finds_validation_beside_it(tmp_path):
    assert len(open_data_set(forms.official(tmp_path) / "ILSVRC2012_img_train.tar").validation) == 7


@pytest.mark.parametrize("form", [forms.folders, forms.official, forms.kaggle, forms.parquet_with_names])
def test_a_model_in_another_class_order_is_matched_by_name(tmp_path, form):
    split = open_validation(form(tmp_path)).labelled_as((WNIDS[2], "other", f"{WNIDS[0]} tench", WNIDS[1]))
    assert sorted(contents(split)) == sorted((image, (2, 3, 0)[label]) for _, image, label in VAL)


def test_parquets_descriptions_do_not_hide_its_indices(tmp_path):
    root = forms.parquet(tmp_path, names=["tench", "springer", "golf ball"])
    assert sorted(contents(open_validation(root).labelled_as(WNIDS))) == expected(VAL)


def test_accents_match_however_they_are_spelled(tmp_path):
    names = [unicodedata.normalize(form, "café") for form in ("NFC", "NFD")]
    files = dict.fromkeys(("train/a/0.jpg", f"train/{names[0]}/0.jpg", f"val/{names[1]}/0.jpg"), b"")
    assert open_data_set(write_files(tmp_path, files)).validation.labels.tolist() == [1]


def test_a_class_may_be_named_train(tmp_path):
    files = {"car/0.jpg": b"a", "train/0.jpg": b"b"}
    write_tar(tmp_path / "train.tgz", files)
    write_files(tmp_path / "val", dict.fromkeys(files, b"c"))
    assert open_data_set(tmp_path).class_names == open_validation(tmp_path / "val").classes.names == ("car", "train")


def test_class_folders_alone_are_a_training_split_to_check_or_pack(tmp_path):
    assert {name: len(split) for name, split in open_splits(write_files(tmp_path, by_class(TRAIN)))[0].items()} == {
        "train": 15
    }


def remove(pattern):
    return lambda root: [shutil.rmtree(path) if path.is_dir() else path.unlink() for path in root.glob(pattern)]


def cut(pattern):
    return lambda root: [path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]) for path in root.glob(pattern)]


def add(files):
    return lambda root: write_files(root, files)


@pytest.mark.parametrize(
    ("form", "damage", "message"),
    [
        (forms.official, remove("*devkit*"), r"val_00000001.JPEG: has no label.*ILSVRC2012_devkit_t12\.tar\.gz"),
        (forms.official, remove("*img_val*"), r"no val split; found .*img_train\.tar.* Looked for .*val\.txt"),
        (forms.official, cut("*img_train.tar"), r"img_train\.tar: not a complete"),
        (forms.official, cut("*devkit*"), r"devkit_t12\.tar\.gz: not a complete"),
        (forms.official_half_unpacked, cut("*/data/meta.mat"), r"meta\.mat: not the meta\.mat"),
        (forms.official_half_unpacked, remove("*/data/meta.mat"), r"truth\.txt: .* needs meta\.mat"),
        (forms.official_half_unpacked, cut("*/data/*truth.txt"), r"00000005\.JPEG: has no label in .*truth\.txt"),
        (forms.later_devkit, add({"devkit/data/map_clsloc.txt": "n01440764 3 a"}), r"line 1: '2' is not a class ID"),
        (forms.kaggle, remove("LOC_val*"), r"has no label.*LOC_val_solution\.csv"),
        (forms.kaggle, cut("LOC_val*"), r"JPEG: has no label in .*LOC_val_solution\.csv"),
        (forms.kaggle, remove(f"*/*/*/train/{WNIDS[1]}"), f"class '{WNIDS[1]}' is not among the 2 .* leave it out"),
        (forms.kaggle_zip, cut("*.zip"), r"challenge\.zip: not a complete zip"),
        (forms.imagenette, cut("*.tgz"), r"160\.tgz: not a complete gzip"),
        (forms.parquet, cut("data/train-00001*"), r"00002\.parquet: not a complete Parquet"),
        (forms.webdataset_shards, add({"classes.txt": "a\nb"}), "has label 2, but the class list names only 0 to 1"),
        (forms.webdataset_shards, add({"classes.txt": "a\nb\na"}), "names 'a' 2 times"),
        (forms.folders, remove("*"), "no train split; found nothing"),
    ],
)
def test_a_damaged_download_is_named(tmp_path, form, damage, message):
    root = form(tmp_path)
    damage(tmp_path)
    with pytest.raises(InputError, match=message):
        open_data_set(root)


def test_several_sets_in_one_folder_are_not_guessed_between(tmp_path):
    for name in ("cats", "dogs"):
        forms.folders(tmp_path / name)
    with pytest.raises(InputError, match=r"several data sets, such as .*cats and .*dogs"):
        open_data_set(tmp_path)


def test_parquet_without_labels_is_refused(tmp_path):
    forms.write_parquet(tmp_path / "val.parquet", VAL, label_of=lambda _: -1)
    with pytest.raises(InputError, match=r"val\.parquet, row 0, column 'label': .* not '-1'"):
        open_validation(tmp_path)


def test_a_partial_download_is_refused(tmp_path_factory):
    tables, shards = (form(tmp_path_factory.mktemp("set")) for form in (forms.parquet, forms.webdataset_shards))
    (tables / "data/train-00000-of-00002.parquet").unlink()
    with pytest.raises(InputError, match="only 1 of 2 files"):
        open_data_set(tables)
    (shards / "_info.json").write_text(
        '{"splits": {"train": {"filenames": ["imagenet1k-train-0000.tar", "gone.tar"]}}}'
    )
    with pytest.raises(InputError, match=r"missing, such as gone\.tar"):
        open_data_set(shards)


def test_no_member_of_an_archive_is_written_anywhere(tmp_path, cache):
    escapes = dict.fromkeys(("../../escaped.jpg", f"{tmp_path}/escaped.txt", "train/../../escaped.jpg"), b"x")
    write_tar(tmp_path / "set.tgz", by_class(TRAIN, "train/") | by_class(VAL, "val/") | escapes)
    assert len(open_data_set(tmp_path / "set.tgz").train) == len(TRAIN)
    assert not [*tmp_path.parent.rglob("escaped*"), *cache.rglob("escaped*")]


def test_links_in_a_tar_are_followed_only_within_it(tmp_path):
    (tmp_path / "outside.jpg").write_bytes(b"outside")
    links = ("b/hard.jpg", tarfile.LNKTYPE, "a/0.jpg"), ("b/soft.jpg", tarfile.SYMTYPE, "../a/0.jpg")
    with tarfile.open(write_tar(tmp_path / "val.tar", {"a/0.jpg": b"inside"}), "a") as archive:
        for name, kind, target in (*links, ("b/z.jpg", tarfile.SYMTYPE, str(tmp_path / "outside.jpg"))):
            header = tarfile.TarInfo(name)
            header.type, header.linkname = kind, target
            archive.addfile(header, io.BytesIO())
    assert contents(open_validation(tmp_path)) == [(b"inside", 0), (b"inside", 1), (b"inside", 1), (b"", 1)]


def test_archives_past_the_limits_are_refused(tmp_path):
    (tmp_path / "bomb.tgz").write_bytes(gzip.compress(bytes(1 << 20)) * 2000)
    with pytest.raises(InputError, match="expands more than 200 times"):
        open_data_set(tmp_path / "bomb.tgz")
    with pytest.raises(InputError, match="more than 32 folders deep"):
        open_data_set(write_tar(tmp_path / "deep.tar", flat(VAL, "a/" * 2000)))
