"""A run of a model that the user wrote with kilonet.nn."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import kilonet
from kilonet.formats.runs import list_checkpoints
from tests.support import commands, modules
from tests.support.commands import assert_same_run, latest_tensors, refusal, success
from tests.support.datasets import write_folders

ON_CPU = "--device", "cpu", "--workers", 0
KEYS = f"image_size={modules.SIZE}", "epochs=2", "batch=12", "micro_batch=3", "log_every=1", "optimizer.lr=0.02"


@pytest.fixture
def file(tmp_path):
    return Path(shutil.copy(modules.__file__, tmp_path / "net.py"))


@pytest.fixture
def train(file, data, run):
    return lambda kind, *more: (
        "train",
        file,
        f"model_args.kind={kind}",
        *KEYS,
        "--data",
        data,
        "--out",
        run,
        *ON_CPU,
        *more,
    )


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        ("convnext", "cpu"),
        *(pytest.param(kind, "cpu", marks=pytest.mark.slow) for kind in ("windows", "formulas", "tokens")),
        pytest.param("windows", "cuda-emu", marks=pytest.mark.slow),
    ],
)
def test_three_ranks_give_one_processs_bytes(train, run, tmp_path, kind, device):
    success(*train(kind, "--device", device))
    commands.kilonet(*train(kind, "--device", device, "--out", tmp_path / "three", "--threads", 2), mpirun=3)
    assert_same_run(tmp_path / "three", run)
    assert list_checkpoints(tmp_path / "three")[-1].read_bytes() == list_checkpoints(run)[-1].read_bytes()


@pytest.mark.parametrize("kind", ["windows", "formulas"])
def test_everything_works_once_the_file_is_deleted(train, file, data, run, tmp_path, kind):
    whole = tmp_path / "whole"
    success(*train(kind, "--out", whole))
    success(*train(kind, "--stop-after", 3))
    file.unlink()
    success("resume", run, *ON_CPU)
    assert_same_run(run, whole)
    scored = json.loads(success("eval", run, "--data", data, *ON_CPU, "--json"))
    assert scored["loss"] == pytest.approx(commands.records(run, "val")[-1]["loss"], rel=1e-5)
    assert "%" in success("predict", run, next(data.glob("val/*/*")), "--device", "cpu")
    success("export", run, tmp_path / "net.onnx")
    x = np.random.default_rng(0).standard_normal((2, 3, modules.SIZE, modules.SIZE), np.float32)
    (found,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"images": x})
    np.testing.assert_allclose(found, kilonet.load(run, device="cpu").forward(x), 1e-4, 1e-6)
    replayed = json.loads(success("replay", run, "--step", 2, "--json"))
    assert replayed["comparison"]["agreement"] != "different" and "stem" in replayed["layers"][0]["name"]
    success("report", run, "--out", tmp_path / "page.html")
    assert "stem" in (tmp_path / "page.html").read_text("utf-8")
    success("resume", run, "epochs=3", "--out", tmp_path / "branch", *ON_CPU)


def test_its_run_is_fine_tuned_on_other_classes_without_the_file(train, file, run, tmp_path):
    success(*train("convnext"))
    file.unlink()
    photos = write_folders(tmp_path / "photos")
    for split in photos.iterdir():
        shutil.rmtree(split / "red")
    tuned = tmp_path / "tuned"
    tuning = "train", "finetune", "--init", run, *KEYS, "freeze=1.norm", "--data", photos, "--out", tuned, *ON_CPU
    success(*tuning, "--stop-after", 2)
    assert "resuming after step 2" in success(*tuning)
    before, after = latest_tensors(run), latest_tensors(tuned)
    assert after["3.weight"].shape == (2, 32) and not np.array_equal(after["1.up.weight"], before["1.up.weight"])
    assert np.array_equal(after["1.norm.weight"], before["1.norm.weight"])


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("LayerNorm(14, bias=False)", "LayerNorm(14, 1e-3, bias=False)", "norm's epsilon was 1e-05 and is now 0.001"),
        ("nn.tanh(self.alpha * b)", "nn.erf(self.alpha * b)", "expression was one formula and is now another"),
        ("np.linspace(0.5, 1, 14)", "np.linspace(0.6, 1, 14)", "constant_digest"),
    ],
)
def test_a_changed_file_does_not_resume_the_run(train, file, old, new, expected):
    success(*train("formulas", "--stop-after", 1))
    file.write_text(f"# A comment changes nothing.\n{file.read_text()}")
    assert "resuming after step 1" in success(*train("formulas", "--stop-after", 2))
    file.write_text(file.read_text().replace(old, new))
    assert expected in refusal(*train("formulas"))


def test_other_model_args_do_not_resume_the_run(train, run):
    success(*train("convnext", "--stop-after", 1))
    assert "model_args was {'kind': 'convnext'}" in refusal("resume", run, "model_args.kind=tokens", *ON_CPU)
