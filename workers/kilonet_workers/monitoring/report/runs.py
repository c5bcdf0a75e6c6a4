"""Reads what the report needs from one run directory, in memory that does not grow with the run's length."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property

from kilonet.config.documents import read_document
from kilonet.config.recipe import Recipe
from kilonet.config.resolving import Resolution
from kilonet.config.sources import from_file
from kilonet.formats.records import Record, read_records
from kilonet.graph.ops import TOP_K
from kilonet_workers.monitoring.insights import Insights
from kilonet_workers.monitoring.report.charts import Points
from kilonet_workers.monitoring.status import Status, read_run_header
from kilonet_workers.run.directory import RunDirectory

# A key may also start with the name of one of `val_sets` and a slash, and then with "ema_".
_PLOTTED_KEYS = ("loss", "top1", "top5", "map", "lr", "images_per_s")
_TIMED_PHASES = ("compute", "data", "communication")


class Run:
    """One run of the report. Its metrics.jsonl is read once, into downsampled curves and totals of time."""

    def __init__(self, directory: RunDirectory, status: Status, colour: str) -> None:
        self.directory, self.status, self.colour = directory, status, colour
        self.name = status.run
        self.info = directory.info()
        self.header = read_run_header(directory)
        self.insights = Insights(directory)
        # The cells of its row in `kilonet status`, by heading.
        shown = status if self.has_top5 else replace(status, best_top5=None)
        self.summary = shown.cells()
        # Its curves, by a record's kind and key, such as ("val", "top1").
        self.points = defaultdict[tuple[str, str], Points](Points)
        # The time that it has spent, by phase.
        self.seconds = dict.fromkeys([*_TIMED_PHASES, "other"], 0.0)
        self.seconds["validation"] = sum(entry.validation_s for entry in self.insights.history())
        self._read_metrics()

    @property
    def has_top5(self) -> bool:
        """Whether top-5 accuracy means anything for this run. With five classes or fewer it is always 100%."""
        return self.header.classes is None or self.header.classes > TOP_K

    @cached_property
    def recipe(self) -> Recipe:
        """The recipe in the run's checkpoints, or in its config.yaml if none can be read."""
        if self.header.recipe:
            return self.header.recipe
        path = self.directory.path / "config.yaml"
        document = read_document(path)
        if not isinstance(document.content, dict):
            raise document.error((), "is not a recipe")
        return Resolution(str(path), from_file(document, path)).recipe

    def _read_metrics(self) -> None:
        previous_step = self.info.first_step
        for _, record in read_records(self.directory.path):
            self._add_points(record)
            if record.get("kind") == "train":
                self._add_time(record, updates=record["step"] - previous_step)
                previous_step = record["step"]

    def _add_points(self, record: Record) -> None:
        # The x axis is in epochs, so that runs with different batch sizes line up.
        steps_per_epoch = self.header.steps_per_epoch
        epoch = record["step"] / steps_per_epoch if steps_per_epoch else record["epoch"]
        for key, value in record.items():
            if key.endswith(_PLOTTED_KEYS) and isinstance(value, int | float):
                self.points[record["kind"], key].add(epoch, value)

    def _add_time(self, record: Record, updates: int) -> None:
        """Adds the time of the `updates` since the previous training record, whose averages this record holds."""
        phases = {phase: updates * record.get(f"{phase}_ms", 0) / 1e3 for phase in _TIMED_PHASES}
        total_s = updates * self.recipe.batch / record["images_per_s"]
        phases["other"] = max(total_s - sum(phases.values()), 0)
        for phase, seconds in phases.items():
            self.seconds[phase] += seconds
