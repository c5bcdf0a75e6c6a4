"""The parts of the report that put the runs side by side."""

import json
from collections.abc import Sequence

from kilonet.host.formatting import duration
from kilonet_workers.monitoring.report.charts import Curve, chart
from kilonet_workers.monitoring.report.markup import Html, joined, note, table, tag
from kilonet_workers.monitoring.report.runs import Run
from kilonet_workers.monitoring.status import HEADINGS
from kilonet_workers.run.differences import all_keys

_CHARTS = (
    ("Training loss", "train", "loss"),
    ("Validation loss", "val", "loss"),
    ("Top-1, %", "val", "top1"),
    ("Top-5, %", "val", "top5"),
    ("Learning rate", "train", "lr"),
    ("Images/s", "train", "images_per_s"),
)
_PARTS = {"compute": "#0072b2", "data": "#e69f00", "communication": "#cc79a7", "validation": "#009e73", "other": "#999"}


def overview(runs: Sequence[Run]) -> Html:
    return table(HEADINGS, [(run.label, *run.status.row()[1:]) for run in runs], left_columns=2)


def curves(runs: Sequence[Run]) -> Html:
    figures = []
    for title, kind, key in _CHARTS:
        lines = [Curve(run.status.run, run.colour, run.points[kind, key]) for run in runs]
        lines += (Curve(f"{run.status.run}, average", run.colour, run.points[kind, f"ema_{key}"], True) for run in runs)
        figures.append(chart(title, "epoch", lines, from_zero=key in ("lr", "images_per_s")))
    legend = tag("p", [run.label for run in runs], class_="legend")
    dashes = [note("Dashed curves are of the weights' moving average.")] * any(run.recipe.ema_decay for run in runs)
    return joined([legend, tag("div", figures, class_="charts"), dashes])


def recipes(runs: Sequence[Run]) -> Html:
    """Where they differ. A run alone is set against the defaults."""
    recipes, headings = [run.recipe for run in runs], [run.label for run in runs]
    if len(runs) == 1:
        recipes, headings = [*recipes, type(recipes[0])(model="")], [*headings, tag("span", "default")]
    columns = [{"model": recipe.model} | all_keys(recipe) for recipe in recipes]
    rows = [
        (key, *(_shown(own[key]) if key in own else "-" for own in columns))
        for key in dict.fromkeys(key for own in columns for key in own)
        if any(own.get(key) != columns[0].get(key) for own in columns)
    ]
    return table(["key", *headings], rows, left_columns=len(headings) + 1) if rows else note("They are the same.")


def _shown(value: object) -> object:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return tag(
            "details", tag("summary", f"{len(value)} layers"), [tag("div", json.dumps(layer)) for layer in value]
        )
    return value if isinstance(value, str) else json.dumps(value)


def time_spent(runs: Sequence[Run]) -> Html:
    rows = []
    for run in runs:
        seconds = run.seconds
        total = sum(seconds.values()) or 1
        widths = (f"width:{100 * seconds[part] / total:.2f}%;background:{colour}" for part, colour in _PARTS.items())
        bar = tag("div", [tag("i", style=style) for style in widths], class_="bar")
        rows.append(
            (run.label, bar, duration(sum(seconds.values())), *(f"{seconds[part] / total:.0%}" for part in _PARTS))
        )
    headings = [
        joined([tag("i", class_="swatch", style=f"background:{colour}"), part]) for part, colour in _PARTS.items()
    ]
    explanation = "Of the updates that were kept, without starting up. Communication is what compute did not hide."
    return joined([table(["run", "", "total", *headings], rows, left_columns=2), note(explanation)])
