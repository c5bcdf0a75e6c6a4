"""Multi-label data: the tables that give it, and everything that reads its labels."""

import csv
import io
import json
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kilonet import InputError
from kilonet.config.recipe import Recipe
from kilonet_workers.data.discovery import ValidationOptions, open_data_set, open_splits, open_validation
from kilonet_workers.data.forms.label_cells import list_in
from kilonet_workers.data.holdout import PriorRun
from kilonet_workers.data.loading.loader import Loader, row_bytes
from kilonet_workers.data.sampling import class_balanced_subset, sample_training_batches, sample_validation_batches
from tests.support.advice import resolved
from tests.support.commands import REPOSITORY, success
from tests.support.forms import write_files

TRUTH = {"a": ["cat", "dog"], "b": ["dog"], "c": [], "d": ["cat", "dog", "owl"], "e": ["cat"]}
CLASSES = ["cat", "dog", "owl"]
MULTI = "multi_label: true\n"


def written(root, table, keys=None, name="train.csv"):
    files = {f"train_images/{stem}.jpg": stem for stem in TRUTH} | {name: table}
    return write_files(root / "set", files | ({"dataset.yaml": keys} if keys else {}))


def labels_in(split):
    assert split.is_multi_label
    targets, names = split.multi_hot(np.arange(len(split))), np.array(split.class_names())
    found = {split.location(index).read().decode(): names[row == 1].tolist() for index, row in enumerate(targets)}
    assert len(found) == len(split)
    return found


def training(root):
    return labels_in(open_splits(root)[0]["train"])


def training_as_advised(root):
    for _ in range(2):
        try:
            return training(root)
        except InputError as error:
            write_files(root, {"dataset.yaml": "\n".join(error.lines[1:])})
    return training(root)


def table_of(header, cells_of, delimiter=","):
    rows = [[f"{stem}.jpg", *cells_of(labels)] for stem, labels in TRUTH.items()]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([header, *rows] if header else rows)
    return text.getvalue()


def bits(labels, no="0", yes="1"):
    return [yes if name in labels else no for name in CLASSES]


