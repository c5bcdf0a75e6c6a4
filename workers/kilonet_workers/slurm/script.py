"""Writes a job's batch script: its #SBATCH lines and settings, followed by the lower half of deploy/train.sbatch."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kilonet_workers.slurm.mpi_setup import MpiSetup
from kilonet_workers.slurm.resources import Allocation
from kilonet_workers.slurm.site import seconds_in
from kilonet_workers.sweep.planning import SweptRun

_HERE = Path(__file__).resolve().parent
# A wheel has train.sbatch beside this file, and a checkout has it in deploy/.
_TEMPLATE_FOLDER = _HERE if (_HERE / "train.sbatch").exists() else _HERE.parents[2] / "deploy"
_DIVIDER = "# ----"
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"  # shellcheck reports these as typing errors


@dataclass(frozen=True)
class BatchJob:
    """Everything that goes into a batch script. With a `sweep` it is a job array, with one task for each run."""

    name: str
    allocation: Allocation
    mem: str | None  # sbatch's --mem
    mpi: MpiSetup
    out: Path
    arguments: Sequence[str]  # of `kilonet train`, without --out
    sweep: Sequence[SweptRun] = ()


def batch_script(job: BatchJob) -> str:
    directives = (f"#SBATCH {_for_sbatch(option)}" for option in _sbatch_options(job))
    template = (_TEMPLATE_FOLDER / "train.sbatch").read_text("utf-8")
    return "\n".join(["#!/bin/bash", *directives, "", *_settings(job), "", template[template.index(_DIVIDER) :]])


def for_shell(text: str) -> str:
    """Quotes text as one word of bash. Unlike `shlex.quote`'s, the result is printable and passes shellcheck."""
    if re.fullmatch(r"[\w./+-]+|--[\w-]+=[\w./+-]+", text, re.ASCII):
        return text
    if text.isprintable() and not text.startswith("~") and set(text).isdisjoint(_CURLY_QUOTES):
        return '"' + re.sub(r'([$`"\\])', r"\\\1", text) + '"'
    escaped = (chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\x{byte:02x}" for byte in os.fsencode(text))
    return f"$'{''.join(escaped)}'"


def _for_sbatch(option: str) -> str:
    """Quotes an #SBATCH option. sbatch expands nothing, but it does act on spaces, quotes, backslashes and #."""
    name, equals, value = option.partition("=")
    if re.search(r"""[\s"'\\#]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return name + equals + value


def _sbatch_options(job: BatchJob) -> Iterator[str]:
    allocation, site = job.allocation, job.allocation.site
    # sbatch takes only one way of asking for GPUs.
    asks_for_gpus = allocation.gpus_per_node and not site.gpus_in_sbatch(allocation.nodes)
    limit_s = seconds_in(site.time or "0")
    # In a short job, the signal to save must not come before most of the time has been used.
    warning_s = min(site.warning_s, max(limit_s // 3, 1)) if limit_s else site.warning_s
    values = {
        "job-name": job.name,
        "nodes": allocation.nodes,
        "ntasks-per-node": allocation.ranks_per_node,
        "gpus-per-node": site.gpus_per_node if asks_for_gpus else None,
        "cpus-per-task": allocation.cpus_per_rank,
        "mem": job.mem,
        "time": site.time,
        "partition": site.partition,
        "account": site.account,
        "array": f"0-{len(job.sweep) - 1}" if job.sweep else None,
        "signal": f"B:USR1@{warning_s}",
    }
    yield from (f"--{name}={value}" for name, value in values.items() if value)
    yield from ("--requeue", "--open-mode=append", *site.sbatch)


def _settings(job: BatchJob) -> Iterator[str]:
    """The lines of bash that set the variables which the lower half of train.sbatch reads."""
    site, cpus = job.allocation.site, job.allocation.cpus_per_rank
    yield f"cd {for_shell(str(Path.cwd()))} || exit 2"
    yield from (f"export {name}={for_shell(value)}" for name, value in (job.mpi.environment | site.environment).items())
    yield f"modules=({_words(site.modules)})"
    yield f"retries={site.retries}"
    task_overrides = ""
    if job.sweep:
        yield f"overrides=({_words(override for run in job.sweep for override in run.point)})"
        yield f"runs=({_words(str(run.path) for run in job.sweep)})"
        yield "run=${runs[SLURM_ARRAY_TASK_ID]}"
        keys = len(job.sweep[0].point)
        task_overrides = f' "${{overrides[@]:{keys} * SLURM_ARRAY_TASK_ID:{keys}}}"'
    else:
        yield f"run={for_shell(str(job.out))}"
    launch = ["srun", "--kill-on-bad-exit", "--export=ALL"]  # srun would inherit the job's --export=NONE
    if job.mpi.plugin:
        launch.append(f"--mpi={job.mpi.plugin}")
    if cpus:
        launch.append(f"--cpus-per-task={cpus}")  # since Slurm 22.05, srun does not inherit this from the job
    yield f"launch=({_words(launch)})"
    command = _words([sys.executable, "-P", "-m", "kilonet_workers", "train", *job.arguments])
    yield f'train=({command}{task_overrides} --out "$run")'


def _words(texts: Iterable[str]) -> str:
    return " ".join(map(for_shell, texts))
