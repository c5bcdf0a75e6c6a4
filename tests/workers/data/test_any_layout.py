"""One labelled set, written in random layouts and table dialects, gives its true labels or is refused."""

import csv
import io
import json
import unicodedata
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kilonet import InputError
from kilonet_workers.data.discovery import open_data_set
from tests.support.advice import named_contents, saved_advice
from tests.support.datasets import write_tar
from tests.support.forms import write_files, write_zip

CLASSES = ["cat", "sea lion", "café", "猫", "No", "#1 fan", "a.b", "hot-dog", "it's", "tench, Tinca", '5" disk', "x;y"]
IMAGE_NAMES = ["{n}", "IMG_{n:04}", "photo {n}", "{split}-{n:x}.v2", "é{n}"]
SPLIT_NAMES = [("train", "val"), ("Training", "VALIDATION"), ("seg_train", "seg_valid"), ("train_images", "val_images")]
PLACES = ["folders", "inside", "beside", "beside, marked", "with a shared folder"]
USUAL_HEADINGS = (
    ["path", "Filename", "image_id", "file_name", "Image"],
    ["label", "Class", "class_id", "CATEGORY", "target"],
)


def if_unusual(is_usual, *choices):
    return [] if is_usual else list(choices)


def dialects(is_usual):
    odd = st.just(False) if is_usual else st.booleans()
    return st.fixed_dictionaries(
        {
            "kind": st.sampled_from(
                ["csv", "csv", "csv", "one-hot", "jsonl", *if_unusual(is_usual, "no header", "spaces")]
            ),
            "path": st.sampled_from(USUAL_HEADINGS[0] + if_unusual(is_usual, "id", "picture")),
            "label": st.sampled_from(USUAL_HEADINGS[1] + if_unusual(is_usual, "breed", "y")),
            "others": st.lists(st.sampled_from(["", "age", "notes", "width"]), unique=True, max_size=3),
            "order": st.randoms(use_true_random=False),
            "delimiter": st.sampled_from(",;\t"),
            "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
            "newline": st.sampled_from(["\n", "\r\n", "\r"]),
            "encoding": st.sampled_from(["utf-8", "utf-8-sig", *if_unusual(is_usual, "utf-16", "cp1252")]),
            "title": st.sampled_from(["", "Labels of the photographs", "# exported today", "sep=;"]),
            "empty_rows": st.booleans(),
            "has_suffixes": st.booleans(),
            "start": st.sampled_from(["", "./", "/"]),
            "decomposed": st.booleans(),
            "backslashes": st.booleans(),
            "unquoted": odd,
            "typo": odd,
        }
    )


def layouts(is_usual):
    return st.fixed_dictionaries(
        {
            "classes": st.lists(
                st.sampled_from(CLASSES + if_unusual(is_usual, "train", "images", "test")),
                min_size=2,
                max_size=4,
                unique=True,
            ),
            "image_name": st.sampled_from(IMAGE_NAMES),
            "suffix": st.sampled_from([".jpg", ".JPEG", ".png", ".avif"]),
            "splits": st.sampled_from(SPLIT_NAMES),
            "place": st.sampled_from(PLACES + if_unusual(is_usual, "nested", "one table", "stale table")),
            "top": st.sampled_from(["", "download/", "archive (1)/PetImages/"]),
            "packing": st.sampled_from(["", "zip", "tar"]),
            "clutter": st.booleans(),
            "dialect": dialects(is_usual),
        }
    )


def saved(rows, dialect, classes):
    """The bytes of a table in this dialect. Each row is a path, a class, and any further cells by column name."""
    records = []
    for number, (path, name, more) in enumerate(rows):
        path = dialect["start"] + (path if dialect["has_suffixes"] else path.rpartition(".")[0])
        path = path.replace("/", "\\") if dialect["backslashes"] else path
        name = name.swapcase() if dialect["typo"] and number == 1 else name
        if dialect["decomposed"] and number % 2:
            path, name = (unicodedata.normalize("NFD", text) for text in (path, name))
        others = {"": number, "age": 40 + number, "notes": 'seen "twice",\nblurred', "width": 64}
        labels = {dialect["label"]: name} | {key: others[key] for key in dialect["others"]}
        if dialect["kind"] == "one-hot":
            labels = {column: int(column == rows[number][1]) for column in classes}
        records.append({dialect["path"]: path} | labels | more)
    columns = dialect["order"].sample(list(records[0]), len(records[0]))
    text = io.StringIO()
    if dialect["kind"] == "jsonl":
        text.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    elif dialect["kind"] == "spaces":
        text.writelines(" ".join(map(str, record.values())).replace("\n", "") + "\n" for record in records)
    else:
        text.write(dialect["title"] and dialect["title"] + "\n")
        table = [[record[key] for key in columns] for record in records]
        if dialect["kind"] != "no header":
            table.insert(0, columns)
        if dialect["empty_rows"]:
            table += [[""] * len(columns), []]
        if dialect["unquoted"]:
            text.writelines(dialect["delimiter"].join(map(str, row)) + "\n" for row in table)
        else:
            csv.writer(text, delimiter=dialect["delimiter"], quoting=dialect["quoting"], lineterminator="\n").writerows(
                table
            )
    return (
        text.getvalue()
        .replace("\n", dialect["newline"])
        .encode(dialect["encoding"], "xmlcharrefreplace" if dialect["encoding"] != "cp1252" else "ignore")
    )


