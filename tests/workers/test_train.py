"""kilonet train, in one process."""

import os
import pty
import re
import shutil
import subprocess
from contextlib import suppress

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from kilonet.formats.runs import list_checkpoints
from tests.support.commands import command, kilonet, latest_tensors, records, refusal
from tests.support.datasets import copy_as_shards, write_folders


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(recipe, data, run):
    return "train", recipe, "--data", data, "--out", run, "--device", "cpu"


def assert_same_run(run, expected):
    found, wanted = latest_tensors(run), latest_tensors(expected)
    assert {name: values.tobytes() for name, values in found.items()} == {n: v.tobytes() for n, v in wanted.items()}
    assert records(run, "val") == records(expected, "val")
    losses = [[(record["step"], record["loss"]) for record in records(path, "train")] for path in (run, expected)]
    assert losses[0] == losses[1]


def test_a_run_learns_and_leaves_its_records(finished_run):
    training, validation = records(finished_run, "train"), records(finished_run, "val")
    assert [(record["step"], record["epoch"]) for record in training] == [(n + 1, n // 4 + 1) for n in range(12)]
    assert [record["lr"] for record in training[:3]] == [0.05, 0.1, 0.1]
    assert all(record["ranks"] == 1 and record["images_per_s"] > 0 for record in training)
    assert training[-1]["loss"] < training[0]["loss"] / 2
    assert [(record["step"], record["images"]) for record in validation] == [(4, 7), (8, 7), (12, 7)]
    assert (validation[-1]["top1"], validation[-1]["top5"]) == (100, 100)
    log = (finished_run / "train.log").read_text()
    assert re.search(r"step 7/12 .* images/s .* left", log) and "top-5 100.00%" in log and "\x1b" not in log
    assert yaml.safe_load((finished_run / "config.yaml").read_text())["reduce"] == "exact"


def test_the_resolved_recipe_and_shards_repeat_the_run(finished_run, data, run, tmp_path):
    shards = copy_as_shards(data, tmp_path / "shards")
    kilonet("train", finished_run / "config.yaml", "--data", shards, "--out", run, "--device", "cpu", "--workers", 3)
    assert_same_run(run, finished_run)


def test_a_stopped_run_resumes_to_the_same_bits(train, run, finished_run):
    assert "stopped after step 6 of 12" in kilonet(*train, "--stop-after", 6).stdout
    before = (run / "metrics.jsonl").read_bytes()
    assert "stopped after step 6" in kilonet(*train, "--stop-after", 5).stdout
    assert "resuming after step 6" in kilonet(*train, "--workers", 0, "checkpoint_every=1").stdout
    assert (run / "metrics.jsonl").read_bytes().startswith(before)
    assert [path.name for path in list_checkpoints(run)] == [f"step-000000{step}.safetensors" for step in (10, 11, 12)]
    assert "finished" in kilonet(*train).stdout
    assert_same_run(run, finished_run)


def test_records_past_the_checkpoint_are_made_again_and_not_doubled(train, run, finished_run):
    shutil.copytree(finished_run, run)
    list_checkpoints(run)[-1].rename(run / "checkpoints/.step-00000012.safetensors.partial")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"kind": "tra')
    kilonet(*train)
    assert_same_run(run, finished_run)


def test_a_changed_run_is_refused_and_left_as_it_was(train, run, finished_run, tmp_path):
    shutil.copytree(finished_run, run)
    assert "optimizer.lr was 0.1 and is now 0.2" in refusal(*train, "optimizer.lr=0.2")
    assert "layers" in refusal(*train, "model=resnet18")
    assert "images or classes" in refusal(*train, "--data", write_folders(tmp_path / "other", train=(16, 16, 17)))
    assert (run / "config.yaml").read_bytes() == (finished_run / "config.yaml").read_bytes()
    assert_same_run(run, finished_run)


def test_init_starts_from_an_export(train, run, finished_run, tmp_path):
    exported = tmp_path / "start.safetensors"
    kilonet("export", finished_run, exported)
    assert "has no tensor 'conv1.weight'" in refusal(*train, "--init", exported, "model=resnet18")
    kilonet(*train, "--init", exported, "--stop-after", 1, "optimizer.lr=0")
    np.testing.assert_array_equal(latest_tensors(run)["layers.3.weight"], load_file(exported)["layers.3.weight"])
    assert [record["step"] for record in records(run, "train")] == [1]


def test_norms_are_the_weights_and_their_change(train, run):
    output = kilonet(*train, "--norms", "--stop-after", 2, "checkpoint_every=1").stdout
    before, after = (load_file(path)["layers.3.weight"] for path in list_checkpoints(run))
    size, change = map(float, re.findall(r"layers\.3\.weight +(\S+) +(\S+)", output)[1])
    assert (size, change) == pytest.approx((np.linalg.norm(before), np.linalg.norm(after - before)), rel=1e-3)


@pytest.mark.parametrize("checkpoint_every", [1, 100])
def test_divergence_stops_the_run_and_keeps_only_good_checkpoints(train, run, checkpoint_every):
    explosion = "schedule={name: step, milestones: [1.25], factor: 1e30}"
    kilonet(*train, explosion, "--stop-after", 4)
    error = kilonet(*train, explosion, "log_every=50", f"checkpoint_every={checkpoint_every}", status=1).stderr
    assert re.fullmatch(
        rf"kilonet: .* not finite \w+ step 7\. The last good checkpoint is {list_checkpoints(run)[-1]}.*\n", error
    )
    assert all(np.isfinite(values).all() for values in latest_tensors(run).values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optimizer.momentun=0.9"], "did you mean 'momentum'"),
        (["epochs=three"], "epochs: should be a valid integer"),
        (["--data", "nowhere"], "nowhere: No such file"),
        (["--init", "nothing.safetensors"], "nothing.safetensors: no such file"),
        (["batch=51"], "batch: 51 is larger than the 48 training images"),
        (["image_size=4"], "layer 3 (convolutional): a window of size 3 does not fit"),
        (["model=resnet18", "micro_batch=1"], "use a micro_batch of 2 or more"),
        (["--device", "cuda"], "--device cuda: "),
        (["--out", "/proc/kilonet"], "cannot be written"),
    ],
)
def test_bad_input_gets_one_message_and_no_run(train, run, arguments, message):
    assert message in refusal(*train, *arguments, env={"CUDA_VISIBLE_DEVICES": ""})
    assert not run.exists()


def test_somebody_elses_files_are_not_overwritten(train, run):
    run.mkdir()
    (run / "config.yaml").write_text("mine")
    assert "config.yaml: is not part of a kilonet run" in refusal(*train)
    assert (run / "config.yaml").read_text() == "mine"


def test_one_process_loads_no_mpi_and_stops_at_a_breakpoint(train, tmp_path):
    (tmp_path / "net.py").write_text(
        "def layers():\n"
        "    from kilonet.replica import Replica\n"
        "    update = Replica.update\n"
        "    def stop_first(self, lr, micro_batches):\n"
        "        import sys; breakpoint()\n"
        "        update(self, lr, micro_batches)\n"
        "    Replica.update = stop_first\n"
        "    return [{'type': 'connected', 'outputs': 'classes'}]\n"
    )
    typed = "p (lr, 'mpi4py' in sys.modules, 'cupy' in sys.modules)\ncontinue\n"
    output = kilonet(*train, f"model={tmp_path / 'net.py'}", "--stop-after", 1, input=typed).stdout
    assert "(Pdb) (0.05, False, False)" in output and "stopped after step 1" in output


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_terminal_gets_a_progress_bar_and_users_text_stays_text(train, tmp_path, ranks):
    reader, writer = pty.openpty()
    arguments = command(*train, "-n", ranks, "epochs=100", "--out", tmp_path / "[bold]:smile:\x1b[31m")
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=writer, env=environment)
    os.close(writer)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(reader, 4096):
            shown += chunk
    os.close(reader)
    assert process.wait() == 0
    assert re.search(r"━.* epoch \d+/100.* images/s  [\d:]+ left", shown.decode()) and b"step 7/400" not in shown
    assert rb"[bold]:smile:\x1b[31m" in shown
