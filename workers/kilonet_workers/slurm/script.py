"""Writes a batch script: a job's own settings, followed by the lower half of deploy/train.sbatch."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kilonet_workers.comm.mpi import library_version
from kilonet_workers.launch import srun_plugin
from kilonet_workers.slurm.site import Site, seconds_in
from kilonet_workers.slurm.sweep import SweptRun

_HERE = Path(__file__).resolve().parent
# A wheel holds the script beside this file; a checkout keeps it at the top.
_FOLDER = _HERE if (_HERE / "train.sbatch").exists() else _HERE.parents[2] / "deploy"
_DIVIDER = "# ----"
# Slurm's default of one would starve the loader.
_CPUS_A_GPU = 8
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"  # which shellcheck takes for slips


@dataclass(frozen=True)
class BatchJob:
    name: str
    nodes: int
    site: Site
    out: Path
    arguments: Sequence[str]  # of `kilonet train`, without --out
    sweep: Sequence[SweptRun] = ()

    @property
    def cpus_per_rank(self) -> int | None:
        return self.site.cpus_per_rank or (_CPUS_A_GPU if self.site.gpus_per_node else None)


def batch_script(job: BatchJob) -> str:
    directives = (f"#SBATCH {_for_sbatch(option)}" for option in _sbatch_options(job))
    template = (_FOLDER / "train.sbatch").read_text("utf-8")
    return "\n".join(["#!/bin/bash", *directives, "", *_settings(job), "", template[template.index(_DIVIDER) :]])


def for_shell(text: str) -> str:
    """One word of bash that is exactly this text, in printable characters, and that shellcheck accepts."""
    if re.fullmatch(r"[\w./+-]+|--[\w-]+=[\w./+-]+", text, re.ASCII):
        return text
    if text.isprintable() and not text.startswith("~") and set(text).isdisjoint(_CURLY_QUOTES):
        return '"' + re.sub(r'([$`"\\])', r"\\\1", text) + '"'
    return (
        "$'"
        + "".join(chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\x{byte:02x}" for byte in os.fsencode(text))
        + "'"
    )


def _for_sbatch(option: str) -> str:
    """sbatch expands nothing, but splits at spaces, and knows quotes, backslashes and comments."""
    name, equals, value = option.partition("=")
    if re.search(r"""[\s"'\\#]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return name + equals + value


def _sbatch_options(job: BatchJob) -> Iterator[str]:
    site = job.site
    limit_s = seconds_in(site.time or "0")
    warning_s = min(site.warning_s, max(limit_s // 3, 1)) if limit_s else site.warning_s
    values = {
        "job-name": job.name,
        "nodes": job.nodes,
        "ntasks-per-node": site.ranks_per_node or site.gpus_per_node or 1,
        "gpus-per-node": site.gpus_per_node,
        "cpus-per-task": job.cpus_per_rank,
        "time": site.time,
        "partition": site.partition,
        "account": site.account,
        "array": job.sweep and f"0-{len(job.sweep) - 1}",
        "signal": f"B:USR1@{warning_s}",
    }
    yield from (f"--{name}={value}" for name, value in values.items() if value)
    yield from ("--requeue", "--open-mode=append", *site.sbatch)


def _settings(job: BatchJob) -> Iterator[str]:
    site = job.site
    yield f"cd {for_shell(str(Path.cwd()))} || exit 2"
    yield from (f"export {name}={for_shell(str(value))}" for name, value in site.environment.items())
    yield f"modules=({_words(site.modules)})"
    yield f"retries={site.retries}"
    own_override = ""
    if job.sweep:
        yield f"overrides=({_words(run.override for run in job.sweep)})"
        yield f"runs=({_words(str(run.path) for run in job.sweep)})"
        yield "run=${runs[SLURM_ARRAY_TASK_ID]}"
        own_override = ' "${overrides[SLURM_ARRAY_TASK_ID]}"'
    else:
        yield f"run={for_shell(str(job.out))}"
    # Since Slurm 22.05, srun does not take --cpus-per-task over from the job.
    cpus = f" --cpus-per-task={job.cpus_per_rank}" if job.cpus_per_rank else ""
    yield f"launch=(srun --kill-on-bad-exit --mpi={site.mpi or srun_plugin(library_version() or '')}{cpus})"
    command = _words([sys.executable, "-P", "-m", "kilonet_workers", "train", *job.arguments])
    yield f'train=({command}{own_override} --out "$run")'


def _words(texts: Iterable[str]) -> str:
    return " ".join(map(for_shell, texts))
