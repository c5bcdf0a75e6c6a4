"""Puts the page together. It has no script, and loads nothing."""

from collections.abc import Sequence
from datetime import datetime
from itertools import count
from pathlib import Path

from kilonet.formats.outputs import opening_of
from kilonet_workers.monitoring.report import comparison
from kilonet_workers.monitoring.report.charts import colour_of
from kilonet_workers.monitoring.report.details import details
from kilonet_workers.monitoring.report.markup import Html, note, tag
from kilonet_workers.monitoring.report.runs import Run
from kilonet_workers.monitoring.status import statuses_of
from kilonet_workers.run.directory import RunDirectory

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def is_report(path: Path) -> bool:
    return (opening := opening_of(path)).startswith(b"<!doctype html>") and b"<title>kilonet: " in opening


def report_page(directories: Sequence[RunDirectory]) -> str:
    runs = list(map(Run, directories, statuses_of(directories), map(colour_of, count())))
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"kilonet: {', '.join(run.status.run for run in runs)}"),
        tag("style", Html(Path(__file__).with_name("style.css").read_text("utf-8"))),
    ]
    body = [
        tag("h1", "kilonet report"),
        note(f"Made on {datetime.now().astimezone():%Y-%m-%d at %H:%M %Z}"),
        comparison.overview(runs),
    ]
    sections = {
        "Curves": comparison.curves,
        "How the recipes differ": comparison.recipes,
        "Where the time went": comparison.time_spent,
    }
    body += (tag("section", tag("h2", title), part(runs)) for title, part in sections.items())
    return "<!doctype html>" + tag("html", tag("head", head), tag("body", body, list(map(details, runs))), lang="en")
