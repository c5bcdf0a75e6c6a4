"""The options that `train`, `resume`, `sweep` and `slurm` share, each declared once in a group."""

import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from kilonet.backends.selection import DeviceName
from kilonet_workers.cli import options
from kilonet_workers.train.request import TrainingRequest


@dataclass(frozen=True)
class Origin:
    """Where a new run's weights come from. `resume` has no use for these."""

    init: Annotated[
        Path | None, typer.Option(metavar="MODEL", help="Fine-tune these weights: any MODEL, or a cfg's .weights.")
    ] = None
    from_: Annotated[
        Path | None,
        typer.Option(
            "--from", metavar="CHECKPOINT", help="Branch from a run or checkpoint: its weights, momentum and step."
        ),
    ] = None


@dataclass(frozen=True)
class Training:
    """The options of a training job, however its ranks are started."""

    val: options.Val = None
    stop_after: Annotated[int | None, typer.Option(min=1, metavar="STEP", help="Save and exit after this step.")] = None
    workers: options.Workers = None
    threads: options.Threads = None
    stage: Annotated[
        str | None,
        typer.Option(metavar="FOLDER|tmp|memory", help="Copy the shards once to each node's disk or memory."),
    ] = None
    stall_limit: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="End the job if a step takes longer; 0 never does. By default 600, or 0 for a lone process.",
        ),
    ] = None
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Also write events to RUN/tensorboard.")] = False
    no_nccl: options.NoNccl = False
    no_gpu_transforms: options.NoGpuTransforms = False
    norms: Annotated[bool, typer.Option("--norms", help="Print each layer's weight norm and update norm.")] = False

    def request(
        self, recipe: str | None, data: Path | None, out: Path, overrides: list[str] | None, origin: Origin
    ) -> TrainingRequest:
        return TrainingRequest(
            recipe=recipe,
            data=data,
            out=out,
            overrides=overrides or (),
            val=self.val,
            init=origin.init,
            parent=origin.from_,
            stop_after=self.stop_after,
            workers=self.workers,
            threads=self.threads,
            stage=self.stage,
            show_norms=self.norms,
            tensorboard=self.tensorboard,
            no_nccl=self.no_nccl,
            gpu_transforms=not self.no_gpu_transforms,
            command=command_line(),
        )


@dataclass(frozen=True)
class Launching:
    """The options of a job that this command starts itself. `slurm` has its own."""

    ranks: options.Ranks = None
    device: options.Device = DeviceName.AUTO
    restarts: Annotated[
        int, typer.Option(min=0, metavar="K", help="Start the ranks again, up to K times, when one dies or stalls.")
    ] = 0
    hostfile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Start the ranks on those of these hosts that answer.")
    ] = None
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check everything and estimate time and disk space. Writes no run.")
    ] = False


def command_line() -> list[str]:
    return ["kilonet", *sys.argv[1:]]


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a dataclass of options as one keyword argument. Typer sees each field as an option."""
    signature = inspect.signature(command)
    annotations = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    groups: dict[str, Any] = {name: kind for name, kind in annotations.items() if is_dataclass(kind)}
    parameters = []
    for name, parameter in signature.parameters.items():
        if name in groups:
            members = inspect.signature(groups[name]).parameters.values()
            parameters += [member.replace(kind=member.KEYWORD_ONLY) for member in members]
        else:
            parameters.append(parameter)

    @wraps(command)
    def expanded(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field.name: arguments.pop(field.name) for field in fields(group)})
        command(**arguments)

    expanded.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def as_arguments(*groups: Launching | Origin | Training) -> Iterator[str]:
    """The command-line words that give the groups' values."""
    for group in groups:
        for field in fields(group):
            flag, value = "--" + field.name.rstrip("_").replace("_", "-"), getattr(group, field.name)
            if value is True:
                yield flag
            elif value != field.default:
                yield from (flag, f"{value:g}" if isinstance(value, float) else str(value))
