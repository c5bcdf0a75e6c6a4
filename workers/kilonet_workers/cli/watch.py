"""The commands that show recipes, models and runs: recipes, models, status and report."""

from dataclasses import asdict
from itertools import chain, takewhile
from pathlib import Path
from typing import Annotated

import typer

from kilonet.config.catalog import shipped_recipes
from kilonet.errors import InputError, suggestion
from kilonet.formats.outputs import Outputs
from kilonet.host.formatting import printable
from kilonet.models.lookup import parameter_counts
from kilonet_workers.cli import options
from kilonet_workers.cli.terminal import complain, say, say_table, say_wrote
from kilonet_workers.monitoring.ranking import rankings
from kilonet_workers.monitoring.report.page import is_report, report_page
from kilonet_workers.monitoring.status import headings_for, statuses_of
from kilonet_workers.run.directory import RunDirectory, runs_in
from kilonet_workers.run.provenance import read_jobs

Runs = Annotated[
    list[Path], typer.Argument(metavar="RUN...", help="Run directories, or folders of them, such as a sweep's.")
]


def recipes(
    name: Annotated[str | None, typer.Argument(metavar="[RECIPE]", help="Print this one's file.")] = None,
    as_json: options.Json = False,
) -> None:
    """List the recipes that ship with kilonet."""
    shipped = dict(sorted(shipped_recipes().items()))
    if name is not None and name not in shipped:
        raise InputError(f"{name}: no such recipe; {suggestion(name, shipped)}")
    if name is not None:
        shipped = {name: shipped[name]}
    if as_json:
        listed = [{"name": key, "file": str(path), "about": " ".join(_header(path))} for key, path in shipped.items()]
        options.print_json(listed)
    elif name:
        for line in shipped[name].read_text("utf-8").splitlines():
            say(line)
    else:
        say_table([(key, _header(path)[0]) for key, path in shipped.items()], left_columns=2)


def _header(recipe: Path) -> list[str]:
    """The comment lines that a recipe's file opens with, without their #."""
    lines = recipe.read_text("utf-8").splitlines()
    return [line[1:].strip() for line in takewhile(lambda line: line.startswith("#"), lines)]


def models(as_json: options.Json = False) -> None:
    """List the models that ship with kilonet, and their parameters with 1,000 classes."""
    counts = parameter_counts()
    if as_json:
        options.print_json([{"name": name, "parameters": count} for name, count in counts.items()])
    else:
        say_table([("model", "parameters"), *((name, f"{count:,}") for name, count in counts.items())], left_columns=1)


def status(runs: Runs, as_json: options.Json = False) -> None:
    """Show each run's state, progress, speed and best accuracy, and rank the runs. It reads only their directories."""
    directories = _directories(runs)
    if as_json:
        options.print_json(_as_json(directories))
    else:
        show_runs(directories)


def _as_json(runs: list[RunDirectory]) -> list[dict[str, object]]:
    statuses = statuses_of(runs)
    rows = {name: row._asdict() for ranking in rankings(runs, statuses) for row in ranking.rows for name in row.runs}
    return [
        asdict(own) | {"ranking": rows.get(own.run), "jobs": [job.as_json() for job in read_jobs(run)]}
        for run, own in zip(runs, statuses, strict=True)
    ]


def show_runs(runs: list[RunDirectory]) -> None:
    """Prints a line for each run, and then their ranking."""
    statuses = statuses_of(runs)
    headings = headings_for(statuses)
    rows = ([printable(own.cells()[heading]) for heading in headings] for own in statuses)
    say_table([headings, *rows], left_columns=2)
    for ranking in rankings(runs, statuses):
        say()
        lines = [list(map(printable, line)) for line in ranking.table()]
        say_table(lines, left_columns=len(lines[0]))


def report(
    runs: Runs,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("report.html"),
    force: options.Force = False,
) -> None:
    """Write one HTML page that compares the runs and looks inside each. It needs no network."""
    Outputs(force=force).write({out: [report_page(_directories(runs)).encode()]}, is_report)
    say_wrote(out)


def _directories(paths: list[Path]) -> list[RunDirectory]:
    """The runs among the paths and right inside them.

    Other paths, which `runs/*` may match, are skipped, but a missing one is an error.
    """
    expanded = ([path] if RunDirectory(path).is_run() else runs_in(path) or [path] for path in paths)
    runs = list(map(RunDirectory, dict.fromkeys(chain.from_iterable(expanded))))
    found = [run for run in runs if run.is_run()]
    for run in runs:
        if not (found and run.path.exists()):
            run.check_is_run()
    for run in runs:
        if run not in found:
            complain(f"warning: {run.path}: not a run directory")
    return found
