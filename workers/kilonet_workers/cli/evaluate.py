"""The `eval` command."""

from pathlib import Path
from typing import Annotated

import typer

from kilonet.backends.selection import DeviceName
from kilonet.formats.runs import Which
from kilonet_workers.cli import options
from kilonet_workers.cli.ranks import join_job
from kilonet_workers.cli.terminal import say
from kilonet_workers.evaluation.inference import StoredModel
from kilonet_workers.evaluation.overrides import KEYS_OF
from kilonet_workers.evaluation.scoring import ScoringRequest, score


def evaluate_model(
    model: options.ModelArgument,
    data: options.Data,
    overrides: Annotated[list[str] | None, options.keys_argument(KEYS_OF["eval"])] = None,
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
            options.print_json(accuracy.record | {"bad": bad_images})
        elif job.is_first:
            say(str(accuracy))
