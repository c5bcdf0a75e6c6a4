"""The commands that use a trained model: eval, predict and export."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from kilonet.backends.selection import DeviceName
from kilonet.errors import InputError
from kilonet.formats import snapshot as snapshots
from kilonet.formats.files import read_class_names
from kilonet.formats.opening import open_snapshot
from kilonet.formats.runs import Which, list_checkpoints
from kilonet.model import Model
from kilonet.replica import Replica
from kilonet_workers.agreement import open_same_validation
from kilonet_workers.cli import options
from kilonet_workers.data.loading.bad_images import BadImages
from kilonet_workers.evaluate import evaluate
from kilonet_workers.job import join_job
from kilonet_workers.terminal import complain, say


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
) -> None:
    """Measure top-1, top-5 and loss on the validation split."""
    with join_job(ranks) as job:
        snapshot = job.on_first(lambda: open_snapshot(model, weights, which=which))
        backend = job.open_backend(device, snapshot.recipe.inference_precision, threads, workers)
        split = open_same_validation(job, data, snapshot.class_names)
        if job.is_first:
            _name_choice(device, backend.description)
            for warning in split.warnings:
                complain(f"warning: {warning}")
        bad = BadImages(lambda problem: complain(f"warning: {problem}; it counts as a miss") if job.is_first else None)
        replica = Replica(snapshot.network, snapshot.recipe, backend)
        replica.load(snapshot.weights)
        batch, image_size = min(snapshot.recipe.micro_batch, len(split)), snapshot.network.preprocessing.image_size
        with job.loader(batch, image_size, backend, workers) as loader:
            accuracy = evaluate(job.comm, replica, loader, split, bad)
        if job.is_first and as_json:
            options.print_json(accuracy._asdict())
        elif job.is_first:
            say(str(accuracy))


def predict(
    model: options.ModelArgument,
    images: Annotated[list[str], typer.Argument(metavar="IMAGE...")],
    weights: options.Weights = None,
    labels: Annotated[Path | None, typer.Option(metavar="FILE", help="Names to show, one class a line.")] = None,
    top: Annotated[int, typer.Option(min=1, metavar="K", help="How many classes to show.")] = 5,
    device: options.Device = DeviceName.AUTO,
    as_json: options.Json = False,
    which: options.WhichCheckpoint = Which.LATEST,
) -> None:
    """Show the likeliest classes of each image."""
    snapshot = open_snapshot(model, weights, which=which)
    names = snapshot.class_names if labels is None else read_class_names(labels)
    if len(names) != snapshot.network.classes:
        raise InputError(f"{labels}: has {len(names)} names, but the model has {snapshot.network.classes} classes")
    loaded = Model(snapshot, device)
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
            say(f"  {entry['probability']:7.2%}  {entry['name']}")


def export(
    model: options.ModelArgument,
    out: Annotated[Path, typer.Argument(metavar="OUT.safetensors")],
    weights: options.Weights = None,
    which: options.WhichCheckpoint = Which.LATEST,
) -> None:
    """Write the weights as float32, with PyTorch's names and layouts."""
    if out.resolve() in list_checkpoints(out.resolve().parent.parent):
        raise InputError(f"{out}: is a run's checkpoint, and would lose its optimiser state; choose another name")
    snapshots.export(out, open_snapshot(model, weights, which=which))
    say(f"wrote {out}")


def _name_choice(device: DeviceName, description: str) -> None:
    if device is DeviceName.AUTO:
        complain(f"running on {description}")