PAIRS = "image,label\na,dog\nb,dog\nd,owl\nc,\nd,cat\na,cat\ne,cat\nd,dog\na,dog\n"
COCO = {
    "images": [{"id": stem, "file_name": f"{stem}.jpg"} for stem in TRUTH],
    "categories": [{"id": name[0], "name": name} for name in CLASSES],
    "annotations": [{"image_id": stem, "category_id": name[0]} for stem in TRUTH for name in TRUTH[stem]],
}
TABLES = {
    **{
        f"between {mark!r}": table_of(["file", "label"], lambda own, m=mark: [m.join(own)]) for mark in ("|", " ", ", ")
    },
    "tags": table_of(["image_name", "tags"], lambda own: [";".join(own)], "\t"),
    "an unknown heading": table_of(["file", "Finding Labels", "age"], lambda own: ["|".join(own), 40]),
    "pandas": table_of(["file", "labels"], lambda own: [own]),
    "NumPy": table_of(["file", "labels"], lambda own: [np.array(own)]),
    "columns": table_of(["file", *CLASSES], bits),
    "columns of a spreadsheet": table_of(["file", *CLASSES], lambda own: bits(own, "FALSE", "TRUE"), ";"),
    "columns of CelebA": table_of(["image_id", *CLASSES], lambda own: bits(own, "-1")),
    "columns among others": table_of(["file", "age", *CLASSES], lambda own: [40 + len(own), *bits(own, "", "1.0")]),
    "pairs": PAIRS,
    "pairs with absent labels": "ImageID,label,Confidence\nb,owl,0\n" + PAIRS.partition("\n")[2].replace("\n", ",1\n"),
    "train.jsonl": "".join(json.dumps({"file": stem, "label": own}) + "\n" for stem, own in TRUTH.items()),
    "train.json": json.dumps(COCO),
    "train/metadata.csv": PAIRS,
    "train/_classes.csv": table_of(["filename", *CLASSES], bits),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_is_refused_until_the_printed_keys_are_given(tmp_path, form):
    root = written(tmp_path, TABLES[form], name=form if form.startswith("train") else "train.csv")
    if form.startswith("train/"):
        shutil.copytree(root / "train_images", root / "train", dirs_exist_ok=True)
        shutil.rmtree(root / "train_images")
    with pytest.raises(InputError, match="multi_label: true"):
        open_splits(root)
    assert training_as_advised(root) == TRUTH


@pytest.mark.parametrize("form", ["tags", "columns among others", "pairs"])
def test_the_advice_also_finds_a_table_and_images_of_any_name(tmp_path, form):
    root = written(tmp_path, TABLES[form], name="meta/entries.csv")
    (root / "train_images").rename(root / "scans")
    assert training_as_advised(root) == TRUTH


@pytest.mark.parametrize(
    ("table", "keys"),
    [
        (table_of(None, lambda own: own), ""),
        (table_of(None, bits), "classes: [cat, dog, owl]"),
        (table_of(None, bits, " "), "classes: [cat, dog, owl]\nlabel_separator: ' '"),
        (table_of(["file", "label"], lambda own: [bits(own, 0.0, 1.0)]), "classes: [cat, dog, owl]"),
        (
            table_of(["Id", "Target"], lambda own: [" ".join(str(CLASSES.index(name) + 1) for name in own)]),
            "classes: [cat, dog, owl]\nlabel_separator: ' '\nfirst_index: 1",
        ),
        (PAIRS.replace("c,\n", ""), "train: {path: train_images, labels: train.csv, keep_unlisted: true}"),
    ],
)
def test_tables_that_need_further_keys(tmp_path, table, keys):
    assert training(written(tmp_path, table, MULTI + keys)) == TRUTH


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        ("id,label\na,cat dog\nb,owl\n", MULTI, "line 2: 'cat dog' may be several labels"),
        ("id,label\na,cat|dog\nb,owl\n", MULTI + "label_separator: ;", r"If '\|' separates them"),
        ("id,label\na,cat|dog\nb,NA\n", MULTI + "label_separator: '|'", "line 3: has 'NA'. If that means no label"),
        ("id,label\na,cat|dog\nb,Dog\n", MULTI + "label_separator: '|'", "differ only in letter case"),
        ("id,label\na,cat|dog\nb,dog\n", "label_separator: '|'", "line 1.*label_separator.*add multi_label: true"),
        ("id,label\na,\nb,\n", MULTI, "none of its images has a label"),
        ("id,label\na,0 1 1\nb,1 0\nc,1 0 0\n", MULTI + "label_separator: ' '", "line 3: .* each of 3 .* line 2"),
        ("id,label\na,[0 1 1]\nb,[1 0 0]\n", MULTI + "classes: [x, y]", "for 3 classes, but .* names 2"),
        ("id,cat,dog\na,1,0\nb,-1,1\n", MULTI, "line 3: has -1, and line 2 has 0"),
        ("id,cat,dog,cat\na,1,1,0\nb,0,1,1\n", MULTI, "two columns of the class 'cat'"),
        ("id,cat,dog\na,1,1\nb,0,2\n", MULTI + "label_columns: [cat, dog]", "line 3: has '2' under dog"),
        ("id,cat,dog,owl\na,1,1,0\nb,0,1,1\nc,NA,0,0\nd,1,1,0\n", MULTI, "line 4: has 'NA' under cat"),
        ("id,cat,dog\na,1,1\nb,0,1\n", MULTI + "label_columns: [cat, dgo]", "no column called 'dgo'"),
        ("id,cat,dog\na,1,1\nb,0,1\n", MULTI + "label_separator: ' '", "label_separator: has no effect"),
        ("id,cat,dog,is_valid\na,1,1,0\nb,0,1,1\n", MULTI, "is_valid assigns the rows to splits"),
        (PAIRS.replace("c,\n", ""), MULTI + "train: {path: train_images, labels: train.csv}", "c.jpg.*keep_unlisted"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, table, keys, message):
    with pytest.raises(InputError, match=message):
        open_splits(written(tmp_path, table, keys))


@pytest.mark.parametrize("keys", ["multi_label: false", MULTI + "label_separator: none"])
def test_names_that_only_look_like_several_labels(tmp_path, keys):
    split = open_splits(written(tmp_path, "id,label\na,bat\nb,baseball\nc,baseball bat\n", keys))[0]["train"]
    assert (split.class_names(), split.is_multi_label) == (("baseball", "baseball bat", "bat"), "true" in keys)


@pytest.mark.parametrize("name", ["train", "target"])
def test_a_class_may_be_named_like_another_kind_of_column_or_have_no_image(tmp_path, name):
    root = written(tmp_path, f"id,boxer,{name},owl\na,1,1,0\nb,0,0,0\n", MULTI)
    split = resolved(root, f"its columns boxer, {name}, owl hold 0 and 1", open_splits)[0]["train"]
    assert (split.class_names(), labels_in(split)) == (("boxer", "owl", name), {"a": ["boxer", name], "b": []})


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.text("ab é赤,'\"[]\\|1", min_size=1).map(str.strip).filter(bool), max_size=4))
def test_a_list_is_read_as_it_was_written(labels):
    for text in (json.dumps(labels), repr(labels), np.array2string(np.array(labels), max_line_width=10_000)):
        assert list_in(text) == tuple(labels)


