"""What each format version wrote must keep opening. The files under stored/ are never rewritten."""

import shutil

import numpy as np
import pytest

import kilonet
from tests.support import commands

RUN_V1 = commands.REPOSITORY / "tests/stored/run-v1"


def test_a_version_1_checkpoint_gives_its_probabilities():
    model = kilonet.load(RUN_V1, device="cpu")
    assert (model.step, model.class_names) == (3, ["blue", "green", "red"])
    scores = model.forward(np.linspace(-1, 1, 768).reshape(1, 3, 16, 16))
    assert scores[0] == pytest.approx([0.54810494, 0.24919283, 0.20270222], abs=1e-5)


def test_a_version_1_run_resumes(tmp_path, data):
    run = shutil.copytree(RUN_V1, tmp_path / "run")
    commands.kilonet("train", run / "config.yaml", "--data", data, "--out", run, "--device", "cpu")
    assert (run / "metrics.jsonl").read_bytes().startswith((RUN_V1 / "metrics.jsonl").read_bytes())
    assert [record["step"] for record in commands.records(run, "train")] == list(range(1, 13))
    assert commands.records(run, "val")[-1]["top1"] == 100
