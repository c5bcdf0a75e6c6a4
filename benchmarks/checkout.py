"""Lets child processes run kilonet from this checkout, in an environment where it was never installed."""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tomllib
from importlib.metadata import distributions
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
SOURCE_ROOTS = [str(REPOSITORY / root) for root in ("trainer", "workers")]


class MissingPackagesError(Exception):
    """Some requirements are not installed. The message has the command that downloads them."""


def requirements(*extras: str) -> list[str]:
    """Returns kilonet's requirements with those extras. CuPy is left to the environment, whose CUDA it must match."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text("utf-8"))["project"]
    return [*project["dependencies"], *(name for extra in extras for name in project["optional-dependencies"][extra])]


def environment(needed: list[str], wheels: Path | None, prefix: Path) -> dict[str, str]:
    """Returns the environment variables for a child process that imports kilonet from this checkout.

    Requirements that this environment lacks are installed from `wheels` into `prefix`, and nowhere else.
    """
    paths = sysconfig.get_paths(vars={"base": prefix, "platbase": prefix})
    if wheels:
        _install_what_is_lacking(needed, wheels, prefix)
    elif missing := _not_installed(needed):
        raise MissingPackagesError(
            f"this environment lacks {', '.join(missing)}. On a machine with a network and the same Python, run "
            f"`pip download -d wheels {shlex.join(missing)}`, and give that folder as --wheels"
        )
    variables = {
        "PYTHONPATH": [*SOURCE_ROOTS, paths["purelib"], paths["platlib"], os.environ.get("PYTHONPATH")],
        "PATH": [paths["scripts"], os.environ.get("PATH")],
        "MPI4PY_LIBMPI": [*map(str, prefix.glob("lib/libmpi.so.*"))][:1] or [os.environ.get("MPI4PY_LIBMPI")],
    }
    joined = {name: os.pathsep.join(filter(None, values)) for name, values in variables.items()}
    return os.environ | {name: value for name, value in joined.items() if value}


def _not_installed(needed: list[str]) -> list[str]:
    """Returns the requirements that are absent, or older than their `>=` bound."""
    installed: dict[str, str] = {}
    for distribution in distributions():
        installed.setdefault(_project_name(distribution.name or ""), distribution.version)
    lacking = []
    for requirement in needed:
        version, oldest = installed.get(_project_name(requirement)), requirement.partition(">=")[2]
        if version is None or _release_numbers(version) < _release_numbers(oldest):
            lacking.append(requirement)
    return lacking


def _release_numbers(version: str) -> tuple[int, ...]:
    """Returns a version's first three numbers, padded with zeros: (4, 7, 0) for "4.7"."""
    numbers = [int(number) for number in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]
    return tuple([*numbers, 0, 0, 0][:3])


def _project_name(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def _install_what_is_lacking(needed: list[str], wheels: Path, prefix: Path) -> None:
    """Resolves first and installs second, as pip would otherwise uninstall the environment's older versions."""
    report = _pip_install("--dry-run", "--report", "-", "--find-links", str(wheels), *needed)
    if files := [package["download_info"]["url"] for package in json.loads(report)["install"]]:
        _pip_install("--prefix", str(prefix), "--ignore-installed", "--no-deps", *files)


def _pip_install(*arguments: str) -> str:
    command = sys.executable, "-m", "pip", "install", "--quiet", "--no-index", *arguments
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise MissingPackagesError(f"--wheels: pip failed: {done.stderr.strip().splitlines()[-1]}")
    return done.stdout
