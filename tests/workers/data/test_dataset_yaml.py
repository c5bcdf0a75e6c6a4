"""dataset.yaml says where the splits are and how to read them."""

import re

import pytest
import yaml

from kilonet import InputError
from kilonet_workers.data.dataset_yaml import DatasetYaml, SplitKeys
from kilonet_workers.data.discovery import open_data_set
from tests.support.advice import named_contents
from tests.support.commands import REPOSITORY
from tests.support.forms import write_files, write_zip

PAGE = (REPOSITORY / "docs/data.md").read_text("utf-8")
FOLDERS = {"a/no/1.jpg": "1", "a/007/2.jpg": "2", "b/no/3.jpg": "3"}
BY_FOLDER = [[(b"1", "no"), (b"2", "007")], [(b"3", "no")]]


def read(path):
    data = open_data_set(path)
    return [named_contents(split, data.class_names) for split in (data.train, data.validation)]


@pytest.mark.parametrize(
    "text",
    [
        "train: a\nval: b\n",
        "\ufefftrain: a/\r\n\r\nval: {path: ./b}  # test\r\n",
        "root: .\ntrain: a\nval: b\ndepth: 1",
    ],
)
def test_the_yaml_names_each_splits_folder_and_is_found_in_the_root(tmp_path, text):
    write_files(tmp_path, FOLDERS | {"dataset.yaml": text})
    assert read(tmp_path / "dataset.yaml") == read(tmp_path) == BY_FOLDER


def test_the_yaml_may_be_elsewhere_and_point_into_an_archive(tmp_path):
    write_zip(tmp_path / "all.zip", FOLDERS)
    write_files(tmp_path, {"mine/set.yml": "root: ..\ntrain: all.zip/a\nval: all.zip/b"})
    assert read(tmp_path / "mine/set.yml") == BY_FOLDER


@pytest.mark.parametrize(
    ("classes", "file"),
    [("[no, 007]", ""), ("c.txt", "no\n007\n"), ("c.txt", "2 007\n1 no\n"), ("c.json", '{"0": "no", "1": "007"}')],
)
def test_the_yamls_class_list_gives_the_order_and_stays_text(tmp_path, classes, file):
    write_files(
        tmp_path, FOLDERS | {"dataset.yaml": f"train: a\nval: b\nclasses: {classes}", "c.txt": file, "c.json": file}
    )
    assert (open_data_set(tmp_path).class_names, read(tmp_path)) == (("no", "007"), BY_FOLDER)


def test_the_manuals_example_reads_its_table(tmp_path):
    example = re.search("```yaml\n(.*?)```", PAGE.partition("\n## dataset.yaml\n")[2], re.DOTALL)[1]
    table = "lesion,scan,dx,fold\nx,s1,mel,0\ny,s2,nv,1\nz,s3,mel,2\n"
    files = {f"photos/s{number}.{suffix}": f"{number}{suffix}" for number in (1, 2, 3) for suffix in ("jpg", "png")}
    write_files(tmp_path / "skin", files | {"lesions.csv": table})
    (tmp_path / "dataset.yaml").write_text(example.replace(yaml.safe_load(example)["root"], "skin"))
    assert read(tmp_path / "dataset.yaml") == [[(b"2jpg", "nv"), (b"3jpg", "mel")], [(b"1jpg", "mel")]]


def test_the_manual_has_every_key():
    keys = re.findall(
        r"`(\w+)`",
        "".join(
            re.findall(r"^\| (`.*?) \|", PAGE.partition("\n## dataset.yaml\n")[2].partition("\n## ")[0], re.MULTILINE)
        ),
    )
    assert set(keys) == {*DatasetYaml.model_fields, *SplitKeys.model_fields}


def test_the_class_may_be_in_each_images_name(tmp_path):
    files = {"a/cat.1.jpg": "1", "a/sea_lion.2.jpg": "2", "b/cat.3.jpg": "3"}
    write_files(tmp_path, files | {"dataset.yaml": r"{train: a, val: b, name_pattern: '(.+)\.\d+'}"})
    assert read(tmp_path) == [[(b"1", "cat"), (b"2", "sea_lion")], [(b"3", "cat")]]


def test_labels_may_count_from_one(tmp_path):
    files = {"1.jpg": "1", "2.jpg": "2", "3.jpg": "3", "train.txt": "1.jpg 2\n2.jpg 1\n", "val.txt": "3.jpg 2\n"}
    write_files(tmp_path, files | {"dataset.yaml": "classes: [cat, dog]\nfirst_index: 1"})
    assert read(tmp_path) == [[(b"1", "dog"), (b"2", "cat")], [(b"3", "dog")]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dept: 2", r"line 3: dept: .*depth"),
        ("depth: 0", "line 3: depth"),
        ("depth: 2", r"3\.jpg: lies above the class folders, which are 2 deep"),
        ("label_column: breed", "line 3: label_column: has no effect on class folders"),
        ("suffix: .png", "line 3: suffix: has no effect"),
        ("name_pattern: '.*'", "line 3: name_pattern: should have one group"),
        ("name_pattern: '('", "line 3: name_pattern: should be a regular expression"),
        ("classes: [no, yes]", "'007' is not among the classes"),
        ("classes: [no, no]", "names 'no' 2 times"),
        ("classes: gone.txt", r"gone\.txt"),
        ("val: a", "line 3.*val"),
    ],
)
def test_a_fault_in_the_yaml_is_named(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        open_data_set(write_files(tmp_path, FOLDERS | {"dataset.yaml": f"train: a\nval: b\n{line}"}))


def test_a_split_that_is_not_there_is_named(tmp_path):
    with pytest.raises(InputError, match="/gone: No such file"):
        open_data_set(write_files(tmp_path, FOLDERS | {"dataset.yaml": "train: a\nval: gone"}))


def test_a_change_to_the_yaml_is_noticed(tmp_path):
    for order in (("no", "007"), ("007", "no")):
        write_files(tmp_path, {"dataset.yaml": f"train: a\nval: b\nclasses: [{', '.join(order)}]"})
        assert open_data_set(write_files(tmp_path, FOLDERS) if order[0] == "no" else tmp_path).class_names == order
