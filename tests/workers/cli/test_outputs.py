"""What the commands write, and what they leave alone."""

import json
import os
import shutil
import stat
import tarfile

import numpy as np
import pytest
from safetensors.numpy import load_file

import kilonet as api
from kilonet.formats.snapshot import read_metadata
from tests.support.commands import in_this_process, kilonet, records, refusal, success
from tests.support.datasets import write_folders

ON_CPU = "--device", "cpu", "--workers", 0


def test_predictions_replace_earlier_ones_but_not_the_label_table(finished_run, data, tmp_path):
    shutil.copytree(data / "val", tmp_path / "images")
    rows = (f"{path.relative_to(tmp_path)},{path.parent.name}\n" for path in sorted(tmp_path.glob("images/*/*")))
    (table := tmp_path / "val.csv").write_text(labels := "image,label\n" + "".join(rows))
    command = "eval", finished_run, "--data", tmp_path, *ON_CPU, "--predictions"
    assert "give --force" in refusal(*command, table) and table.read_text() == labels
    for _ in range(2):
        success(*command, tmp_path / "out.txt")
    assert len((tmp_path / "out.txt").read_text().splitlines()) == 8


@pytest.mark.parametrize(
    ("command", "name"), [("export", "a.safetensors"), ("export", "a.onnx"), ("export", "a.weights"), ("report", "a")]
)
def test_each_command_knows_its_own_earlier_output_from_another_file(finished_run, tmp_path, command, name):
    (path := tmp_path / name).write_text("a thesis")
    output = ("--out", path) if command == "report" else (path,)
    arguments = command, finished_run, *output
    assert "is not an earlier output" in refusal(*arguments)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "a thesis"
    success(*arguments, "--force")
    success(*arguments)
    assert path.stat().st_size > 1000


def test_save_keeps_the_file_that_the_model_came_from(finished_run, tmp_path):
    api.load(finished_run, device="cpu").save(path := tmp_path / "net.safetensors")
    model = api.load(path, device="cpu")
    model.train_step(np.ones((2, 3, 16, 16)), [0, 1], lr=0.1)
    with pytest.raises(api.InputError, match=r"is one of the inputs.*force=True"):
        model.save(path)
    model.save(path, force=True)
    assert api.load(path, device="cpu").step == 13


def test_weights_that_darknet_wrote_over_an_export_are_kept(finished_run, tmp_path):
    success("export", finished_run, path := tmp_path / "net.weights")
    path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    assert "net.weights: is there already" in refusal("export", finished_run, path)


def test_an_export_says_its_step_and_score(finished_run, tmp_path):
    last = records(finished_run, "val")[-1]
    said = f"step 12, with top-1 {last['top1']:.2f}%"
    for name in ("net.safetensors", "net.weights"):
        assert said in success("export", finished_run, tmp_path / name)
    assert said in (tmp_path / "net.cfg").read_text()
    assert json.loads(read_metadata(tmp_path / "net.safetensors")["score"])["loss"] == last["loss"]


def test_only_a_network_that_blurs_has_tensors_that_a_strict_load_rejects(tmp_path):
    for name, blurs in (("plain", "false"), ("blurred", "true")):
        (tmp_path / "recipe.yaml").write_text(f"{{model: resnet18, blurpool: {blurs}, val_flip: true}}")
        api.load(tmp_path / "recipe.yaml", device="cpu", classes=2).save(tmp_path / f"{name}.safetensors")
    plain, blurred = (load_file(tmp_path / f"{name}.safetensors").keys() for name in ("plain", "blurred"))
    assert plain == api.load("resnet18", device="cpu", classes=2).weights().keys() and len(blurred - plain) == 6
    assert "export it as .onnx" in refusal("export", tmp_path / "plain.safetensors", tmp_path / "net.weights")


def test_the_demo_takes_only_a_folder_of_its_own(tmp_path):
    write_folders(tmp_path / "data", train=(1, 1, 1))
    before = sorted(tmp_path.rglob("*"))
    assert "not the demo's" in refusal("demo", "--out", tmp_path, "-n", 1) and sorted(tmp_path.rglob("*")) == before


@pytest.mark.slow
def test_copies_of_images_are_their_owners_alone(recipe, data, run, tmp_path):
    with tarfile.open(tmp_path / "data.tar.gz", "w:gz") as archive:
        for split in ("train", "val"):
            archive.add(data / split, split)
    options = "--out", run, "--stage", tmp_path / "stage", "--stop-after", 4, *ON_CPU
    cache = {"KILONET_CACHE": str(tmp_path / "cache")}
    kilonet("train", recipe, "--data", tmp_path / "data.tar.gz", *options, env=cache, preexec_fn=lambda: os.umask(0))
    for folder in (tmp_path / "cache", tmp_path / "stage", run / "insights"):
        files = (path for path in folder.rglob("*") if path.is_file())
        copies = [path for path in files if b"JFIF" in path.read_bytes() or b"/9j/" in path.read_bytes()]
        assert copies and {stat.S_IMODE(path.stat().st_mode) for path in copies} == {0o600}, folder


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_predict_prints_the_others_beside_a_bad_file_and_exits_2(finished_run, data, tmp_path, flags):
    (tmp_path / "bad.jpg").write_text("no image")
    good, command = sorted(data.glob("val/*/*")) * 5, ("predict", finished_run, "--device", "cpu", *flags)
    done = in_this_process(*command, *good[:3], tmp_path / "bad.jpg", *good[3:])
    assert (done.returncode, done.stdout.count(".JPEG")) == (2, 35) and "bad.jpg" in done.stderr
    if not flags:
        assert done.stdout == success(*command, *good)
