"""kilonet train and kilonet demo."""

from pathlib import Path
from typing import Annotated

import typer

from kilonet.backends.selection import DeviceName
from kilonet_workers import training
from kilonet_workers.cli import options
from kilonet_workers.comm.mpi import INSTALL_HINT
from kilonet_workers.demo import write_demo_data
from kilonet_workers.job import join_job
from kilonet_workers.launch import find_mpiexec, launched_ranks
from kilonet_workers.run_directory import RunDirectory
from kilonet_workers.terminal import say

_DEMO_RANKS = 2

Out = Annotated[Path, typer.Option(metavar="RUN", help="The run directory. If it holds a checkpoint, the run resumes.")]


def train(
    recipe: options.RecipeArgument,
    data: options.Data,
    out: Out,
    overrides: options.Overrides = None,
    ranks: options.Ranks = None,
    device: options.Device = DeviceName.AUTO,
    init: Annotated[Path | None, typer.Option(metavar="MODEL", help="Start from these weights.")] = None,
    stop_after: Annotated[
        int | None, typer.Option(min=1, metavar="STEP", help="Save and exit after this update.")
    ] = None,
    workers: options.Workers = None,
    threads: options.Threads = None,
    norms: Annotated[
        bool, typer.Option("--norms", help="Print each layer's weight norm beside rate x update norm.")
    ] = False,
) -> None:
    """Train a recipe, or resume it."""
    request = training.TrainingRequest(
        recipe, data, out, overrides or (), device, init, stop_after, workers, threads, norms
    )
    with join_job(ranks) as job:
        training.train(job, request)


def demo(ranks: options.Ranks = None, out: Out = Path("runs/demo"), device: options.Device = DeviceName.AUTO) -> None:
    """Draw a small image set and train on it, on two ranks."""
    if ranks is None and launched_ranks() == 1:
        if find_mpiexec():
            ranks = _DEMO_RANKS
        else:
            say(f"No mpiexec was found, so the demo runs as one process. {INSTALL_HINT}.")
    with join_job(ranks) as job:
        job.on_first(RunDirectory(out).latest_checkpoint)
        job.on_first(lambda: write_demo_data(out / "data"))
        training.train(job, training.TrainingRequest("demo", out / "data", out, device=device))
