"""Renders the report as one self-contained HTML page, which has no script and loads nothing."""

from collections.abc import Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from kilonet.formats.outputs import first_bytes
from kilonet.host.formatting import duration, printable
from kilonet_workers.monitoring.ranking import rankings
from kilonet_workers.monitoring.report import comparison
from kilonet_workers.monitoring.report.charts import colour_of
from kilonet_workers.monitoring.report.details import details_of
from kilonet_workers.monitoring.report.runs import Run
from kilonet_workers.monitoring.status import statuses_of
from kilonet_workers.run.directory import RunDirectory

if TYPE_CHECKING:
    from jinja2 import Template


def is_report(path: Path) -> bool:
    """Whether the file is a report of this or an earlier release, which a new report may overwrite."""
    opening = first_bytes(path)
    return opening.startswith(b"<!doctype html>") and b"<title>kilonet: " in opening


def report_page(directories: Sequence[RunDirectory]) -> str:
    """The HTML of a page that compares the runs, and then has a section about each of them."""
    statuses = statuses_of(directories)
    runs = [Run(directory, statuses[index], colour_of(index)) for index, directory in enumerate(directories)]
    return _page_template().render(
        made_at=datetime.now().astimezone(),
        runs=runs,
        summary_headings=comparison.summary_headings(runs),
        rankings=rankings(directories, statuses),
        branches=comparison.branches(runs),
        charts=comparison.charts(runs),
        recipe_rows=comparison.recipe_rows(runs),
        time_colours=comparison.TIME_COLOURS,
        details=map(details_of, runs),
    )


@cache
def _page_template() -> "Template":
    import jinja2  # here, so that the other commands do not pay for it when they start

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=_spell_out_control_characters,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # For example, {{ step | formatted(",") }} is Python's f"{step:,}".
    environment.filters.update(formatted=format, duration=duration)
    return environment.get_template("page.html")


def _spell_out_control_characters(value: object) -> object:
    """Jinja calls this on the value of every {{ expression }} before escaping it. A macro's HTML is left alone."""
    return value if hasattr(value, "__html__") else printable(str(value))