def write(root, layout):
    """Returns the path for --data, and each split's images with their classes."""
    classes, place, dialect = layout["classes"], layout["place"], layout["dialect"]
    files, truth, shared, suffix = {}, [], [], ".jsonl" if dialect["kind"] == "jsonl" else ".csv"
    for word, folder in zip(("train", "val"), layout["splits"], strict=True):
        rows = []
        for number in range(2 * len(classes)):
            name = classes[number % len(classes)]
            image = layout["image_name"].format(n=number, split=word) + layout["suffix"]
            path = {
                "folders": f"{folder}/{name}/{image}",
                "stale table": f"{folder}/{classes[number // 2]}/{image}",
                "nested": f"{folder}/batch{number // len(classes)}/{name}/{image}",
                "with a shared folder": f"images/{word}{image}",
            }.get(place, f"{folder}/{image}")
            files[path] = f"{word} {number}".encode()
            rows.append((path if place in ("with a shared folder", "one table") else image, name, {}))
        truth.append(sorted((f"{word} {number}".encode(), row[1]) for number, row in enumerate(rows)))
        shared += [(path, name, {"split": word}) for path, name, _ in rows]
        table = {
            "inside": f"{folder}/metadata",
            "stale table": f"{folder}/metadata",
            "beside": word,
            "beside, marked": f"{word}Labels",
            "with a shared folder": f"labels_{word}",
        }.get(place)
        if table:
            files[table + suffix] = saved(rows, dialect, classes)
    if place == "one table":
        files["everything" + suffix] = saved(shared, dialect, classes)
    if layout["clutter"]:
        files |= {
            "README.txt": b"Photographs of things.\n",
            ".DS_Store": b"",
            "sample_submission.csv": b"id,label\n0,x\n",
        }
    files = {layout["top"] + name: content for name, content in files.items()}
    root.mkdir()
    writer = {"zip": write_zip, "tar": write_tar}.get(layout["packing"])
    return writer(root / f"set.{layout['packing']}", files) if writer else write_files(root, files), truth


def read(root):
    data = open_data_set(root)
    names = [unicodedata.normalize("NFC", name) for name in data.class_names]
    return [named_contents(split, names) for split in (data.train, data.validation)]


@given(layouts(is_usual=True))
@settings(max_examples=120)
def test_the_ordinary_forms_are_read(tmp_path_factory, layout):
    root, truth = write(tmp_path_factory.mktemp("usual") / "set", layout)
    assert read(root) == truth


@pytest.mark.slow
def test_any_form_gives_the_true_labels_or_is_refused(tmp_path_factory):
    outcomes = Counter()

    @given(layouts(is_usual=False))
    @settings(max_examples=400)
    def attempt(layout):
        root, truth = write(folder := tmp_path_factory.mktemp("any") / "set", layout)
        if not is_recoverable(layout):
            return
        try:
            assert read(root) == truth
            outcomes["read"] += 1
        except InputError as error:
            outcomes["refused"] += 1
            if len(error.lines) > 1:
                # The printed dataset.yaml is only a guess, but kilonet must accept it.
                try:
                    read(saved_advice(error.lines, folder.parent / "advice"))
                    outcomes["resolved"] += 1
                except InputError as again:
                    assert "dataset.yaml, line" not in str(again) and again.lines != error.lines

    attempt()
    assert min(outcomes[kind] for kind in ("read", "refused", "resolved")) >= 20, outcomes


def is_recoverable(layout):
    """Whether the files still hold the truth."""
    dialect = layout["dialect"]
    loses_letters = dialect["encoding"] == "cp1252" and ("猫" in layout["classes"] or dialect["decomposed"])
    # Among spaces, only its suffix shows where a path with a space ends.
    loses_paths = " " in layout["image_name"] and not dialect["has_suffixes"]
    return not loses_letters and not (dialect["kind"] == "spaces" and (loses_paths or "notes" in dialect["others"]))
