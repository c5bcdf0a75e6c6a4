"""The commands that run a model on images, labelled or not: predict and embed."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from kilonet.backends.selection import DeviceName
from kilonet.errors import InputError
from kilonet.formats.imagenet import with_description
from kilonet.formats.outputs import Outputs
from kilonet.formats.runs import Which
from kilonet_workers.cli import options
from kilonet_workers.cli.ranks import join_job
from kilonet_workers.cli.terminal import complain, say, say_wrote
from kilonet_workers.distributed.exit_status import BAD_INPUT
from kilonet_workers.evaluation import embedding
from kilonet_workers.evaluation.classifying import Classified, classify, find_images
from kilonet_workers.evaluation.embedding import EmbeddingRequest, SplitName
from kilonet_workers.evaluation.inference import Inference, InferenceRequest, StoredModel
from kilonet_workers.evaluation.overrides import KEYS_OF
from kilonet_workers.evaluation.tables import is_table_of_classes, table_of_classes

_IMAGES_HELP = f"Image files and folders of them, and recipe keys to change: {', '.join(KEYS_OF['predict'])}."


def predict(
    model: options.ModelArgument,
    arguments: Annotated[list[str], typer.Argument(metavar="IMAGE|FOLDER... [KEY=VALUE]...", help=_IMAGES_HELP)],
    weights: options.Weights = None,
    labels: options.Labels = None,
    top: Annotated[int, typer.Option(min=1, metavar="K", help="How many classes to give.")] = 5,
    csv_file: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Write a row for each image, and print none.")
    ] = None,
    as_json: options.Json = False,
    which: options.WhichCheckpoint = Which.LATEST,
    ranks: options.Ranks = None,
    device: options.Device = DeviceName.AUTO,
    workers: options.Workers = None,
    threads: options.Threads = None,
    no_gpu_transforms: options.NoGpuTransforms = False,
    force: options.Force = False,
) -> None:
    """Show the likeliest classes of each image."""
    paths, overrides = _paths_and_overrides(arguments)
    if csv_file and as_json:
        raise InputError("--csv and --json both say how to give the results; give one")
    request = InferenceRequest(
        model=StoredModel(model, weights, which, labels),
        overrides=overrides,
        device=device,
        workers=workers,
        threads=threads,
        gpu_transforms=not no_gpu_transforms,
    )
    outputs = Outputs([*request.model.files, *map(Path, paths)], force=force)
    with join_job(ranks) as job, ExitStack() as cleanup:
        if csv_file:  # before the work, which may be long
            job.on_first(lambda: outputs.check(csv_file, is_table_of_classes))
        inference = Inference(job, request, "predict")
        names, images = inference.snapshot.shown_names, job.on_first(lambda: find_images(paths, cleanup))
        top, kept, problems = min(top, len(names)), list[Classified](), list[str]()
        for result in classify(job, inference, images, top, "predicting" if csv_file or as_json else None):
            problems += [result.problem] if result.problem else []
            if job.is_first and (csv_file or as_json):
                kept.append(result)
            elif job.is_first and not result.problem:
                _show(result, names)
        if len(problems) < len(images):
            inference.log_device()
        if csv_file:
            job.on_first(lambda: outputs.write({csv_file: table_of_classes(kept, names, top)}, is_table_of_classes))
        if job.is_first:
            if csv_file:
                say_wrote(csv_file, f": {len(images):,} images")
            elif as_json:
                options.print_json([_as_record(result, names) for result in kept if not result.problem])
            for problem in problems:
                complain(problem)
        job.comm.allgather(None)  # some launchers kill the job at the first exit, so all is written before any
    raise typer.Exit(BAD_INPUT if problems else 0)


def _paths_and_overrides(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """An argument of the form KEY=VALUE is an override, unless a file has that name."""
    overrides = [word for word in arguments if re.match(r"[\w.]+=", word) and not Path(word).exists()]
    if not (paths := [word for word in arguments if word not in overrides]):
        raise InputError(f"{overrides[0]}: no such file or folder; name an image to classify, or a folder of them")
    return paths, overrides


def _show(result: Classified, names: Sequence[str]) -> None:
    say(result.image)
    for index, probability in zip(result.classes, result.probabilities, strict=True):
        say(f"  {probability:7.2%}  {with_description(names[index])}")


def _as_record(result: Classified, names: Sequence[str]) -> dict[str, object]:
    pairs = zip(result.classes, result.probabilities, strict=True)
    top = [{"index": index, "name": names[index], "probability": probability} for index, probability in pairs]
    return {"image": result.image, "top": top}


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
