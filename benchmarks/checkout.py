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
    """With the command that fetches them."""


def requirements(*extras: str) -> list[str]:
    """kilonet's own, and those of its extras. CuPy is left to the environment, whose CUDA it must match."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text("utf-8"))["project"]
    return [*project["dependencies"], *(own for extra in extras for own in project["optional-dependencies"][extra])]


def environment(needed: list[str], wheels: Path | None, prefix: Path) -> dict[str, str]:
    """The variables for a child. What this environment lacks goes from `wheels` into `prefix`, and nowhere else."""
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
    installed = {_project_name(distribution.name or "") for distribution in distributions()}
    return [requirement for requirement in needed if _project_name(requirement) not in installed]


def _project_name(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def _install_what_is_lacking(needed: list[str], wheels: Path, prefix: Path) -> None:
    """In two steps, as pip would otherwise uninstall a package of the environment's that it replaces."""
    report = _pip_install("--dry-run", "--report", "-", "--find-links", str(wheels), *needed)
    if files := [package["download_info"]["url"] for package in json.loads(report)["install"]]:
        _pip_install("--prefix", str(prefix), "--ignore-installed", "--no-deps", *files)


def _pip_install(*arguments: str) -> str:
    command = sys.executable, "-m", "pip", "install", "--quiet", "--no-index", *arguments
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise MissingPackagesError(f"--wheels: pip failed: {done.stderr.strip().splitlines()[-1]}")
    return done.stdout
