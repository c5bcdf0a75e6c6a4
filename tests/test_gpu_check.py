"""`make gpu-check`'s script, as far as it goes without a GPU."""

import os
import subprocess
import sys

import pytest

from tests.support.commands import HANG_S, REPOSITORY


@pytest.mark.thorough
def test_failing_parts_are_named_and_stop_no_other(tmp_path, recipe):
    small = "--model", recipe, "--batch", "4", "--image-size", "12", "--device", "cpu"
    parts = "--only", "eager", "tests", "jpegs", "step", "profile"
    done = subprocess.run(
        [
            sys.executable,
            REPOSITORY / "benchmarks/gpu_check.py",
            "--torch-python",
            "false",
            "--out",
            tmp_path,
            *small,
            *parts,
        ],
        capture_output=True,
        text=True,
        timeout=HANG_S,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTEST_ADDOPTS": "tests/trainer/test_exact_sums.py"},
    )
    assert done.returncode == 1 and done.stdout == (tmp_path / "table.md").read_text()
    rows = {cells[0]: cells[1:] for cells in (line.strip("| ").split(" | ") for line in done.stdout.splitlines()[2:])}
    assert [verdict for verdict, _, _ in rows.values()] == ["FAILED", "FAILED", "passed", "passed", "passed"], rows
    assert rows["tests"][2] == "every test was skipped" and "generated" in rows["jpegs"][2]
