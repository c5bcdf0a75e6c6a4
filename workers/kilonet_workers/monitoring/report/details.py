"""Works out the report's section about one run: its update-to-weight ratios, per-class accuracy, pictures and jobs."""

import math
from typing import NamedTuple

from kilonet_workers.monitoring.insights import Augmented, Validation
from kilonet_workers.monitoring.report.runs import Run
from kilonet_workers.run.provenance import JobRecord, read_jobs

# The heat map's colours span this many powers of ten on either side of 1e-3.
_DECADES = 2
_MAX_COLUMNS = 50


class HeatCell(NamedTuple):
    step: int
    ratio: float  # NaN if the layer has none at that step
    colour: str


class ClassAccuracy(NamedTuple):
    name: str
    images: int
    top1: float  # from 0 to 1


class RunDetails(NamedTuple):
    """What templates/run.html shows. A part that the run has not recorded yet is empty or None."""

    run: Run
    heat_map: dict[str, list[HeatCell]]  # each layer's update-to-weight ratios, at the same steps for all layers
    validation: Validation | None
    classes: list[ClassAccuracy]  # the least accurate first
    batch: Augmented | None
    jobs: list[JobRecord]


def details_of(run: Run) -> RunDetails:
    validation = run.insights.validation()
    counts = validation.classes if validation else []
    classes = [ClassAccuracy(name, images, correct / images) for name, images, correct in counts]
    classes.sort(key=lambda accuracy: accuracy.top1)
    return RunDetails(run, _heat_map(run), validation, classes, run.insights.batch(), read_jobs(run.directory))


def _heat_map(run: Run) -> dict[str, list[HeatCell]]:
    history = [entry for entry in run.insights.history() if entry.ratios]
    if not history:
        return {}
    # Counted back from the end, so that the latest entry is always shown.
    stride = math.ceil(len(history) / _MAX_COLUMNS)
    shown = history[::-stride][::-1]
    layers = dict.fromkeys(layer for entry in shown for layer in entry.ratios)
    return {layer: [_heat_cell(entry.step, entry.ratios.get(layer, math.nan)) for entry in shown] for layer in layers}


def _heat_cell(step: int, ratio: float) -> HeatCell:
    """Colours a ratio from dark blue, through pale at 1e-3, to dark red. One that is not finite is black."""
    if not 0 <= ratio < math.inf:
        return HeatCell(step, ratio, "#000")
    level = (math.log10(ratio or 1e-30) + 3) / _DECADES
    hue = 15 if level > 0 else 205
    lightness = 94 - 52 * min(abs(level), 1)
    return HeatCell(step, ratio, f"hsl({hue} 80% {lightness:.0f}%)")
