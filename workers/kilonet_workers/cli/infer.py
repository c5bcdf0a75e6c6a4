"""The commands that run a model on images, labelled or not: predict and embed."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from kilonet.backends.selection import DeviceName
from kilonet.config.recipe import DEFAULT_MICRO_BATCH
from kilonet.errors import InputError
from kilonet.formats.imagenet import with_description
from kilonet.formats.runs import Which
from kilonet.images.decoding import Picture, open_image
from kilonet.model import Model
from kilonet_workers.cli import options
from kilonet_workers.cli.ranks import join_job
from kilonet_workers.cli.terminal import complain, say, say_wrote
from kilonet_workers.distributed.exit_status import BAD_INPUT
from kilonet_workers.evaluation import embedding
from kilonet_workers.evaluation.embedding import EmbeddingRequest, SplitName
from kilonet_workers.evaluation.inference import StoredModel
from kilonet_workers.evaluation.overrides import KEYS_OF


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


def embed(
    model: options.ModelArgument,
    data: Annotated[Path, typer.Option(metavar="PATH", help="A data set, one of its splits, or a folder of images.")],
    out: Annotated[Path, typer.Option(metavar="FILE.npz", help="Gets the arrays features, files, labels and classes.")],
    overrides: Annotated[list[str] | None, options.keys_argument(KEYS_OF["embed"])] = None,
    split: Annotated[
        SplitName | None, typer.Option(case_sensitive=False, help="By default the validation split, if there is one.")
    ] = None,
    weights: options.Weights = None,
    which: options.WhichCheckpoint = Which.LATEST,
    ranks: options.Ranks = None,
    device: options.Device = DeviceName.AUTO,
    workers: options.Workers = None,
    threads: options.Threads = None,
    no_gpu_transforms: options.NoGpuTransforms = False,
    force: options.Force = False,
) -> None:
    """Write each image's features, which are what the model's classifier reads."""
    request = EmbeddingRequest(
        model=StoredModel(model, weights, which),
        data=data,
        out=out,
        split=split,
        overrides=overrides or (),
        device=device,
        workers=workers,
        threads=threads,
        gpu_transforms=not no_gpu_transforms,
        force=force,
    )
    with join_job(ranks) as job:
        images, width = embedding.embed(job, request)
        if job.is_first:
            say_wrote(out, f": {width:,} features of each of {images:,} images")
