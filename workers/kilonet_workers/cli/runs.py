"""The commands that act on a run directory: stop and replay."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kilonet_workers.cli import options
from kilonet_workers.cli.ranks import join_job
from kilonet_workers.cli.terminal import say, say_table
from kilonet_workers.distributed.exit_status import FAILED
from kilonet_workers.distributed.launch import refuse_launcher
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.train import replay as replaying

RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")]


def stop(run: RunArgument) -> None:
    """Ask a run's job to save and exit, from any machine that sees its directory."""
    directory = RunDirectory(run)
    directory.check_is_run()
    holder = directory.lease.holder()
    # Even with no live job: a suspended one may wake. A new job drops an old request.
    directory.request_stop()
    if holder:
        say(f"asked {holder.name} to stop {run} after its current update")
    else:
        say(f"no job seems to be training {run} now. One that is waiting in Slurm's queue needs scancel")


def replay(
    run: RunArgument,
    step: Annotated[int, typer.Option("--step", min=1, metavar="STEP", help="The update to redo, counting from 1.")],
    data: options.MovedData = None,
    device: Annotated[str | None, options.device_option("By default the run's.")] = None,
    workers: options.Workers = None,
    threads: options.Threads = None,
    no_gpu_transforms: options.NoGpuTransforms = False,
    as_json: options.Json = False,
) -> None:
    """Redo one update in one process, and show its files, each layer's norms, and the first that is not finite."""
    refuse_launcher("replay")
    with join_job(None) as job:
        found = replaying.replay(job, RunDirectory(run), step, data, device, workers, threads, not no_gpu_transforms)
    if as_json:
        options.print_json(
            {
                "step": found.step,
                "loss": found.loss,
                "lr": found.lr,
                "comparison": found.comparison and asdict(found.comparison),
                "files": [{"file": file, "class": name} for file, name in found.files],
                "layers": [layer._asdict() for layer in found.layers],
                "not_finite": found.fault and found.fault._asdict(),
            }
        )
    else:
        _show(found, step)
    if found.comparison and found.comparison.agreement == "different":
        raise typer.Exit(FAILED)


def _show(found: replaying.Replay, asked_step: int) -> None:
    say_table([("class", "file"), *((name, file) for file, name in found.files)], left_columns=2)
    say()
    rows = [(row.name, row.type, *("-" if norm is None else f"{norm:.4g}" for norm in row[2:])) for row in found.layers]
    say_table([("layer", "type", "activation", "gradient", "weight", "update"), *rows], left_columns=2)
    say()
    if found.step != asked_step:
        say(f"the run diverged before step {asked_step}, so this is step {found.step}")
    say(f"step {found.step}: loss {found.loss:.9g} at lr {found.lr:.4g}")
    if (check := found.comparison) is None or check.step != found.step:
        say(f"the run logged no loss at step {found.step}")
    if check is not None:
        result = {
            "identical": "confirmed, bit for bit",
            "to rounding": f"confirmed to rounding by {check.loss:.9g}",
            "different": f"NOT confirmed: it is now {check.loss:.9g}",
        }[check.agreement]
        say(f"the loss logged at step {check.step}, {check.logged_loss:.9g}, is {result}")
    if found.fault:
        say(f"the first layer that is not finite is {found.fault.layer}, in its {found.fault.what}")
    else:
        say("every layer is finite")
