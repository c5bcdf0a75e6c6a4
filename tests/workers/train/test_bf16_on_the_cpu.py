"""`precision=bf16` on the CPU, through the commands and the Python API."""

import json
import shutil
from unittest.mock import patch

import numpy as np
import pytest

import kilonet
from kilonet.backends.cpu import simd
from kilonet.backends.selection import open_backend
from kilonet_workers.run import differences
from tests.support import commands
from tests.support.commands import records, refusal, success


@pytest.fixture(scope="module")
def bf16_run(tmp_path_factory, recipe, data):
    run = tmp_path_factory.mktemp("bf16") / "run"
    assert "cpu (bf16 by " in success(
        "train", recipe, "precision=bf16", "--data", data, "--out", run, "--device", "cpu"
    )
    return run


def test_it_follows_float32(bf16_run, finished_run):
    found, expected = ([record["loss"] for record in records(run, "train")] for run in (bf16_run, finished_run))
    assert found != expected and found == pytest.approx(expected, abs=0.03)


@pytest.mark.slow
def test_other_ranks_and_threads_and_an_interruption_change_no_bit(train, run, bf16_run):
    success(*train, "precision=bf16", "--stop-after", 5, "--threads", 3)
    commands.kilonet("resume", run, "--device", "cpu", "--threads", 1, mpirun=2)
    commands.assert_same_run(run, bf16_run)


def test_eval_and_replay_repeat_the_runs_own_results(bf16_run, data):
    scored = json.loads(success("eval", bf16_run, "--data", data, "--device", "cpu", "--json"))
    assert scored["loss"] == records(bf16_run, "val")[-1]["loss"]
    assert "is confirmed, bit for bit" in success("replay", bf16_run, "--step", 3)


def test_a_run_keeps_its_precision(bf16_run, finished_run, tmp_path):
    for stored, before, after in (bf16_run, "bf16", "auto"), (finished_run, "auto", "bf16"):
        run = shutil.copytree(stored, tmp_path / before)
        message = refusal("resume", run, f"precision={after}", "--device", "cpu")
        assert f"precision was {before} and is now {after}" in message


def test_the_python_api_takes_the_runs_precision_or_another(bf16_run, finished_run):
    x = np.linspace(-1, 1, 768).reshape(1, 3, 16, 16)
    for run, own, other, precision in (bf16_run, "bf16", "float32", "auto"), (finished_run, "float32", "bf16", "bf16"):
        first, second = kilonet.load(run, device="cpu"), kilonet.load(run, device="cpu", precision=precision)
        assert own in first.device and other in second.device
        assert 0 < abs(first.forward(x) - second.forward(x)).max() < 0.02


def test_a_summary_plans_half_the_arena():
    arenas = [
        json.loads(success("summary", "resnet18", f"precision={name}", "--device", "cpu", "--json"))["arena_bytes"]
        for name in ("bf16", "auto")
    ]
    assert arenas[0] == pytest.approx(arenas[1] / 2, rel=0.1)


def test_processors_with_and_without_the_instruction_differ_only_in_bf16():
    def environment(precision, has_instruction):
        with patch.object(simd, "HAS_BF16_PRODUCTS", has_instruction):
            return differences.environment_of(open_backend("cpu", precision))

    assert environment("auto", True) == environment("auto", False)
    found = differences.between_ranks(differences.in_keys(environment("bf16", True), environment("bf16", False)))
    assert found == "the method for bf16 products is software here and vdpbf16ps on rank 0"
