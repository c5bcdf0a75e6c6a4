"""Arguments and options that several commands take."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from kilonet.backends.selection import device_name
from kilonet.formats.runs import Which
from kilonet_workers.cli.terminal import say

RecipeArgument = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A recipe's or model's name, its file, or a Darknet cfg.")
]
ModelArgument = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A run, a safetensors file, hf:timm/NAME, or a model or cfg with --weights."),
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Recipe keys to change, such as optimizer.lr=0.1.")
]
_DATA_HELP = "The data set as it was downloaded: its folder, its one archive, a dataset.yaml, or Darknet's .data file."
Data = Annotated[Path, typer.Option(metavar="PATH", help=_DATA_HELP)]
DataArgument = Annotated[Path, typer.Argument(metavar="PATH", help=_DATA_HELP)]
MovedData = Annotated[Path | None, typer.Option(metavar="PATH", help="By default where the run found it.")]
Val = Annotated[Path | None, typer.Option(metavar="PATH", help="Take the validation split from here, such as test/.")]
Out = Annotated[Path, typer.Option(metavar="RUN", help="The run directory. If it holds a checkpoint, the run resumes.")]
Weights = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Weights for MODEL: safetensors, or Darknet's for a cfg.")
]
Labels = Annotated[Path | None, typer.Option(metavar="FILE", help="The model's classes: one a line, or a .data file.")]
WhichCheckpoint = Annotated[
    Which,
    typer.Option(
        case_sensitive=False,
        help="Of a run's checkpoints: the newest, the best as `status` shows it, or the newest's EMA.",
    ),
]


def keys_argument(keys: Iterable[str]) -> Any:
    return typer.Argument(metavar="[KEY=VALUE]...", help=f"Recipe keys to change: {', '.join(keys)}.")


def device_option(help_text: str) -> Any:
    return typer.Option(metavar="auto|cuda|cuda:N|cpu|cuda-emu", callback=_checked_device, help=help_text)


def _checked_device(device: str | None) -> str | None:
    return None if device is None else device_name(device)


Device = Annotated[str, device_option("auto takes a GPU if there is one.")]
NoNccl = Annotated[bool, typer.Option("--no-nccl", help="Send the GPUs' gradients through MPI, and not NCCL.")]
NoGpuTransforms = Annotated[
    bool, typer.Option("--no-gpu-transforms", help="Resize and augment the images with Pillow, and not on the GPU.")
]
Ranks = Annotated[
    int | None, typer.Option("-n", "--ranks", min=1, metavar="RANKS", help="Start ranks through mpiexec.")
]
Workers = Annotated[
    int | None, typer.Option(min=0, help="Loader processes for each rank; 0 decodes in the rank itself.")
]
Threads = Annotated[
    int | None, typer.Option(min=1, help="CPU threads for each rank; by default its share of the cores.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace the output file, whatever it is.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]


def as_json(value: object) -> str:
    """The value as strict JSON, in which NaN and infinity become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


def print_json(value: object) -> None:
    say(as_json(value))
