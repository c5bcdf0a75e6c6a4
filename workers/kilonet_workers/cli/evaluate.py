"""The `eval` command."""

from pathlib import Path
from typing import Annotated

import typer

from kilonet.backends.selection import DeviceName
from kilonet.formats.imagenet import short_name
from kilonet.formats.records import Record
from kilonet.formats.runs import Which
from kilonet_workers.cli import options
from kilonet_workers.cli.ranks import join_job
from kilonet_workers.cli.terminal import say, say_table
from kilonet_workers.evaluation.inference import StoredModel
from kilonet_workers.evaluation.overrides import KEYS_OF
from kilonet_workers.evaluation.scoring import ScoringRequest, score

_MAX_CLASSES_SHOWN = 20
_HEADINGS = {"recall": "recall", "precision": "precision", "f1": "F1", "average_precision": "AP"}


def evaluate_model(
    model: options.ModelArgument,
    data: options.Data,
    overrides: Annotated[list[str] | None, options.keys_argument(KEYS_OF["eval"])] = None,
    val: options.Val = None,
    only_present_classes: Annotated[
        bool, typer.Option("--only-present-classes", help="Choose among the data's classes, as for ImageNet-A and R.")
    ] = False,
    real_labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Score ImageNet's validation images by ReaL's real.json.")
    ] = None,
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
    """Measure accuracy, F1, calibration and each class's results on the validation split."""
    request = ScoringRequest(
        model=StoredModel(model, weights, which, labels),
        data=data,
        val=val,
        real_labels=real_labels,
        only_present_classes=only_present_classes,
        overrides=overrides or (),
        device=device,
        workers=workers,
        threads=threads,
        gpu_transforms=not no_gpu_transforms,
        predictions_file=predictions,
        force=force,
    )
    with join_job(ranks) as job:
        scored = score(job, request)
        if job.is_first and as_json:
            options.print_json(scored.record)
        elif job.is_first:
            say(str(scored.accuracy))
            say(
                f"balanced accuracy {scored.balanced_accuracy:.2f}%  macro-F1 {scored.macro_f1:.2f}%  "
                f"calibration error {scored.calibration_error:.2f}%"
            )
            _show_classes([entry for entry in scored.per_class if entry["images"]])


def _show_classes(entries: list[Record]) -> None:
    say()
    if len(entries) > _MAX_CLASSES_SHOWN:
        say(f"the {_MAX_CLASSES_SHOWN} classes with the lowest recall, of {len(entries):,}; --json gives all")
        entries = sorted(entries, key=lambda entry: (entry["recall"], -entry["images"]))[:_MAX_CLASSES_SHOWN]
    keys = [key for key in _HEADINGS if key in entries[0]]
    rows = [
        [short_name(entry["name"]), f"{entry['images']:,}", *(f"{entry[key]:.2f}%" for key in keys)]
        for entry in entries
    ]
    say_table([["class", "images", *(_HEADINGS[key] for key in keys)], *rows], left_columns=1)
