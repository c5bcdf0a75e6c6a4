"""The `export` command."""

from pathlib import Path
from typing import Annotated

import typer

from kilonet.formats import exporting
from kilonet.formats.outputs import Outputs
from kilonet.formats.runs import Which
from kilonet_workers.cli import options
from kilonet_workers.cli.terminal import say_wrote
from kilonet_workers.evaluation.inference import StoredModel


def export(
    model: options.ModelArgument,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A .safetensors, .onnx or .weights file.")],
    outputs: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...", help="What an .onnx file gives: probabilities (the default), logits, features."
        ),
    ] = None,
    weights: options.Weights = None,
    which: options.WhichCheckpoint = Which.LATEST,
    labels: options.Labels = None,
    force: options.Force = False,
) -> None:
    """Write a model for PyTorch, for ONNX runtimes, or for Darknet with its cfg."""
    stored = StoredModel(model, weights, which, labels)
    snapshot = stored.open()
    first, *others = exporting.export(out, snapshot, Outputs(stored.files, force=force), outputs)
    say_wrote(first, f": {snapshot.description}")
    for path in others:
        say_wrote(path)
