"""The commands that show recipes, models and runs: recipes, models, status and report."""

from dataclasses import asdict
from itertools import takewhile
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
from kilonet_workers.monitoring.report.page import is_report, report_page
from kilonet_workers.monitoring.status import HEADINGS, statuses_of
from kilonet_workers.run.directory import RunDirectory

Runs = Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run directories.")]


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
    """Show each run's state, progress, speed and best accuracy, from any machine that sees its directory."""
    found = statuses_of(_directories(runs))
    if as_json:
        options.print_json(list(map(asdict, found)))
    else:
        say_table([HEADINGS, *(tuple(map(printable, own.row())) for own in found)], left_columns=2)


def report(
    runs: Runs,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("report.html"),
    force: options.Force = False,
) -> None:
    """Write one HTML page that compares the runs and looks inside each. It needs no network."""
    Outputs(force=force).write({out: [report_page(_directories(runs)).encode()]}, is_report)
    say_wrote(out)


def _directories(paths: list[Path]) -> list[RunDirectory]:
    """The runs among the paths. Others, which `runs/*` may match, are skipped, but a missing path is an error."""
    runs = list(map(RunDirectory, dict.fromkeys(paths)))
    found = [run for run in runs if run.is_run()]
    for run in runs:
        if not (found and run.path.exists()):
            run.check_is_run()
    for run in runs:
        if run not in found:
            complain(f"warning: {run.path}: not a run directory")
    return found
