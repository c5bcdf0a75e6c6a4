"""When checkpoints are saved, which are kept, and what a damaged one or a full disk does."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import kilonet as api
from kilonet.formats.encoding import checksum
from kilonet.formats.runs import checkpoint_path, list_checkpoints
from kilonet.formats.snapshot import read_checkpoint, read_metadata
from tests.support.commands import assert_same_run, command, kilonet, records, refusal, saved_steps
from tests.support.disks import fill, small_disk
from tests.support.jobs import Gate, RunningJob, hooked_model, wait_until


@pytest.mark.slow
def test_checkpoints_are_written_by_time(train, run, tmp_path):
    slow = hooked_model(tmp_path, "time.sleep(3.1)", call=2)
    kilonet(*train, slow, "checkpoint_minutes=0.05", "keep_checkpoints=9", "--stop-after", 3)
    assert {2, 3} <= set(saved_steps(run))
    kilonet(*train, slow, "checkpoint_minutes=null", "keep_checkpoints=9", "--stop-after", 7)
    assert saved_steps(run)[-3:] == [3, 4, 7]


def test_training_goes_on_while_a_checkpoint_is_written(train, run, tmp_path, finished_run):
    hold_the_write = (
        "import kilonet_workers.run.claim as s; write = s.write_checkpoint; "
        "s.write_checkpoint = lambda *a: (wait_at_gate(), write(*a))"
    )
    model = hooked_model(tmp_path, hold_the_write, call=1)
    with RunningJob(command(*train, model)) as job:
        job.wait_until(lambda: "step 8/12" in job.output())
        assert saved_steps(run) == []
        (tmp_path / "open").touch()
        assert job.end() == 0
    held, expected = (load_file(checkpoint_path(path, 4)) for path in (run, finished_run))
    assert all(held[name].tobytes() == expected[name].tobytes() for name in expected)


@pytest.mark.slow
def test_the_newest_few_and_the_best_are_kept(train, run, tmp_path):
    # The learning rate jumps for the last update, which ruins the weights.
    overrides = "schedule={name: step, milestones: [2.75], factor: 300}", "checkpoint_every=1", "keep_checkpoints=2"
    kilonet(*train, *overrides, "--stop-after", 9)
    kilonet(*train, *overrides)
    validations = records(run, "val")
    assert validations[1]["loss"] < validations[0]["loss"] and validations[2]["top1"] < validations[1]["top1"]
    assert saved_steps(run) == [8, 11, 12]
    assert [api.load(run, device="cpu", which=which).step for which in ("best", "latest")] == [8, 12]
    found = json.loads(kilonet("eval", run, "--data", train[3], "--device", "cpu", "--which", "best", "--json").stdout)
    keys = "images", "loss", "top1", "top5"
    assert [found[key] for key in keys] == [validations[1][key] for key in keys] and found["bad"] == 0
    assert "chooses among a run directory's" in refusal(
        "export", checkpoint_path(run, 8), tmp_path / "x.safetensors", "--which", "best"
    )


def flip(content, position):
    return content[:position] + bytes([content[position] ^ 4]) + content[position + 1 :]


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-100], lambda b: flip(b, len(b) - 500)], ids=["empty", "cut", "one bit"]
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(train, run, finished_run, damage):
    shutil.copytree(finished_run, run)
    newest = checkpoint_path(run, 12)
    newest.write_bytes(damaged := damage(newest.read_bytes()))
    with pytest.raises(api.InputError, match=r"step-00000012.*Name another of its checkpoints"):
        api.load(run, device="cpu")
    output = kilonet(*train).stdout
    assert f"damaged checkpoint, {newest}" in output and "resuming after step 8" in output
    assert Path(f"{newest}.damaged").read_bytes() == damaged
    assert_same_run(run, finished_run)


@settings(max_examples=300)
@given(st.floats(0, 1, exclude_max=True))
def test_a_flipped_bit_never_goes_unnoticed(finished_run, tmp_path_factory, fraction):
    original, path = checkpoint_path(finished_run, 12), tmp_path_factory.getbasetemp() / "flipped.safetensors"
    path.write_bytes(flip(original.read_bytes(), int(fraction * original.stat().st_size)))
    try:
        found = read_checkpoint(path)
    except api.InputError:
        return
    # Only the checksum's own name, or padding, can change and leave the file readable.
    expected = read_checkpoint(original)
    assert (found.step, found.recipe, found.data) == (expected.step, expected.recipe, expected.data)
    assert all((found.weights[name] == values).all() for name, values in expected.weights.items())


def test_a_run_with_no_intact_checkpoint_is_not_started_from_scratch(train, run, finished_run):
    shutil.copytree(finished_run, run)
    for path in list_checkpoints(run):
        path.write_bytes(b"lost")
    assert "no other checkpoint is whole" in refusal(*train)
    assert (run / "metrics.jsonl").read_bytes() == (finished_run / "metrics.jsonl").read_bytes()


def test_an_edited_checkpoint_is_refused(finished_run, tmp_path):
    original = checkpoint_path(finished_run, 12)
    with safe_open(original, "numpy") as file:
        save_file(load_file(original) | {"layers.5.bias": np.ones(3, np.float32)}, tmp_path / "edited", file.metadata())
    with pytest.raises(api.InputError, match="does not match its checksum"):
        api.load(tmp_path / "edited", device="cpu")


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path, "400k") as found:
        yield found


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [None, 2])
def test_a_disk_that_fills_up_harms_no_earlier_checkpoint(train, tmp_path, finished_run, disk, ranks):
    run, gate = disk[0] / "run", Gate(tmp_path)
    train = *train, "--out", run, gate.model
    with RunningJob(command(*train, mpirun=ranks)) as job:
        job.wait_until(gate.is_reached)
        wait_until(lambda: saved_steps(run))
        earlier = checkpoint_path(run, 4).read_bytes()
        fill(disk[0])
        gate.open()
        assert job.end() == 2
        assert job.output().endswith(
            f"kilonet: {checkpoint_path(run, 8)}: cannot be written: No space left on device\n"
        )
    assert [path.read_bytes() for path in (run / "checkpoints").iterdir()] == [earlier]
    assert re.search(r"has (0 bytes|\d\.\d kB) of space free", refusal(*train))
    (disk[0] / "filler").unlink()
    kilonet(*train)
    assert_same_run(run, finished_run)


@pytest.mark.slow
def test_a_small_or_read_only_disk_is_refused_at_the_start(train, disk):
    run, mount = disk[0] / "run", disk[1]
    assert "409.6 kB of space free, and the checkpoints need" in refusal(*train, "--out", run, "model=resnet18")
    assert not run.exists()
    kilonet(*train, "--out", run, "--stop-after", 2)
    mount("--bind -o ro disk/run/checkpoints disk/run/checkpoints")
    done = kilonet(*train, "--out", run, status=2)
    assert "checkpoints: cannot be written: Read-only" in done.stderr and not done.stdout


@pytest.mark.parametrize(
    "change",
    [
        lambda metadata: {"kilonet_format_version": "99"},
        lambda metadata: {"recipe": metadata["recipe"].replace('"seed"', '"future": 1, "seed"')},
        lambda metadata: {"graph": metadata["graph"].replace("max_pool", "attention")},
    ],
    ids=["version", "key", "layer"],
)
def test_an_intact_checkpoint_of_a_later_release_is_not_taken_for_damaged(train, run, finished_run, change):
    newest = checkpoint_path(shutil.copytree(finished_run, run), 12)
    tensors, metadata = load_file(newest), read_metadata(newest)
    del metadata["checksum"]
    metadata |= change(metadata)
    save_file(tensors, newest, metadata | {"checksum": checksum(tensors, metadata)})
    message = refusal(*train)
    assert "needs a newer kilonet" in message and "damaged" not in message and newest.exists()
