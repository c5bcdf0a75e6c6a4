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
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.terminal import say

_DEMO_RANKS = 2


def train(
    recipe: options.RecipeArgument,
    data: options.Data,
    out: options.Out,
    overrides: options.Overrides = None,
    ranks: options.Ranks = None,
    device: options.Device = DeviceName.AUTO,
    init: options.Init = None,
    stop_after: options.StopAfter = None,
    workers: options.Workers = None,
    threads: options.Threads = None,
    norms: Annotated[
        bool, typer.Option("--norms", help="Print each layer's weight norm beside rate x update norm.")
    ] = False,
    parent: options.Parent = None,
    stall_limit: options.StallLimit = None,
    stage: options.Stage = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check it all and estimate time and disk. Writes no run.")
    ] = False,
    tensorboard: options.Tensorboard = False,
    no_nccl: options.NoNccl = False,
) -> None:
    """Train a recipe, or resume it."""
    request = training.TrainingRequest(
        recipe,
        data,
        out,
        overrides or (),
        device,
        init,
        stop_after,
        workers,
        threads,
        norms,
        parent,
        stall_limit,
        stage,
        dry_run,
        tensorboard,
        no_nccl,
    )
    with join_job(ranks, stops_on_signals=not dry_run) as job:
        status = training.train(job, request)
    raise typer.Exit(status)


def demo(
    ranks: options.Ranks = None, out: options.Out = Path("runs/demo"), device: options.Device = DeviceName.AUTO
) -> None:
    """Draw a small image set and train on it, on two ranks."""
    if ranks is None and launched_ranks() == 1:
        if find_mpiexec():
            ranks = _DEMO_RANKS
        else:
            say(f"No mpiexec was found, so the demo runs as one process. {INSTALL_HINT}.")
    with join_job(ranks, stops_on_signals=True) as job:
        job.on_first(RunDirectory(out).check_usable)
        job.on_first(lambda: write_demo_data(out / "data"))
        status = training.train(job, training.TrainingRequest("demo", out / "data", out, device=device))
    raise typer.Exit(status)
