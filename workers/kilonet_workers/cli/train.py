"""kilonet train and kilonet demo."""

from pathlib import Path
from typing import Annotated

import typer

from kilonet.backends.selection import DeviceName
from kilonet_workers.cli import options
from kilonet_workers.cli.terminal import say
from kilonet_workers.data.preparing.demo import check_demo_folder, write_demo_data
from kilonet_workers.distributed.comm.mpi import INSTALL_HINT
from kilonet_workers.distributed.job import join_job
from kilonet_workers.distributed.launch import Launch, find_mpiexec, is_alone, start_ranks
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.train import setup

_DEMO_RANKS = 2


def train(
    recipe: options.RecipeArgument,
    data: options.Data,
    out: options.Out,
    overrides: options.Overrides = None,
    val: options.Val = None,
    ranks: options.Ranks = None,
    device: options.Device = DeviceName.AUTO,
    init: options.Init = None,
    stop_after: options.StopAfter = None,
    workers: options.Workers = None,
    threads: options.Threads = None,
    norms: options.Norms = False,
    parent: options.Parent = None,
    stall_limit: options.StallLimit = None,
    stage: options.Stage = None,
    dry_run: options.DryRun = False,
    tensorboard: options.Tensorboard = False,
    no_nccl: options.NoNccl = False,
    restarts: options.Restarts = 0,
    hostfile: options.Hostfile = None,
) -> None:
    """Train a recipe, or resume it."""
    request = setup.TrainingRequest(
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
        restarts > 0,
        stage,
        dry_run,
        tensorboard,
        no_nccl,
        val,
    )
    _run(request, Launch(ranks, restarts, hostfile, stall_limit))


def resume(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run directory; with --out, also one of its checkpoints.")
    ],
    overrides: options.Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="NEW", help="Branch into this run, with the keys changed.")
    ] = None,
    data: options.MovedData = None,
    val: options.Val = None,
    ranks: options.Ranks = None,
    device: options.Device = DeviceName.AUTO,
    stop_after: options.StopAfter = None,
    workers: options.Workers = None,
    threads: options.Threads = None,
    norms: options.Norms = False,
    stall_limit: options.StallLimit = None,
    stage: options.Stage = None,
    dry_run: options.DryRun = False,
    tensorboard: options.Tensorboard = False,
    no_nccl: options.NoNccl = False,
    restarts: options.Restarts = 0,
    hostfile: options.Hostfile = None,
) -> None:
    """Go on with a run's stored recipe and data, or branch from it."""
    request = setup.TrainingRequest(
        recipe=None,
        data=data,
        out=out or run,
        overrides=overrides or (),
        device=device,
        stop_after=stop_after,
        workers=workers,
        threads=threads,
        show_norms=norms,
        parent=run if out else None,
        has_restarts=restarts > 0,
        stage=stage,
        is_dry_run=dry_run,
        tensorboard=tensorboard,
        no_nccl=no_nccl,
        val=val,
    )
    _run(request, Launch(ranks, restarts, hostfile, stall_limit))


def _run(request: setup.TrainingRequest, launch: Launch) -> None:
    run = None if request.is_dry_run else request.out
    start_ranks(launch, run, stops_on_signals=not request.is_dry_run)
    with join_job(None, stops_on_signals=not request.is_dry_run, stall_limit_s=launch.own_stall_limit_s) as job:
        status = setup.train(job, request)
    raise typer.Exit(status)


def demo(
    ranks: options.Ranks = None, out: options.Out = Path("runs/demo"), device: options.Device = DeviceName.AUTO
) -> None:
    """Draw a small image set and train on it, on two ranks."""
    if ranks is None and is_alone():
        if find_mpiexec():
            ranks = _DEMO_RANKS
        else:
            say(f"No mpiexec was found, so the demo runs as one process. {INSTALL_HINT}.")
    with join_job(ranks, stops_on_signals=True, stall_limit_s=Launch().own_stall_limit_s) as job:
        job.on_first(RunDirectory(out).check_usable)
        job.on_first(RunDirectory(out).check_free)
        job.on_first(lambda: check_demo_folder(out))
        job.on_first(lambda: write_demo_data(out / "data"))
        status = setup.train(job, setup.TrainingRequest("demo", out / "data", out, device=device))
    raise typer.Exit(status)