@pytest.mark.parametrize("cell_of", [list, lambda own: list(map(CLASSES.index, own)), lambda own: bits(own, 0.0, 1.0)])
def test_parquet_lists_need_no_keys(tmp_path, cell_of):
    table = pa.table({"image": [stem.encode() for stem in TRUTH], "labels": list(map(cell_of, TRUTH.values()))})
    features = {"info": {"features": {"labels": {"feature": {"names": CLASSES}, "_type": "Sequence"}}}}
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), tmp_path / "train.parquet")
    assert training(tmp_path) == TRUTH


def test_validation_labels_are_matched_by_name_in_any_form(tmp_path):
    root = written(tmp_path, PAIRS, MULTI + "ignore: other")
    write_files(root, {"val/owl/f.jpg": "f", "val/dog/g.jpg": "g"})
    assert labels_in(open_data_set(root).validation) == {"f": ["owl"], "g": ["dog"]}
    for_model = open_validation(root, ("owl", "ant", "dog", "cat"), val=root / "train.csv")
    assert labels_in(for_model) == {stem: own[::-1] for stem, own in TRUTH.items()}
    with pytest.raises(InputError, match="its class 'owl' is not among"):
        open_validation(root, ("cat", "dog"), val=root / "train.csv")


def test_several_labels_in_validation_alone_are_refused(tmp_path):
    write_files(tmp_path / "set", {"train/cat/f.jpg": "f", "train/dog/g.jpg": "g"})
    pq.write_table(pa.table({"image": [b"a"], "labels": [["cat", "dog"]]}), tmp_path / "set/val.parquet")
    data = resolved(tmp_path / "set", "gives an image any number of labels, but .*train gives it one")
    assert (labels_in(data.train), labels_in(data.validation)) == ({"f": ["cat"], "g": ["dog"]}, {"a": ["cat", "dog"]})


def own_labels(number):
    """Of 60 images, 40 have class 0, 20 class 1, 10 class 2, and 10 none."""
    return [label for label, has in enumerate((number < 40, 30 <= number < 50, number < 10)) if has]


def write_pictures(root, labels_of=own_labels, count=60):
    """The bytes come from no encoder or generator that could change, as a stored pack holds them."""
    files = {f"photos/{number}.ppm": b"P6 4 4 255\n" + bytes([number] * 48) for number in range(count)}
    rows = "".join(f"{number}.ppm,{' '.join(map(str, labels_of(number)))}\n" for number in range(count))
    keys = MULTI + "label_separator: ' '\ntrain: {path: train.csv, images: photos}"
    return write_files(root, files | {"train.csv": f"file,labels\n{rows}", "dataset.yaml": keys})


