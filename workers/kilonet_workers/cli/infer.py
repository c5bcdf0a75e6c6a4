"""The commands that use a trained model: eval, predict and export."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from kilonet.backends.selection import DeviceName
from kilonet.config.recipe import DEFAULT_MICRO_BATCH
from kilonet.errors import InputError
from kilonet.formats import exporting
from kilonet.formats.imagenet import with_description
from kilonet.formats.outputs import Outputs
from kilonet.formats.runs import Which
from kilonet.images.decoding import Picture, open_image
from kilonet.model import Model
from kilonet_workers.cli import options
from kilonet_workers.cli.ranks import join_job
from kilonet_workers.cli.terminal import complain, say, say_wrote
from kilonet_workers.distributed.exit_status import BAD_INPUT
from kilonet_workers.evaluation.scoring import SCORING_KEYS, ScoringRequest, StoredModel, score


def evaluate_model(
    model: options.ModelArgument,
    data: options.Data,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help=f"Recipe keys: {', '.join(SCORING_KEYS)}.")
    ] = None,
    val: options.Val = None,
    weights: options.Weights = None,
    ranks: options.Ranks = None,
    device: options.Device = DeviceName.AUTO,
    workers: options.Workers = None,
    threads: options.Threads = None,
    no_gpu_transforms: options.NoGpuTransforms = False,
    as_json: options.Json = False,
    which: options.WhichCheckpoint = Which.LATEST,
    labels: options.Labels = None,
    predictions: Annotated[
        Path | None,
        typer.Option("--predictions", "--csv", metavar="FILE", help="Write each image's prediction as CSV."),
    ] = None,
    force: options.Force = False,
) -> None:
    """Measure top-1, top-5 and loss on the validation split."""
    request = ScoringRequest(
        model=StoredModel(model, weights, which, labels),
        data=data,
        val=val,
        overrides=overrides or (),
        device=device,
        workers=workers,
        threads=threads,
        gpu_transforms=not no_gpu_transforms,
        predictions_file=predictions,
        force=force,
    )
    with join_job(ranks) as job:
        accuracy, bad_images = score(job, request)
        if job.is_first and as_json:
            options.print_json(accuracy._asdict() | {"bad": bad_images})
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
    loaded, failures = Model(StoredModel(model, weights, which, labels).open(), device), list[str]()
    results = _predictions(loaded, images, top, failures.append)
    if as_json:
        print("[", end="")
        for count, (image, found) in enumerate(results):
            print(", " if count else "", options.as_json({"image": image, "top": found}), sep="", end="")
        print("]")
    else:
        for image, found in results:
            say(image)
            for entry in found:
                say(f"  {entry['probability']:7.2%}  {with_description(str(entry['name']))}")
    if device == DeviceName.AUTO and len(failures) < len(images):
        complain(f"running on {loaded.device}")
    for failure in failures:
        complain(failure)
    raise typer.Exit(BAD_INPUT if failures else 0)


def _predictions(
    model: Model, images: list[str], top: int, fail: Callable[[str], None]
) -> Iterator[tuple[str, list[dict[str, object]]]]:
    """Yields each readable image with its `top` classes, a batch at a time so that memory stays bounded."""

    def pictures(paths: list[str], opened: list[str]) -> Iterator[Picture]:
        for path in paths:
            try:
                picture = open_image(path, model.preprocessing.decoding)
            except InputError as error:
                fail(str(error))
                continue
            opened.append(path)
            yield picture

    for start in range(0, len(images), DEFAULT_MICRO_BATCH):
        opened: list[str] = []
        scores = model.predict(pictures(images[start : start + DEFAULT_MICRO_BATCH], opened))
        for image, row in zip(opened, scores, strict=True):
            best = np.argsort(-row, kind="stable")[:top].tolist()
            yield image, [{"index": i, "name": model.display_names[i], "probability": float(row[i])} for i in best]


def export(
    model: options.ModelArgument,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A .safetensors, .onnx or .weights file.")],
    weights: options.Weights = None,
    which: options.WhichCheckpoint = Which.LATEST,
    labels: options.Labels = None,
    force: options.Force = False,
) -> None:
    """Write a model for PyTorch, for ONNX runtimes, or for Darknet with its cfg."""
    stored = StoredModel(model, weights, which, labels)
    snapshot = stored.open()
    first, *others = exporting.export(out, snapshot, Outputs(stored.files, force=force))
    say_wrote(first, f": {snapshot.description}")
    for path in others:
        say_wrote(path)
