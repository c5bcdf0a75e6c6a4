"""What the report knows of one run. Its records are read once, and not kept."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from kilonet.config.documents import read_document
from kilonet.config.recipe import Recipe
from kilonet.config.resolving import Resolution
from kilonet.config.sources import from_file
from kilonet.formats.records import Record, read_records
from kilonet_workers.monitoring.insights import Insights
from kilonet_workers.monitoring.report.charts import Points
from kilonet_workers.monitoring.report.markup import Html, tag
from kilonet_workers.monitoring.status import Status, stored_plan
from kilonet_workers.run.directory import RunDirectory

PLOTTED_KEYS = ("loss", "top1", "top5", "ema_loss", "ema_top1", "ema_top5", "lr", "images_per_s")
_TIMED_PARTS = ("compute", "data", "communication")


@dataclass
class Run:
    directory: RunDirectory
    status: Status
    colour: str

    def __post_init__(self) -> None:
        self.insights = Insights(self.directory)
        self._stored_recipe, self._steps_per_epoch = stored_plan(self.directory)
        self.points = defaultdict[tuple[str, str], Points](Points)  # by a record's kind and key
        self.seconds = dict.fromkeys(_TIMED_PARTS, 0.0) | {"other": 0.0}
        self.seconds["validation"] = sum(moment.validation_s for moment in self.insights.history())
        step = self.directory.marker().first_step
        for _, record in read_records(self.directory.path):
            self._plot(record)
            if record.get("kind") == "train":
                self._add_time(record, record["step"] - step)
                step = record["step"]

    @cached_property
    def recipe(self) -> Recipe:
        if self._stored_recipe:
            return self._stored_recipe
        document = read_document(path := self.directory.path / "config.yaml")
        if not isinstance(document.content, dict):
            raise document.error((), "is not a recipe")
        return Resolution(str(path), from_file(document, path)).recipe

    @property
    def label(self) -> Html:
        return tag("span", tag("i", class_="swatch", style=f"background:{self.colour}"), self.status.run)

    def _plot(self, record: Record) -> None:
        """Against epochs, so that runs with different batches line up."""
        epoch = record["step"] / self._steps_per_epoch if self._steps_per_epoch else record["epoch"]
        for key in PLOTTED_KEYS:
            if isinstance(value := record.get(key), int | float):
                self.points[record["kind"], key].add(epoch, value)

    def _add_time(self, record: Record, updates: int) -> None:
        """A record stands for the updates since the one before."""
        parts = {part: updates * record.get(f"{part}_ms", 0) / 1e3 for part in _TIMED_PARTS}
        parts["other"] = max(updates * self.recipe.batch / record["images_per_s"] - sum(parts.values()), 0)
        for part, seconds in parts.items():
            self.seconds[part] += seconds
