"""docs/tutorial.md, followed in an empty folder with few and small images."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import kilonet
from tests.support.commands import HANG_S, REPOSITORY, launcher, records, success
from tests.support.datasets import write_folders

PAGE = (REPOSITORY / "docs/tutorial.md").read_text("utf-8")
FILES = dict(re.findall(r"Save this (?:recipe )?as `(.*?)`.*?```\w+\n(.*?)```", PAGE, re.DOTALL))
COMMANDS = [line for block in re.findall("```sh\n(.*?)```", PAGE, re.DOTALL) for line in block.splitlines()]


def test_the_page_shows_the_files_of_examples():
    examples = {path.name: path.read_text("utf-8") for path in (REPOSITORY / "examples").glob("*.*")}
    assert examples == FILES


@pytest.mark.slow
def test_every_command_works(tmp_path):
    (write_folders(tmp_path / "all", train=(30, 27, 24)) / "train").rename(tmp_path / "photos")
    for name, text in FILES.items():
        (tmp_path / name).write_text(text.replace("epochs: 10", "epochs: 2\nimage_size: 32\nlog_every: 1"))
    printed = {}
    for command in COMMANDS:
        program, *words = shlex.split(command.replace("image_size=64 epochs=3", "image_size=32 epochs=1"))
        if program == "kilonet":
            printed[words[0]] = success(*words, cwd=tmp_path)
        else:
            script = [launcher(), *(sys.executable if word == "python" else word for word in words)]
            done = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True, timeout=HANG_S)
            assert done.returncode == 0 and done.stdout.count("% after 2 steps") == 1, done.stderr

    runs = tmp_path / "runs"
    assert records(runs / "teacher", "val")[-1]["top1"] > 90
    assert np.load(tmp_path / "features.npz")["features"].shape == (81, 512)
    variants = "plain", "gated", "focal", "distilled", "python"
    assert len({records(runs / name, "train")[-1]["loss"] for name in variants}) == len(variants)
    assert len({kilonet.load(runs / name)._loaded.data.held_out for name in ("teacher", *variants)}) == 1
    assert (runs / "focal/code/loss/mine.py").read_text() == FILES["mine.py"]
    assert printed["sweep"].count("±") == 2 and "mine.py:focal" in (tmp_path / "sweep.html").read_text("utf-8")
    assert kilonet.load(tmp_path / "net.safetensors").class_names == ["blue", "green", "red"]
