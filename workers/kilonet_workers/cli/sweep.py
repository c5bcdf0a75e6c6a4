"""kilonet sweep."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from kilonet_workers.cli import options
from kilonet_workers.cli.streams import outlive_readers
from kilonet_workers.cli.terminal import complain, say
from kilonet_workers.cli.training_options import Launching, Origin, Training, as_arguments, with_option_groups
from kilonet_workers.cli.watch import show_runs
from kilonet_workers.distributed.exit_status import FAILED, INTERRUPTED
from kilonet_workers.distributed.launch import Launch, refuse_launcher
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.sweep.planning import plan_sweep
from kilonet_workers.sweep.running import Result, Runner
from kilonet_workers.train.preflight import Preflight


@with_option_groups
def sweep(
    recipe: options.RecipeArgument,
    data: options.Data,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Each run gets a directory in it.")],
    sweep: Annotated[
        list[str], typer.Option(metavar="KEY=A,B", help="A recipe key and its values. Give several for a grid.")
    ],
    overrides: options.Overrides = None,
    *,
    launching: Launching,
    origin: Origin,
    training: Training,
) -> None:
    """Train a run for each combination of values, one after another, and rank them. Repeat it to resume."""
    refuse_launcher("sweep", "srun, and give -n for the ranks of each run")
    Launch(launching.ranks, launching.restarts, launching.hostfile).plan(out)  # refuses what no run could start with
    request = replace(training.request(recipe, data, out, overrides, origin), has_restarts=launching.restarts > 0)
    runs = plan_sweep(request, sweep, Preflight())
    outlive_readers()
    shared = [recipe, "--data", str(data), *as_arguments(launching, origin, training), *request.overrides]
    results = Counter(Runner(shared).train(runs))

    if directories := [directory for run in runs if (directory := RunDirectory(run.path)).is_run()]:
        say()
        show_runs(directories)
    is_interrupted = results[Result.INTERRUPTED] or results[Result.NOT_STARTED]
    if results[Result.DONE] < len(runs):
        counts = ", ".join(f"{results[result]} {result.value}" for result in Result if results[result])
        can_go_on = is_interrupted or results[Result.FAILED]
        complain(f"of the sweep's runs: {counts}" + ("; run the command again to go on" if can_go_on else ""))
    if is_interrupted:
        raise typer.Exit(INTERRUPTED)
    if results[Result.FAILED] or results[Result.DIVERGED]:
        raise typer.Exit(FAILED)
