"""Works out a run's state, progress and best score from its files, for `kilonet status` and the report."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kilonet.config.recipe import Recipe
from kilonet.formats.migrations import current_checkpoint
from kilonet.formats.records import latest_record, validations_at
from kilonet.formats.runs import best_of, checkpoints_in
from kilonet.formats.snapshot import read_metadata, stored_recipe
from kilonet.host.formatting import counted, duration
from kilonet_workers.distributed.lease import Holder
from kilonet_workers.run.directory import RunDirectory, State

ShownState = Literal["running", "interrupted", "failed", "finished"]

_THREADS = 32
_NETWORK_KEYS = "graph", "loss", "teacher_checksum"


@dataclass(frozen=True)
class Status:
    """One run in the output of `kilonet status`. The fields are its JSON keys, and are None while not known."""

    run: str
    state: ShownState
    detail: str  # who is running it or why it failed, and its restarts
    step: int
    steps: int | None
    images_per_s: float | None
    seconds_left: float | None  # at that throughput, counted from the last log line
    best_top1: float | None  # in percent, for the weights that `--which best` opens
    best_top5: float | None  # from the same validation
    best_map: float | None  # of a multi-label model, whose best weights it chooses
    restarts: int
    updates_made_again: int

    @property
    def score(self) -> float | None:
        """What the run is ranked by."""
        return self.best_top1 if self.best_map is None else self.best_map

    def cells(self) -> dict[str, str]:
        """Its row of a table, by heading."""
        progress = f"{self.step:,}/{self.steps:,} {self.step * 100 // self.steps}%" if self.steps else f"{self.step:,}"
        throughput = f"{self.images_per_s:,.0f}" if self.images_per_s else "-"
        time_left = duration(self.seconds_left) if self.seconds_left else "-"
        scores = {"best mAP": self.best_map, "best top-1": self.best_top1, "top-5": self.best_top5}
        return {
            **{"run": self.run, "state": self.state, "progress": progress, "images/s": throughput, "left": time_left},
            **{heading: "-" if value is None else f"{value:.2f}%" for heading, value in scores.items()},
            "": self.detail,
        }


def headings_for(statuses: Sequence[Status]) -> list[str]:
    """The keys of `Status.cells` that a table of these runs shows."""
    has_map = any(status.best_map is not None for status in statuses)
    return [heading for heading in statuses[0].cells() if has_map or heading != "best mAP"]


class RunHeader(NamedTuple):
    """Facts about a run that every one of its checkpoints has in its header. All are empty if none can be read."""

    recipe: Recipe | None = None
    steps_per_epoch: int | None = None
    classes: int | None = None
    # Digests, which the oldest runs lack.
    network: str = ""  # of its graph, loss and teacher
    training_set: str = ""
    validation_set: str = ""


def read_run_header(run: RunDirectory) -> RunHeader:
    """Reads the header, and no tensors, of the run's newest readable checkpoint."""
    checkpoints = checkpoints_in(run.replay_folder) | run.checkpoints()
    for path in reversed(checkpoints.values()):
        # A running job may be deleting this checkpoint.
        with suppress(ValueError, KeyError, TypeError):
            metadata = read_metadata(path)
            current = current_checkpoint(metadata, str(path))
            data = json.loads(current["data"])
            return RunHeader(
                recipe=stored_recipe(metadata, path),
                steps_per_epoch=json.loads(metadata["steps_per_epoch"]),
                classes=len(json.loads(metadata["class_names"])),
                network=hashlib.sha256(repr([current.get(key) for key in _NETWORK_KEYS]).encode()).hexdigest(),
                training_set=data.get("names_digest", "") + data.get("content_digest", ""),
                validation_set=data.get("validation_digest", ""),
            )
    return RunHeader()


def statuses_of(runs: Sequence[RunDirectory]) -> list[Status]:
    """Reads the runs in threads, because it takes a few seconds to confirm that a job on another host is dead."""
    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(status_of, runs))


def status_of(run: RunDirectory) -> Status:
    """Reads one run's status. It reads only a few parts of metrics.jsonl, however long the run is."""
    run.check_is_run()
    # The lease is read before the state, so that a job that ends in between is not taken for one that died.
    holder = run.lease.holder() if run.state() == State.RUNNING else None
    state = run.state()
    checkpoints, failures, header = run.checkpoints(), run.failures(), read_run_header(run)
    recipe = header.recipe
    total_steps = recipe.total_steps(header.steps_per_epoch) if recipe and header.steps_per_epoch else None
    latest = latest_record(run.path, "train") or {}
    validations = validations_at(run.path, [*checkpoints, total_steps or 0])
    step = max([latest.get("step", 0), *checkpoints])

    failure_cause = failures[-1].cause if failures and failures[-1].job == run.info().job else None
    shown_state, detail = _shown_state(state, holder, failure_cause, has_final_validation=total_steps in validations)
    restarts = [failure for failure in failures if failure.restarted]
    updates_lost = sum(failure.updates_lost for failure in restarts)
    if restarts:
        history = (
            f"{counted(len(restarts), 'restart')}, {counted(updates_lost, 'update')} made again; "
            f"last failure: {restarts[-1].cause}"
        )
        detail = f"{detail}; {history}" if detail else history

    images_per_s, seconds_left = latest.get("images_per_s"), None
    if recipe and total_steps and images_per_s and shown_state != "finished":
        seconds_left = latest.get("seconds_left", (total_steps - step) * recipe.batch / images_per_s)
    best = best_of(checkpoints, validations)
    return Status(
        run=str(run.path),
        state=shown_state,
        detail=detail,
        step=step,
        steps=total_steps,
        images_per_s=images_per_s,
        seconds_left=seconds_left,
        best_top1=best.score.top1 if best else None,
        best_top5=best.score.top5 if best else None,
        best_map=best.score.map if best else None,
        restarts=len(restarts),
        updates_made_again=updates_lost,
    )


def _shown_state(
    state: str | None, holder: Holder | None, failure_cause: str | None, *, has_final_validation: bool
) -> tuple[ShownState, str]:
    """The state to show and its explanation, given the content of run.state and the lease's live holder."""
    # Run directories of version 1 have no run.state.
    if state == State.FINISHED or (state is None and has_final_validation):
        return "finished", ""
    if state == State.ENDED_EARLY:
        return "finished", "ended early by a callback"
    if state == State.RUNNING and holder:
        return "running", holder.name
    if state == State.RUNNING:
        return "failed", failure_cause or "its job died or was killed"
    if state == State.DIVERGED:
        return "failed", "diverged"
    return "interrupted", ""
