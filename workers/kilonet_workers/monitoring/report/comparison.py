"""Works out the parts of the report that put the runs side by side: the summary, branches, curves and recipes."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from kilonet_workers.monitoring.report.charts import Chart, Curve, lay_out_chart
from kilonet_workers.monitoring.report.runs import Run
from kilonet_workers.monitoring.status import headings_for

TIME_COLOURS = {
    "compute": "#0072b2",
    "data": "#e69f00",
    "communication": "#cc79a7",
    "validation": "#009e73",
    "other": "#999",
}


class _Metric(NamedTuple):
    """A chart's title, and the `kind` and key of its values in metrics.jsonl."""

    title: str
    kind: str
    key: str
    from_zero: bool = False
    val_set: str = ""  # its name and a slash, for one of the recipe's `val_sets`


_METRICS = (
    _Metric("Training loss", "train", "loss"),
    _Metric("Validation loss", "val", "loss"),
    _Metric("Validation mAP, %", "val", "map"),
    _Metric("Validation top-1, %", "val", "top1"),
    _Metric("Validation top-5, %", "val", "top5"),
    _Metric("Learning rate", "train", "lr", from_zero=True),
    _Metric("Throughput, images/s", "train", "images_per_s", from_zero=True),
)


class Branch(NamedTuple):
    """A run that took over another run's weights, optimiser state and position in the schedule."""

    run: Run
    parent: str | None  # a run directory or a checkpoint; run directories before version 3 do not name it
    step: int  # in the branch's own updates, which differ from the parent's if the batch size or the data changed
    epochs: float | None


def summary_headings(runs: Sequence[Run]) -> list[str]:
    """The headings of the summary's numeric columns, which are keys of `Run.summary`."""
    headings = [
        heading for heading in headings_for([run.status for run in runs]) if heading not in ("run", "state", "")
    ]
    if not any(run.has_top5 for run in runs):
        headings.remove("top-5")
    return headings


def branches(runs: Sequence[Run]) -> list[Branch]:
    """Describes each of the runs that was branched from another, with `--from` or `resume --out`."""
    names = {str(run.directory.path.absolute()): run.name for run in runs}
    found = []
    for run in runs:
        step, steps_per_epoch = run.info.first_step, run.header.steps_per_epoch
        parent = run.info.began.parent if run.info.began else None
        if parent or step:
            # A parent that is in this report goes by the name that it has here.
            parent_name = names.get(parent, parent) if parent else None
            found.append(Branch(run, parent_name, step, step / steps_per_epoch if steps_per_epoch else None))
    return found


def charts(runs: Sequence[Run]) -> list[Chart]:
    """One chart for each metric, with a curve for each run and a dashed one for its EMA weights."""
    found = []
    for title, kind, key, from_zero, val_set in [*_METRICS, *_metrics_of_val_sets(runs)]:
        plotted = [run for run in runs if {"top5": run.has_top5, "map": run.recipe.multi_label}.get(key, True)]
        curves = [Curve(run.name, run.colour, run.points[kind, val_set + key]) for run in plotted]
        curves += [
            Curve(f"{run.name}, EMA", run.colour, run.points[kind, f"{val_set}ema_{key}"], is_dashed=True)
            for run in plotted
        ]
        if curves:
            found.append(lay_out_chart(title, curves, from_zero=from_zero))
    return found


def _metrics_of_val_sets(runs: Sequence[Run]) -> list[_Metric]:
    """The score on each further validation set that a run's records have, even if its recipe no longer names it."""
    metrics = []
    for run in runs:
        score, shown = ("map", "mAP") if run.recipe.multi_label else ("top1", "top-1")
        names = (key.removesuffix(f"/{score}") for _, key in run.points if key.endswith(f"/{score}"))
        metrics += [_Metric(f"{name}: {shown}, %", "val", score, val_set=f"{name}/") for name in names]
    return list(dict.fromkeys(metrics))


def recipe_rows(runs: Sequence[Run]) -> dict[str, list[str | list[str]]]:
    """Each run's value of every recipe key on which the runs differ. A single run is compared with the defaults.

    A value is its text, or for a model that is a list of layers, one text for each layer.
    """
    recipes = [run.recipe for run in runs]
    if len(recipes) == 1:
        recipes.append(type(recipes[0])(model=""))
    columns = [recipe.active_keys() for recipe in recipes]
    rows = {}
    for key in dict.fromkeys(key for column in columns for key in column):
        if any(column.get(key) != columns[0].get(key) for column in columns):
            rows[key] = [_format_value(column[key]) if key in column else "-" for column in columns]
    return rows


def _format_value(value: object) -> str | list[str]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [json.dumps(layer) for layer in value]
    return value if isinstance(value, str) else json.dumps(value)
