"""`make gpu-check`'s script, at small sizes on the simulated GPU."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.support.commands import HANG_S, REPOSITORY

pytestmark = pytest.mark.slow


@pytest.fixture
def gpu_check(tmp_path, recipe):
    def run(*parts, status=0, options=(), python=sys.executable, **variables):
        small = "--model", recipe, "--batch", "4", "--image-size", "12", "--patience", "5"
        done = subprocess.run(
            [python, REPOSITORY / "benchmarks/gpu_check.py", "--out", "out", *small, *options, "--only", *parts],
            capture_output=True,
            text=True,
            timeout=HANG_S,
            cwd=tmp_path,
            env=os.environ | variables,
        )
        assert done.returncode == status, done.stdout + done.stderr
        if status == 2:
            return done.stderr
        assert done.stdout == (tmp_path / "out/table.md").read_text()
        rows = (line.strip("| ").split(" | ") for line in done.stdout.splitlines()[2:])
        return {part: (verdict, result) for part, verdict, _, _, result in rows}

    return run


def test_the_parts_run_and_only_repeats_some_without_losing_the_rest(simulate, gpu_check, tmp_path):
    simulate(gpus=1, journal=None)
    first = gpu_check("jpegs", "profile", "step", "doctor")
    assert {part: verdict for part, (verdict, _) in first.items()} == dict.fromkeys(
        ["doctor", "step", "profile", "jpegs"], "passed"
    )
    assert "self-test passed" in first["doctor"][1] and "Simulated" in first["step"][1]
    assert "conv_forward" in first["profile"][1] and "generated" in first["jpegs"][1]
    second = gpu_check("profile")
    assert list(second) == list(first) and second["jpegs"] == first["jpegs"] and second["profile"][0] == "passed"
    history = [json.loads(line)["part"] for line in (tmp_path / "out/results.jsonl").read_text().splitlines()]
    assert history == [*first, "step", "profile"]


def test_failing_parts_are_named_and_stop_no_other(gpu_check):
    """Without a GPU, the `tests` part must fail, and not pass by running on the simulated one."""
    options = "--torch-python", "false", "--device", "cpu"
    variables = {"CUDA_VISIBLE_DEVICES": "", "PYTEST_ADDOPTS": "-k test_fixed_point"}
    rows = gpu_check("doctor", "eager", "tests", "jpegs", "profile", status=1, options=options, **variables)
    assert [part for part, (verdict, _) in rows.items() if verdict == "FAILED"] == ["doctor", "eager", "tests"], rows
    assert [part for part, (verdict, _) in rows.items() if verdict == "passed"] == ["step", "profile", "jpegs"]
    assert rows["tests"][1] == "every test was skipped" and rows["doctor"][1] == "no GPU was found"


def test_it_collects_every_test_that_is_marked_gpu(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    from gpu_check import GPU_TESTS, SANITIZED_TESTS

    def collected(*arguments):
        command = sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu", *arguments
        return {
            line for line in subprocess.check_output(command, text=True, cwd=REPOSITORY).splitlines() if "::" in line
        }

    assert collected(*SANITIZED_TESTS) < collected(*GPU_TESTS) == collected()


def test_a_package_that_is_too_old_counts_as_lacking(monkeypatch, tmp_path):
    """PyTorch depends on filelock and Jinja2, so a GPU's machine often has old ones."""
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    import checkout

    assert checkout.environment(checkout.requirements(), None, tmp_path)
    with pytest.raises(checkout.MissingPackagesError, match=r"lacks filelock>=1000\. "):
        checkout.environment(["filelock>=1000", "jinja2>=3.1"], None, tmp_path)


def test_it_runs_from_a_bare_checkout_with_wheels_for_what_is_lacking(simulate, gpu_check, tmp_path):
    """The environment is this one without kilonet and typer."""
    venv.create(tmp_path / "bare")
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "bare"}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "kilonet" not in entry.name and not entry.name.startswith("typer"):
            (packages / entry.name).symlink_to(entry)
    typer = distribution("typer")
    (tmp_path / "wheels").mkdir()
    with zipfile.ZipFile(tmp_path / f"wheels/typer-{typer.version}-py3-none-any.whl", "w") as wheel:
        for file in typer.files:
            if file.parts[0].startswith("typer") and file.suffix != ".pyc":
                wheel.write(file.locate(), file)
    simulate(gpus=1, journal=None)
    python, before = tmp_path / "bare/bin/python", set(packages.iterdir())
    assert "lacks typer" in gpu_check("tests", status=2, python=python)
    only_one = {"PYTEST_ADDOPTS": "-k test_only_fixed_point_is_bitwise_identical_in_any_order"}
    rows = gpu_check("doctor", "tests", options=["--wheels", "wheels"], python=python, **only_one)
    assert rows["tests"] == ("passed", "1 tests") and set(packages.iterdir()) == before
