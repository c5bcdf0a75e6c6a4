"""Where a run stands, from its files alone."""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from kilonet.config.recipe import Recipe
from kilonet.formats.runs import Record, best_of, checkpoints_in
from kilonet.formats.snapshot import read_metadata, stored_recipe
from kilonet_workers.run.directory import RunDirectory, State

Standing = Literal["running", "interrupted", "failed", "finished"]

HEADINGS = "run", "state", "progress", "images/s", "left", "best top-1", "top-5", ""


@dataclass(frozen=True)
class Status:
    """Whatever is not known yet is None."""

    run: str
    state: Standing
    detail: str
    step: int
    steps: int | None
    images_per_s: float | None
    seconds_left: float | None  # at that speed, from the last log line
    best_top1: float | None  # in percent, of what `--which best` opens
    best_top5: float | None

    def row(self) -> tuple[str, ...]:
        progress = f"{self.step:,}/{self.steps:,} {self.step * 100 // self.steps}%" if self.steps else f"{self.step:,}"
        speed = f"{self.images_per_s:,.0f}" if self.images_per_s else "-"
        best = ("-" if value is None else f"{value:.2f}%" for value in (self.best_top1, self.best_top5))
        return (
            self.run,
            self.state,
            progress,
            speed,
            duration(self.seconds_left) if self.seconds_left else "-",
            *best,
            self.detail,
        )


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e13))))


def status_of(run: RunDirectory) -> Status:
    run.check_is_run()
    # The lock first: a job that ends in between has by then said how.
    job = run.lock.live_job()
    state, trained, validated = run.state(), run.records("train"), run.records("val")
    recipe, steps_per_epoch = stored_plan(run)
    total = recipe.total_steps(steps_per_epoch) if recipe and steps_per_epoch else None
    step = max([0, *trained, *run.checkpoints()])
    standing, detail = _standing(state, job, total in validated)
    latest: Record = trained[max(trained)] if trained else {}
    speed, left = latest.get("images_per_s"), None
    if recipe and total and speed and standing != "finished":
        left = latest.get("seconds_left", (total - step) * recipe.batch / speed)
    best = best_of(run.checkpoints(), validated)
    top1, top5 = (best.score.top1, best.score.top5) if best else (None, None)
    return Status(str(run.path), standing, detail, step, total, speed, left, top1, top5)


def _standing(state: str | None, job: str | None, has_ended: bool) -> tuple[Standing, str]:
    # The first run directories had no state.
    if state == State.FINISHED or (state is None and has_ended):
        return "finished", ""
    if state == State.RUNNING:
        return ("running", job) if job else ("failed", "its job died or was killed")
    return ("failed", "diverged") if state == State.DIVERGED else ("interrupted", "")


def stored_plan(run: RunDirectory) -> tuple[Recipe | None, int | None]:
    """The recipe and its updates in an epoch, from a checkpoint's header alone."""
    for path in reversed((checkpoints_in(run.replay_folder) | run.checkpoints()).values()):
        # A live job may be dropping this one.
        with suppress(ValueError, KeyError, TypeError):
            metadata = read_metadata(path)
            return stored_recipe(metadata, path), json.loads(metadata["steps_per_epoch"])
    return None, None
