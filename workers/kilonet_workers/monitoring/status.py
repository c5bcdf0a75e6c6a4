"""Where a run stands, from its files alone."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from kilonet.config.recipe import Recipe
from kilonet.formats.records import latest_record, validations_at
from kilonet.formats.runs import best_of, checkpoints_in
from kilonet.formats.snapshot import read_metadata, stored_recipe
from kilonet.host.formatting import counted, duration
from kilonet_workers.distributed.lease import Holder
from kilonet_workers.run.directory import RunDirectory, State

Standing = Literal["running", "interrupted", "failed", "finished"]

HEADINGS = "run", "state", "progress", "images/s", "left", "best top-1", "top-5", ""

_THREADS = 32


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
    best_top5: float | None  # of the same validation
    restarts: int
    updates_made_again: int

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


def statuses_of(runs: Sequence[RunDirectory]) -> list[Status]:
    """Side by side, as a job that seems to have died on another host is watched for some seconds."""
    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(status_of, runs))


def status_of(run: RunDirectory) -> Status:
    """It reads a few pieces of the records, however long the run."""
    run.check_is_run()
    # The lease first: a job that ends in between has by then said how.
    holder = run.lease.holder() if run.state() == State.RUNNING else None
    state, checkpoints, failures = run.state(), run.checkpoints(), run.failures()
    recipe, steps_per_epoch = stored_plan(run)
    total = recipe.total_steps(steps_per_epoch) if recipe and steps_per_epoch else None
    latest, validated = latest_record(run.path, "train") or {}, validations_at(run.path, [*checkpoints, total or 0])
    step = max([latest.get("step", 0), *checkpoints])
    last_failure = next((own.cause for own in failures[-1:] if own.job == run.marker().job), None)
    standing, detail = _standing(state, holder, total in validated, last_failure)
    speed, left = latest.get("images_per_s"), None
    if recipe and total and speed and standing != "finished":
        left = latest.get("seconds_left", (total - step) * recipe.batch / speed)
    best = best_of(checkpoints, validated)
    top1, top5 = (best.score.top1, best.score.top5) if best else (None, None)
    restarts = [own for own in failures if own.restarted]
    again = sum(own.updates_lost for own in restarts)
    if restarts:
        history = f"{counted(len(restarts), 'restart')}, {counted(again, 'update')} made again"
        detail = "; ".join(filter(None, (detail, f"{history}; last failure: {restarts[-1].cause}")))
    return Status(str(run.path), standing, detail, step, total, speed, left, top1, top5, len(restarts), again)


def _standing(state: str | None, holder: Holder | None, has_ended: bool, failure: str | None) -> tuple[Standing, str]:
    # The first run directories had no state.
    if state == State.FINISHED or (state is None and has_ended):
        return "finished", ""
    if state == State.RUNNING:
        return ("running", holder.name) if holder else ("failed", failure or "its job died or was killed")
    return ("failed", "diverged") if state == State.DIVERGED else ("interrupted", "")


def stored_plan(run: RunDirectory) -> tuple[Recipe | None, int | None]:
    """The recipe and its updates in an epoch, from a checkpoint's header alone."""
    for path in reversed((checkpoints_in(run.replay_folder) | run.checkpoints()).values()):
        # A live job may be dropping this one.
        with suppress(ValueError, KeyError, TypeError):
            metadata = read_metadata(path)
            return stored_recipe(metadata, path), json.loads(metadata["steps_per_epoch"])
    return None, None
