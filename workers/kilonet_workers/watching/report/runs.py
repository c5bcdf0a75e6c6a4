"""What the report knows of one run."""

from dataclasses import dataclass
from functools import cached_property

from kilonet.config.documents import read_document
from kilonet.config.recipe import Recipe
from kilonet.config.resolving import Resolution
from kilonet.config.sources import from_file
from kilonet.formats.runs import Record
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.watching.insights import Insights, Moment
from kilonet_workers.watching.report.markup import Html, tag
from kilonet_workers.watching.status import Status, stored_plan


@dataclass
class Run:
    directory: RunDirectory
    status: Status
    colour: str

    def __post_init__(self) -> None:
        self.insights = Insights(self.directory)
        self.history: list[Moment] = self.insights.history()
        self.records: dict[str, list[Record]] = {
            kind: list(self.directory.records(kind).values()) for kind in ("train", "val")
        }
        self._stored_recipe, self._steps_per_epoch = stored_plan(self.directory)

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

    def points(self, kind: str, key: str) -> list[tuple[float, float]]:
        """Against epochs, so that runs with different batches line up."""
        return [
            (record["step"] / self._steps_per_epoch if self._steps_per_epoch else record["epoch"], record[key])
            for record in self.records[kind]
            if isinstance(record.get(key), int | float)
        ]
