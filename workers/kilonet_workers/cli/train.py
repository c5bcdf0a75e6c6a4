"""kilonet train, resume and demo."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from kilonet.backends.selection import DeviceName
from kilonet_workers.cli import options
from kilonet_workers.cli.ranks import join_job, start_ranks
from kilonet_workers.cli.terminal import say
from kilonet_workers.cli.training_options import Launching, Origin, Training, command_line, with_option_groups
from kilonet_workers.data.preparing.demo import check_demo_folder, write_demo_data
from kilonet_workers.distributed.comm.mpi import INSTALL_HINT
from kilonet_workers.distributed.exit_status import INTERRUPTED
from kilonet_workers.distributed.launch import Launch, find_mpiexec, is_alone
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.run.provenance import continues_own_checkpoint
from kilonet_workers.train import setup
from kilonet_workers.train.request import TrainingRequest

_DEMO_RANKS = 2


@with_option_groups
def train(
    recipe: options.RecipeArgument,
    data: options.Data,
    out: options.Out,
    overrides: options.Overrides = None,
    *,
    launching: Launching,
    origin: Origin,
    training: Training,
) -> None:
    """Train a recipe, or resume it."""
    _run(training.request(recipe, data, out, overrides, origin), launching, training.stall_limit)


@with_option_groups
def resume(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run directory; with --out, also one of its checkpoints.")
    ],
    overrides: options.Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="NEW", help="Branch into this run, with the keys changed.")
    ] = None,
    data: options.MovedData = None,
    *,
    launching: Launching,
    training: Training,
) -> None:
    """Continue a run with its stored recipe and data, or branch from it."""
    origin = Origin(from_=run if out else None)
    _run(training.request(None, data, out or run, overrides, origin), launching, training.stall_limit)


def demo(
    ranks: options.Ranks = None, out: options.Out = Path("runs/demo"), device: options.Device = DeviceName.AUTO
) -> None:
    """Draw a small image set and train on it, on two ranks."""
    if ranks is None and is_alone():
        if find_mpiexec():
            ranks = _DEMO_RANKS
        else:
            say(f"No mpiexec was found, so the demo runs as one process. {INSTALL_HINT}.")
    with join_job(ranks, stops_on_signals=True, stall_limit_s=Launch().rank_stall_limit_s) as job:
        job.on_first(RunDirectory(out).check_usable)
        job.on_first(RunDirectory(out).check_free)
        job.on_first(lambda: check_demo_folder(out))
        job.on_first(lambda: write_demo_data(out / "data"))
        request = TrainingRequest(recipe="demo", data=out / "data", out=out, device=device, command=command_line())
        outcome = setup.train(job, request)
    _exit(outcome)


def _run(request: TrainingRequest, launching: Launching, stall_limit_s: float | None) -> None:
    request = replace(
        request, device=launching.device, has_restarts=launching.restarts > 0, is_dry_run=launching.dry_run
    )
    launch = Launch(launching.ranks, launching.restarts, launching.hostfile, stall_limit_s)
    writes_run = not request.is_dry_run
    start_ranks(launch, request.out if writes_run else None, stops_on_signals=writes_run)
    with join_job(None, stops_on_signals=writes_run, stall_limit_s=launch.rank_stall_limit_s) as job:
        if job.on_first(lambda: continues_own_checkpoint(RunDirectory(request.out), request.command)):
            request = request.as_requeued()
        outcome = setup.train(job, request)
    _exit(outcome)


def _exit(outcome: setup.Outcome) -> NoReturn:
    raise typer.Exit(INTERRUPTED if outcome.was_interrupted else 0)
