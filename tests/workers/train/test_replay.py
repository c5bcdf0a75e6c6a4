"""Divergence, and kilonet replay."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from kilonet.formats.runs import checkpoint_path, list_checkpoints
from tests.support.commands import kilonet, kilonet_json, latest_tensors, records, refusal
from tests.support.datasets import write_folders

EXPLOSION = "schedule={name: step, milestones: [1.25], factor: 1e30}"


def printed_command(message):
    return shlex.split(re.search(r"kilonet (replay .* --step \d+)$", message)[1])


def test_a_replay_confirms_the_loss_and_gives_the_true_norms(train, run):
    plain = "optimizer={lr: 0.1, momentum: 0, weight_decay: 0}", "checkpoint_every=1"
    kilonet(*train, *plain, "--stop-after", 7, mpirun=3)
    before, after = (load_file(checkpoint_path(run, step)) for step in (6, 7))
    for step in (5, 6):
        checkpoint_path(run, step).unlink()
    found, logged = kilonet_json("replay", run, "--step", 7), records(run, "train")[-1]
    assert (found["loss"], found["lr"], found["not_finite"]) == (logged["loss"], logged["lr"], None)
    assert found["comparison"]["agreement"] == "identical"
    layers = {layer["name"]: layer for layer in found["layers"]}
    assert len(layers) == 7 and all(layer["activation"] > 0 for layer in layers.values())
    for name in ("layers.0", "layers.3", "layers.5"):
        keys = [key for key in before if key.startswith(name) and "running" not in key]
        change = np.linalg.norm(np.concatenate([(after[key] - before[key]).ravel() for key in keys]))
        assert (layers[name]["update"], layers[name]["gradient"] * logged["lr"]) == pytest.approx(
            (change, change), rel=1e-4
        )
    assert layers["layers.1"]["gradient"] is None


@pytest.mark.slow
def test_an_epochs_replays_list_every_file_once(finished_run, data):
    batches = [kilonet_json("replay", finished_run, "--step", step)["files"] for step in (1, 2, 3, 4)]
    listed = sorted((entry["file"], entry["class"]) for batch in batches for entry in batch)
    assert listed == sorted((str(path), path.parent.name) for path in data.glob("train/*/*"))


# Only a white image wakes the tripwire, whose output then overflows in the bomb.
TRAP = """
- {type: convolutional, name: tripwire, filters: 1, activation: relu,
   weight_init: {name: constant, value: 100}, bias_init: {name: constant, value: -650}}
- {type: convolutional, name: bomb, filters: 1, weight_init: {name: constant, value: 1e37}}
- {type: avgpool}
- {type: connected, outputs: classes}
"""


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda-emu"])
def test_the_step_and_layer_of_a_planted_divergence_are_found(train, finished_run, tmp_path, device):
    planted = Path(kilonet_json("replay", finished_run, "--step", 3)["files"][7]["file"])  # rank 2's
    white = write_folders(tmp_path / "data").joinpath(*planted.parts[-3:])
    Image.new("RGB", (30, 30), "white").save(white, "JPEG")
    (tmp_path / "trap.yaml").write_text(TRAP)
    options = "--data", tmp_path / "data", "--out", tmp_path / "my $run", "--device", device
    done = kilonet(*train, *options, f"model={tmp_path / 'trap.yaml'}", "log_every=50", mpirun=3, status=1)
    (message,) = done.stderr.splitlines()
    assert printed_command(message) == ["replay", str(tmp_path / "my $run"), "--step", "3"]
    output = kilonet(*printed_command(message)).stdout
    assert str(white) in output and output.endswith("the first layer that is not finite is bomb, in its output\n")
    assert kilonet_json("replay", tmp_path / "my $run", "--step", 2)["not_finite"] is None


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [["checkpoint_every=1"], ["log_every=50"], ["log_every=50", "reduce=fp32"]])
def test_divergence_stops_the_run_and_keeps_only_good_checkpoints(train, run, overrides):
    error = kilonet(*train, EXPLOSION, *overrides, status=1).stderr
    assert re.fullmatch(
        rf"kilonet: .* not finite at step 7\. The last good checkpoint is {list_checkpoints(run)[-1]}.*\n", error
    )
    assert all(np.isfinite(values).all() for values in latest_tensors(run).values())
    done = kilonet(*printed_command(error))
    assert "redoing 1 update from" in done.stderr and "the first layer that is not finite is layers." in done.stdout


def test_a_divergence_in_validation_is_found_too(train, run):
    error = kilonet(*train, "schedule={name: step, milestones: [1.75], factor: 1e30}", status=1).stderr
    assert "validation loss was not finite after step 8" in error and list_checkpoints(run) == [checkpoint_path(run, 4)]
    fault = kilonet_json(*printed_command(error))["not_finite"]
    assert fault["layer"].startswith("layers.") and "during the validation" in fault["what"]


@pytest.mark.slow
def test_a_loss_that_is_not_the_logged_one_fails(run, finished_run):
    shutil.copytree(finished_run, run)
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    (run / "metrics.jsonl").write_text(
        "".join(json.dumps(r | {"loss": r["loss"] + 1e-7}) + "\n" for r in lines if r["step"] != 7)
    )
    assert "NOT confirmed" in kilonet("replay", run, "--step", 6, status=1).stdout
    done = kilonet("replay", run, "--step", 7, "--device", "cuda-emu")
    assert "logged no loss at step 7" in done.stdout and "confirmed to rounding" in done.stdout
    assert "device was cpu and is now cuda-emu" in done.stderr


def test_bad_input_gets_one_message(finished_run, tmp_path):
    assert "has reached step 12 of 12" in refusal("replay", finished_run, "--step", 13)
    assert "not a run directory" in refusal("replay", tmp_path, "--step", 1)
    other = write_folders(tmp_path / "other", train=(16, 16, 17))
    assert "'red' was 16 and is now 17" in refusal("replay", finished_run, "--step", 1, "--data", other)
