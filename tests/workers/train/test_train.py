"""kilonet train, in one process."""

import os
import pty
import re
import subprocess
from contextlib import suppress

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from kilonet.formats.runs import list_checkpoints
from tests.support.commands import assert_same_run, command, kilonet, latest_tensors, records, refusal
from tests.support.datasets import copy_as_shards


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
        (["--from", "nothing.safetensors"], "nothing.safetensors: no such file"),
        (["--from", "a", "--init", "b"], "--init and --from both"),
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
        "    from kilonet.runtime.replica import Replica\n"
        "    update = Replica.update\n"
        "    def stop_first(self, lr, *rest):\n"
        "        import sys; breakpoint()\n"
        "        update(self, lr, *rest)\n"
        "    Replica.update = stop_first\n"
        "    return [{'type': 'connected', 'outputs': 'classes'}]\n"
    )
    typed = "p (lr, 'mpi4py' in sys.modules, 'cupy' in sys.modules)\ncontinue\n"
    output = kilonet(*train, f"model={tmp_path / 'net.py'}", "--stop-after", 1, input=typed).stdout
    assert "(Pdb) (0.05, False, False)" in output and "stopped after step 1" in output


@pytest.mark.slow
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
    assert (
        re.search(r"━.* epoch \d+/100.* images/s  data wait \d+%  [\d:]+ left", shown.decode())
        and b"step 7/400" not in shown
    )
    assert rb"[bold]:smile:\x1b[31m" in shown
