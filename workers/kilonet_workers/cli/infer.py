"""The commands that use a trained model: eval, predict and export."""

import os
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from kilonet.backends.selection import DeviceName
from kilonet.config.recipe import DEFAULT_MICRO_BATCH
from kilonet.errors import InputError
from kilonet.formats import exporting
from kilonet.formats.imagenet import described
from kilonet.formats.opening import open_snapshot, with_labels
from kilonet.formats.runs import Which, list_checkpoints
from kilonet.formats.snapshot import Snapshot
from kilonet.model import Model
from kilonet.replica import Replica
from kilonet_workers.agreement import open_same_validation
from kilonet_workers.cli import options
from kilonet_workers.data.loading.bad_images import BadImages
from kilonet_workers.evaluate import evaluate
from kilonet_workers.job import join_job
from kilonet_workers.terminal import complain, say
from kilonet_workers.verdicts import Verdicts


def evaluate_model(
    model: options.ModelArgument,
    data: options.Data,
    weights: options.Weights = None,
    ranks: options.Ranks = None,
    device: options.Device = DeviceName.AUTO,
    workers: options.Workers = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
    which: options.WhichCheckpoint = Which.LATEST,
    labels: options.Labels = None,
    predictions: Annotated[
        Path | None,
        typer.Option("--predictions", "--csv", metavar="FILE", help="Write each image's prediction as CSV."),
    ] = None,
) -> None:
    """Measure top-1, top-5 and loss on the validation split."""
    with join_job(ranks) as job:
        job.on_first(lambda: _check_table(predictions) if predictions else None)
        snapshot = job.on_first(lambda: _open(model, weights, which, labels))
        backend = job.open_backend(device, snapshot.recipe.inference_precision, threads, workers)
        split = open_same_validation(job, data, snapshot.class_names)
        if job.is_first:
            _name_choice(device, backend.description)
            for warning in split.warnings:
                complain(f"warning: {warning}")
        bad = BadImages(lambda problem: complain(f"warning: {problem}; it counts as a miss") if job.is_first else None)
        replica = Replica(snapshot.network, snapshot.recipe, backend)
        replica.load(snapshot.weights)
        # A run's own size gives its own bits. A cfg's may be anything from 1 to more than fits.
        batch = snapshot.recipe.micro_batch if snapshot.steps_per_epoch else DEFAULT_MICRO_BATCH
        with job.loader(min(batch, len(split)), snapshot.network.preprocessing.image_bytes, backend, workers) as loader:
            accuracy = evaluate(job.comm, replica, loader, split, bad, verdicts=(verdicts := Verdicts(split)))
        if predictions:
            job.on_first(lambda: verdicts.write_csv(predictions, snapshot.shown_names))
        if job.is_first and as_json:
            options.print_json(accuracy._asdict())
        elif job.is_first:
            say(str(accuracy))


def predict(
    model: options.ModelArgument,
    images: Annotated[list[str], typer.Argument(metavar="IMAGE...")],
    weights: options.Weights = None,
    labels: options.Labels = None,
    top: Annotated[int, typer.Option(min=1, metavar="K", help="How many classes to show.")] = 5,
    device: options.Device = DeviceName.AUTO,
    as_json: options.Json = False,
    which: options.WhichCheckpoint = Which.LATEST,
) -> None:
    """Show the likeliest classes of each image."""
    loaded = Model(_open(model, weights, which, labels), device)
    names = loaded.display_names
    scores = loaded.predict(images)
    _name_choice(device, loaded.device)
    best = np.argsort(-scores, axis=1, kind="stable")[:, :top].tolist()
    tops = [
        [{"index": index, "name": names[index], "probability": float(row[index])} for index in indices]
        for row, indices in zip(scores, best, strict=True)
    ]
    if as_json:
        options.print_json([{"image": image, "top": found} for image, found in zip(images, tops, strict=True)])
        return
    for image, found in zip(images, tops, strict=True):
        say(image)
        for entry in found:
            say(f"  {entry['probability']:7.2%}  {described(str(entry['name']))}")


def export(
    model: options.ModelArgument,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A .safetensors, .onnx or .weights file.")],
    weights: options.Weights = None,
    which: options.WhichCheckpoint = Which.LATEST,
    labels: options.Labels = None,
) -> None:
    """Write a model for PyTorch, for ONNX runtimes, or for Darknet with its cfg."""
    if out.resolve() in list_checkpoints(out.resolve().parent.parent):
        raise InputError(f"{out}: is a run's checkpoint, and would lose its optimiser state; choose another name")
    for path in exporting.export(out, _open(model, weights, which, labels)):
        say(f"wrote {path}")


def _check_table(path: Path) -> None:
    """Before the work, which may be long."""
    if path.is_dir() or not os.access(path.absolute().parent, os.W_OK):
        raise InputError(f"{path}: cannot be written; its folder must exist and be yours to write in")


def _open(model: str, weights: Path | None, which: Which, labels: Path | None) -> Snapshot:
    snapshot = open_snapshot(model, weights, which=which)
    return with_labels(snapshot, labels) if labels else snapshot


def _name_choice(device: str, description: str) -> None:
    if device == DeviceName.AUTO:
        complain(f"running on {description}")
