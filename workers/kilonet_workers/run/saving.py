"""Writes rank 0's checkpoints while training goes on, and keeps the newest few and the best."""

import math
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.runs import Record, best_of, checkpoint_name, validations_of
from kilonet.formats.snapshot import Snapshot, write_checkpoint
from kilonet.graph.tensor import HostArray
from kilonet.optim.update import State
from kilonet.replica import Replica
from kilonet_workers.run.directory import RunDirectory


def checkpoint_bytes(start: Snapshot) -> int:
    values = sum(math.prod(own.file_shape) for own in start.network.parameters.values())
    return 4 * (1 + len(start.recipe.state_kinds)) * values


def most_checkpoints(start: Snapshot, updates: int) -> int:
    """At one time. Beside the newest few lie the best and the one being written."""
    saves = 1 + sum(updates // every for every in (start.steps_per_epoch, start.recipe.checkpoint_every) if every)
    return min(saves, start.recipe.keep_checkpoints + 2)


def check_room(run: RunDirectory, start: Snapshot, updates: int) -> None:
    """Refuses a disk that cannot hold the checkpoints of that many more updates. A new run also stores its start."""
    present = len(run.checkpoints())
    more = min(most_checkpoints(start, updates), start.recipe.keep_checkpoints + 2 - present)
    needed_bytes = checkpoint_bytes(start) * (max(more, 1) + (not present))
    folder = run.checkpoint_folder.absolute()
    disk = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    if disk.total and disk.free < needed_bytes:  # some file systems report no size
        raise InputError(
            f"{run.path}: its disk has {disk.free / 1e6:,.1f} MB of space free, and the checkpoints need "
            f"{needed_bytes / 1e6:,.1f} MB. Free some, lower keep_checkpoints, or choose another --out"
        )


class Saver:
    """Training waits only for a copy of the state, and for the save before if that is still being written.

    After a save that failed, or found weights that are not finite, no more are made.
    """

    def __init__(self, run: RunDirectory, replica: Replica, origin: Snapshot) -> None:
        self._run, self._replica, self._origin = run, replica, origin
        self._validations = validations_of(run.path)
        self._thread = ThreadPoolExecutor(1, "kilonet-save")
        self._latest: Future[int | None] = self._thread.submit(lambda: None)
        self._saved_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown()

    @property
    def is_writing(self) -> bool:
        return not self._latest.done()

    @property
    def is_due(self) -> bool:
        minutes = self._origin.recipe.checkpoint_minutes
        return minutes is not None and not self.is_writing and time.monotonic() - self._saved_at >= 60 * minutes

    @property
    def has_failed(self) -> bool:
        return self._latest.done() and (self._latest.exception() is not None or self._latest.result() is not None)

    def save(self, step: int, folder: Path | None = None) -> None:
        wait([self._latest])
        if not self.has_failed:
            path = (folder or self._run.checkpoint_folder) / checkpoint_name(step)
            self._latest = self._thread.submit(self._write, path, step, self._replica.freeze())
            self._saved_at = time.monotonic()

    def validated(self, record: Record) -> None:
        self._validations = self._validations | {record["step"]: record}  # a new one, as the other thread may read it

    def finish(self) -> int | None:
        """Waits, and raises what a save raised. Returns the step after which the weights were not finite, if any."""
        not_finite_after = self._latest.result()
        self._prune()
        return not_finite_after

    def _write(self, path: Path, step: int, frozen: Callable[[], tuple[dict[str, HostArray], State]]) -> int | None:
        weights, state = frozen()
        if not all(np.isfinite(values).all() for values in weights.values()):
            return step
        self._run.flush_records()  # so that not even a power cut leaves a checkpoint ahead of its records
        write_checkpoint(path, replace(self._origin, weights=weights, state=state, step=step))
        self._prune()
        return None

    def _prune(self) -> None:
        checkpoints = self._run.checkpoints()
        best = best_of(checkpoints, self._validations)
        with self._run.writing():
            for step in list(checkpoints)[: -self._origin.recipe.keep_checkpoints]:
                if not (best and best.step == step):
                    checkpoints[step].unlink(missing_ok=True)
