"""Does what a refusal says, as a user would."""

import re
import shlex
from pathlib import Path

import pytest

from kilonet import InputError
from kilonet_workers.data.discovery import open_data_set
from tests.support.datasets import contents


def saved_advice(lines, folder):
    """Saves the dataset.yaml that is printed under an error message, and returns its path."""
    assert lines[0].endswith("save these lines as dataset.yaml and give that as --data:"), lines
    folder.mkdir(exist_ok=True)
    (folder / "dataset.yaml").write_text("\n".join(lines[1:]))
    return folder / "dataset.yaml"


def options_after(lines, folder):
    """The command-line options that follow the first piece of advice in an error message."""
    lines = lines[max(number for number, line in enumerate(lines) if line.startswith("kilonet: ")) :]
    if len(lines) > 1:
        return ["--data", saved_advice(lines, folder), *re.findall(r"holdout=0\.1", lines[-1])]
    if found := re.search(r"give (--val .*?); or", lines[0]):
        return shlex.split(found[1])
    assert "holdout=0.1" in lines[0], lines[0]
    return ["holdout=0.1"]


def resolved(root, message, opening=open_data_set):
    """Expects a refusal that matches `message`, then opens the data with the dataset.yaml that it suggests."""
    with pytest.raises(InputError, match=message) as refusal:
        opening(root)
    return opening(saved_advice(refusal.value.lines, Path(f"{root}-advice")))


def named_contents(split, class_names=None):
    """A split's (image bytes, class name) pairs, sorted."""
    names = class_names or split.class_names()
    return sorted((image, names[label]) for image, label in contents(split))
