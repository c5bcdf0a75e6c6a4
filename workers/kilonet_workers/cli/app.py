"""Puts the commands together, and turns errors into exit statuses."""

import bdb
import io
import sys
import warnings
from typing import Annotated

import typer

from kilonet.errors import InputError
from kilonet.host.release import VERSION
from kilonet_workers.cli import bench, data, doctor, evaluate, export, infer, runs, slurm, summary, sweep, train, watch
from kilonet_workers.cli.console import logging_to_console
from kilonet_workers.cli.streams import outlive_readers
from kilonet_workers.cli.terminal import complain, say
from kilonet_workers.distributed.exit_status import FAILED, lines_for, status_for
from kilonet_workers.distributed.supervision import signals

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(train.demo)
app.command()(train.train)
app.command()(train.resume)
app.command()(sweep.sweep)
app.command()(slurm.slurm)
app.command()(watch.recipes)
app.command()(watch.models)
app.command()(watch.status)
app.command()(watch.report)
app.command()(runs.stop)
app.command()(runs.replay)
app.command("eval")(evaluate.evaluate_model)
app.command()(infer.predict)
app.command()(infer.embed)
app.command()(export.export)
app.command()(summary.summary)
app.command()(doctor.doctor)
app.add_typer(data.app, name="data")
app.add_typer(bench.app, name="bench")


def _show_version(asked: bool) -> None:
    if asked:
        say(f"kilonet {VERSION}")
        raise typer.Exit


@app.callback()
def _kilonet(
    context: typer.Context,
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Train ImageNet classifiers on GPUs under MPI, or in one process. Start with `kilonet demo`."""
    if context.invoked_subcommand in ("train", "resume", "demo"):
        outlive_readers()
    else:
        signals.release()  # those three do so once they can answer them


def run() -> None:
    warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with logging_to_console():
            app(prog_name="kilonet")
    except (InputError, OSError, MemoryError) as error:
        complain(*lines_for(error))
        sys.exit(status_for(error))
    except bdb.BdbQuit:
        sys.exit(FAILED)
