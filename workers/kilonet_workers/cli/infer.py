"""The commands that use a trained model: eval, predict and export."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from kilonet.backends.selection import DeviceName
from kilonet.config.documents import Document
from kilonet.config.recipe import DEFAULT_MICRO_BATCH, Recipe
from kilonet.config.sources import COMMAND_LINE, from_command_line, split_override
from kilonet.errors import InputError, suggestion
from kilonet.formats import exporting
from kilonet.formats.imagenet import described
from kilonet.formats.opening import open_snapshot, with_labels
from kilonet.formats.outputs import Outputs
from kilonet.formats.runs import Which
from kilonet.formats.snapshot import Snapshot
from kilonet.images.decoding import Picture, open_image
from kilonet.model import Model
from kilonet.runtime.replica import Replica
from kilonet_workers.cli import options
from kilonet_workers.cli.terminal import complain, say, say_wrote
from kilonet_workers.data.discovery import open_validation
from kilonet_workers.data.holdout import Trained
from kilonet_workers.data.loading.bad_images import BadImages
from kilonet_workers.data.loading.starting import open_loader
from kilonet_workers.data.split import Split
from kilonet_workers.distributed.exit_status import BAD_INPUT
from kilonet_workers.distributed.job import join_job
from kilonet_workers.evaluation.metrics import evaluate
from kilonet_workers.evaluation.predictions import SplitPredictions, is_table_of_predictions
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.run.same_inputs import open_same_validation

_SCORING_KEYS = ("holdout", "max_bad_share", "decoding")


def evaluate_model(
    model: options.ModelArgument,
    data: options.Data,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help=f"Recipe keys: {', '.join(_SCORING_KEYS)}.")
    ] = None,
    val: options.Val = None,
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
    force: options.Force = False,
) -> None:
    """Measure top-1, top-5 and loss on the validation split."""
    with join_job(ranks) as job:
        stored = job.on_first(lambda: _open(model, weights, which, labels, matches_data=True))
        snapshot, holdout = job.on_first(lambda: _with_keys(stored, overrides or ()))
        backend = job.open_backend(device, snapshot.recipe.inference_precision, threads, workers)
        # Numbers that a run learnt from its data, or that the user lists, are real names.
        is_order_known = bool(labels or snapshot.steps_per_epoch)
        run, names = Trained.of(stored), snapshot.class_names
        split = open_same_validation(
            job, data, lambda: open_validation(data, names, run, holdout, val=val, is_order_known=is_order_known)
        )
        job.on_first(lambda: _check_holdout_found(Path(model), run, data, split) if holdout is None else None)
        outputs = Outputs([Path(model), weights, labels, data, val, Path(split.source)], force=force)
        if predictions:  # before the work, which may be long
            job.on_first(lambda: outputs.check(predictions, is_table_of_predictions))
        if job.is_first:
            _name_choice(device, backend.description)
            if split.is_held_out:
                complain(f"scoring the {len(split):,} held-out images of {split.source}; holdout=0 scores all")
            for warning in split.warnings:
                complain(f"warning: {warning}")
        bad = BadImages(lambda problem: complain(f"warning: {problem}; it counts as a miss") if job.is_first else None)
        replica = Replica(snapshot.network, snapshot.recipe, backend)
        replica.load(snapshot.weights)
        # A run's own size gives its own bits. A cfg's may be anything from 1 to more than fits.
        batch = snapshot.recipe.micro_batch if snapshot.steps_per_epoch else DEFAULT_MICRO_BATCH
        with open_loader(
            job, min(batch, len(split)), snapshot.network.preprocessing.image_bytes, backend, workers
        ) as loader:
            accuracy = evaluate(
                job.comm, replica, loader, split, bad, predictions=(per_image := SplitPredictions(split))
            )
        if predictions:
            job.on_first(
                lambda: outputs.write({predictions: [per_image.as_csv(snapshot.shown_names)]}, is_table_of_predictions)
            )
        if job.is_first and as_json:
            options.print_json(accuracy._asdict() | {"bad": len(bad.known)})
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
    loaded, failures = Model(_open(model, weights, which, labels), device), list[str]()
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
                say(f"  {entry['probability']:7.2%}  {described(str(entry['name']))}")
    if len(failures) < len(images):
        _name_choice(device, loaded.device)
    for failure in failures:
        complain(failure)
    raise typer.Exit(BAD_INPUT if failures else 0)


def _predictions(
    model: Model, images: list[str], top: int, fail: Callable[[str], None]
) -> Iterator[tuple[str, list[dict[str, object]]]]:
    """A batch at a time, so that memory does not grow with the number of images."""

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
    snapshot = _open(model, weights, which, labels)
    first, *others = exporting.export(out, snapshot, Outputs([Path(model), weights, labels], force=force))
    say_wrote(first, f": {snapshot.standing}")
    for path in others:
        say_wrote(path)


def _open(
    model: str, weights: Path | None, which: Which, labels: Path | None, *, matches_data: bool = False
) -> Snapshot:
    snapshot = open_snapshot(model, weights, which=which)
    return with_labels(snapshot, labels, matches_data=matches_data) if labels else snapshot


def _with_keys(snapshot: Snapshot, overrides: Sequence[str]) -> tuple[Snapshot, float | None]:
    """Also gives the holdout, if the user did."""
    typed = from_command_line(map(split_override, overrides))
    for key in typed.keys.keys() - _SCORING_KEYS:
        raise InputError(f"{key}: is not a key that eval takes; {suggestion(key, _SCORING_KEYS)}")
    checked = Document(COMMAND_LINE, None).check(Recipe, {"model": ""} | typed.keys)
    recipe = snapshot.recipe.model_copy(update={key: getattr(checked, key) for key in typed.keys})
    images = replace(snapshot.network.preprocessing, decoding=recipe.decoding)
    changed = replace(snapshot, recipe=recipe, network=replace(snapshot.network, preprocessing=images))
    return changed, checked.holdout if "holdout" in typed.keys else None


def _check_holdout_found(model: Path, run: Trained | None, data: Path, split: Split) -> None:
    """On the run's own folder, a score of every image would be mostly of those that it trained on."""
    directory = RunDirectory(model if model.is_dir() else model.parent.parent)
    recorded = run and run.holdout and not split.is_held_out and directory.is_run() and directory.marker().data
    if recorded and Path(recorded).resolve() == data.resolve() == Path(split.reading.top).resolve():
        raise InputError(
            f"{data}: has changed so that there is no telling which images {model} held out. Put it back as it was, "
            "or give holdout=0 to score all, with those that the run trained on"
        )


def _name_choice(device: str, description: str) -> None:
    if device == DeviceName.AUTO:
        complain(f"running on {description}")