def test_a_holdout_takes_its_share_of_the_rare_classes_and_is_found_again(tmp_path):
    data = open_data_set(root := write_pictures(tmp_path), ValidationOptions(holdout=0.2))
    held = Counter(tuple(data.validation.labels_of(index)) for index in range(len(data.validation)))
    assert (held[0, 2], held[0,], held[0, 1] + held[1,], held[()], len(data.train)) == (2, 4, 4, 2, 48)
    again = open_validation(root, data.class_names, PriorRun(0.2, data.fingerprint()))
    np.testing.assert_array_equal(again.samples.names, data.validation.samples.names)
    assert "up to 2, and 1.1" in "\n".join(data.summary_lines())


def test_the_fingerprint_has_every_label_and_survives_the_cache(tmp_path):
    def fingerprint(root):
        return open_data_set(root, ValidationOptions(holdout=0.2)).fingerprint()

    first = fingerprint(root := write_pictures(tmp_path / "set"))
    assert fingerprint(root) == first == fingerprint(write_pictures(tmp_path / "moved"))
    changed = fingerprint(write_pictures(root, lambda number: own_labels(number)[: 1 if number == 35 else 2]))
    assert changed.names_digest != first.names_digest


def test_balanced_sampling_and_subsets_reach_the_rare_classes(tmp_path):
    labels = open_splits(write_pictures(tmp_path))[0]["train"].labels
    recipe = Recipe(model="", batch=12, micro_batch=6, sampling="balanced")
    drawn = np.concatenate([batch.indices for batch in sample_training_batches(recipe, labels, range(1, 501), 0, 1)])
    # Each of four groups gives a quarter of the draws, evenly among its images.
    shares = [sum(1 / (40, 20, 10)[label] for label in own_labels(number)) / 4 or 1 / 40 for number in range(60)]
    np.testing.assert_allclose(np.bincount(drawn) / len(drawn), shares, atol=0.004)
    chosen = [own_labels(number) for number in class_balanced_subset(labels, 4, seed=0)]
    assert [] in chosen and [0, 2] in chosen and [0] in chosen and len(chosen) == 4


def test_the_loader_gives_each_image_its_targets(tmp_path):
    split, crop = open_splits(write_pictures(tmp_path))[0]["train"], Recipe(model="", image_size=4).training_crop
    with Loader(8, row_bytes([crop], gpu_transforms=False), workers=0) as loader:
        for batch in loader.stream(split, crop, sample_validation_batches(60, 8, 0, 1)):
            assert (batch.labels.shape, batch.labels.dtype) == ((8, 3), np.float32)
            for image, targets in zip(batch.images[: len(batch.sampled.indices)], batch.labels, strict=False):
                assert np.flatnonzero(targets).tolist() == own_labels(image[0, 0, 0])


def test_check_counts_the_labels(tmp_path):
    root = write_pictures(tmp_path)
    report = json.loads(success("data", "check", root, "--workers", 0, "--json"))["splits"]["train"]
    assert (report["per_class"], report["labels_per_image"]) == ({"0": 40, "1": 20, "2": 10}, [10, 30, 20])
    assert "up to 2, and 1.17 on average; 10 of 60 have none" in success("data", "check", root, "--workers", 0)


def test_a_pack_keeps_the_labels_and_a_stored_one_still_opens(tmp_path):
    root = write_pictures(tmp_path / "set", lambda number: own_labels(10 * number), count=6)
    success("data", "pack", root, tmp_path / "pack", "--workers", 0)
    source = open_splits(root)[0]["train"]
    for pack in (tmp_path / "pack", REPOSITORY / "tests/stored/pack-v2-multi-label"):
        packed = open_splits(pack)[0]["train"]
        assert (labels_in(packed), packed.digests) == (labels_in(source), source.digests)
    (tmp_path / "pack/pack.json").unlink()
    shards = resolved(tmp_path / "pack", "should hold a class index, not '0 [12]'", open_splits)[0]["train"]
    assert labels_in(shards) == labels_in(source)
