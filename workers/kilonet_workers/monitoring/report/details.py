"""The parts of the report that look inside one run."""

import math

from kilonet_workers.monitoring.insights import Picture, Validation
from kilonet_workers.monitoring.report.markup import Html, joined, note, table, tag
from kilonet_workers.monitoring.report.runs import Run

# The colours span this many powers of ten on either side of 1e-3.
_DECADES = 2
_MOST_COLUMNS = 50


def details(run: Run) -> Html:
    validation, batch = run.insights.validation(), run.insights.batch()
    parts = [tag("h2", run.label), tag("h3", "Update over weight, by layer"), _ratios(run)]
    parts += _validation(validation) if validation else [tag("h3", "Validation"), note("None has been noted yet.")]
    if batch:
        parts += tag("h3", f"Augmented images of step {batch.step:,}"), _gallery(batch.pictures)
    return tag("section", parts)


def _ratios(run: Run) -> Html:
    moments = [moment for moment in run.insights.history() if moment.ratios]
    if not moments:
        return note("None has been noted yet.")
    moments = moments[:: -math.ceil(len(moments) / _MOST_COLUMNS)][::-1]
    rows = []
    for layer in dict.fromkeys(layer for moment in moments for layer in moment.ratios):
        ratios = [moment.ratios.get(layer, math.nan) for moment in moments]
        cells = [
            tag("i", style=f"background:{_heat(ratio)}", title=f"step {moment.step:,}: {ratio:.2g}")
            for moment, ratio in zip(moments, ratios, strict=True)
        ]
        rows.append((layer, tag("div", cells, class_="heat"), f"{ratios[len(ratios) // 2]:.1e}", f"{ratios[-1]:.1e}"))
    steps = f"steps {moments[0].step:,} to {moments[-1].step:,}"
    explanation = "The norm of one update over the weight's. Blue is 1e-5 or less, pale 1e-3, and red 0.1 or more."
    return joined(
        [
            note(explanation),
            table(["layer", steps, f"step {moments[len(moments) // 2].step:,}", "latest"], rows, left_columns=2),
        ]
    )


def _heat(ratio: float) -> str:
    if not 0 <= ratio < math.inf:
        return "#000"
    level = min(max((math.log10(ratio or 1e-30) + 3) / _DECADES, -1), 1)
    return f"hsl({15 if level > 0 else 205} 80% {94 - 52 * abs(level):.0f}%)"


def _validation(found: Validation) -> list[Html]:
    rows = []
    for name, images, hits in sorted(found.classes, key=lambda row: row[2] / row[1]):
        bar = tag("div", tag("i", style=f"width:{100 * hits / images:.1f}%"), class_="bar")
        rows.append((name, bar, f"{hits / images:.1%}", f"{images:,}"))
    by_class = (
        tag("h3", f"Top-1 by class after step {found.step:,}, worst first"),
        table(["class", "", "top-1", "images"], rows, 2),
    )
    pairs = (
        table(["class", "taken for", "images"], found.confusions, 2) if found.confusions else note("There are none.")
    )
    columns = tag("div", *by_class), tag("div", tag("h3", "Most confused pairs"), pairs)
    mistakes = _gallery(found.mistakes) if found.mistakes else note("There are none.")
    return [tag("div", *columns, class_="columns"), tag("h3", "Worst mistakes"), mistakes]


def _gallery(pictures: list[Picture]) -> Html:
    def figure(picture: Picture) -> Html:
        image = tag("img", src=f"data:image/jpeg;base64,{picture.jpeg}", alt=picture.captions[0], title=picture.file)
        return tag("figure", image, tag("figcaption", [tag("div", text, title=text) for text in picture.captions]))

    return tag("div", list(map(figure, pictures)), class_="gallery")
