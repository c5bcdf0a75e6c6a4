"""Writes rank 0's checkpoints while training goes on, and keeps the newest few and the best."""

import math
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
from rich.filesize import decimal

from kilonet.errors import InputError
from kilonet.formats.files import writing
from kilonet.formats.records import Record, validations_at
from kilonet.formats.runs import best_of
from kilonet.formats.snapshot import Snapshot
from kilonet.graph.tensor import HostArray
from kilonet.host.cores import core_count
from kilonet.host.storage_faults import retrying
from kilonet.optim.update import State
from kilonet.runtime.replica import Replica
from kilonet_workers.run.claim import ClaimedRun
from kilonet_workers.run.directory import RunDirectory

# With --restarts. It leaves ten seconds of a minute for the write.
SPARE_EVERY_S = 50.0
_MOST_SHARE_OF_TIME = 0.008

Frozen = Callable[[], tuple[dict[str, HostArray], State]]


def checkpoint_bytes(start: Snapshot) -> int:
    values = sum(math.prod(own.file_shape) for own in start.network.parameters.values())
    return 4 * (1 + len(start.recipe.state_kinds)) * values


def most_checkpoints(start: Snapshot, updates: int) -> int:
    """At one time. Beside the newest few lie the best and the one being written."""
    saves = 1 + sum(updates // every for every in (start.steps_per_epoch, start.recipe.checkpoint_every) if every)
    return min(saves, start.recipe.keep_checkpoints + 2)


def check_room(run: RunDirectory, start: Snapshot, updates: int, *, for_restarts: bool = False) -> None:
    """Refuses a disk that cannot take the checkpoints of that many more updates. A new run also stores its start."""
    present = len(run.checkpoints())
    more = min(most_checkpoints(start, updates), start.recipe.keep_checkpoints + 2 - present)
    needed_bytes = checkpoint_bytes(start) * (max(more, 1) + (not present) + for_restarts)
    folder = run.checkpoint_folder.absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    with writing(run.checkpoint_folder if nearest == folder else run.path):
        tempfile.TemporaryFile(dir=nearest).close()
    disk = shutil.disk_usage(nearest)
    if disk.total and disk.free < needed_bytes:  # some file systems report no size
        raise InputError(
            f"{run.path}: its disk has {decimal(disk.free)} of space free, and the checkpoints need "
            f"{decimal(needed_bytes)}. Free some, lower keep_checkpoints, or choose another --out"
        )


class Saver:
    """Training waits only for a copy of the state, and for the save before if that is still being written.

    After a save that failed, or found weights that are not finite, no more are made.
    """

    def __init__(self, run: ClaimedRun, replica: Replica, origin: Snapshot, *, for_restarts: bool = False) -> None:
        self._run, self._replica, self._origin = run, replica, origin
        self._validations = validations_at(run.path, run.checkpoints())
        self._thread = ThreadPoolExecutor(1, "kilonet-save")
        self._latest: Future[int | None] = self._thread.submit(lambda: None)
        self._saved_at = self._kept_at = time.monotonic()
        self._least_between_spares_s = SPARE_EVERY_S if for_restarts else math.inf
        self._cost_s = 0.0  # to training, of the latest save
        self._spare: Path | None = None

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
        return minutes is not None and not self.is_writing and time.monotonic() - self._kept_at >= 60 * minutes

    @property
    def spare_every_s(self) -> float:
        return max(self._least_between_spares_s, self._cost_s / _MOST_SHARE_OF_TIME)

    @property
    def is_spare_due(self) -> bool:
        """A spare lasts only until the next checkpoint, so that it takes no other's place among those kept."""
        return not self.is_writing and time.monotonic() - self._saved_at >= self.spare_every_s

    @property
    def has_failed(self) -> bool:
        return self._latest.done() and (self._latest.exception() is not None or self._latest.result() is not None)

    def save(self, step: int, folder: Path | None = None, *, is_spare: bool = False, checked_s: float = 0) -> None:
        """`checked_s` is how long training has already waited for this save."""
        wait([self._latest])
        if not self.has_failed:
            began, frozen = time.monotonic(), self._replica.snapshot()
            self._saved_at = time.monotonic()
            self._cost_s = checked_s + self._saved_at - began
            self._kept_at = self._kept_at if is_spare else self._saved_at
            folder = folder or self._run.checkpoint_folder
            self._latest = self._thread.submit(self._write, folder, step, frozen, is_spare)

    def validated(self, record: Record) -> None:
        self._validations = self._validations | {record["step"]: record}  # a new one, as the other thread may read it

    def finish(self) -> int | None:
        """Waits, and raises what a save raised. Returns the step after which the weights were not finite, if any."""
        not_finite_after = self._latest.result()
        retrying(self._prune)
        return not_finite_after

    def _write(self, folder: Path, step: int, frozen: Frozen, is_spare: bool) -> int | None:
        used_s = time.thread_time()
        weights, state = frozen()
        if not all(np.isfinite(values).all() for values in weights.values()):
            return step
        # So that not even a power cut leaves a checkpoint ahead of its records. The reporter warns of a failure.
        with suppress(InputError, OSError):
            self._run.flush_records()
        path = self._run.save(replace(self._origin, weights=weights, state=state, step=step), folder)
        if folder == self._run.checkpoint_folder:
            replaced, self._spare = self._spare, path if is_spare else None
            retrying(lambda: self._prune(replaced))
        if self._replica.backend.on_host:  # training has lost one of its cores for that long
            self._cost_s += (time.thread_time() - used_s) / core_count()
        return None

    def _prune(self, replaced: Path | None = None) -> None:
        with self._run.writing(self._run.checkpoint_folder):
            if replaced:
                replaced.unlink(missing_ok=True)
            checkpoints = {step: path for step, path in self._run.checkpoints().items() if path != self._spare}
            best = best_of(checkpoints, self._validations)
            for step in list(checkpoints)[: -self._origin.recipe.keep_checkpoints]:
                if not (best and best.step == step):
                    checkpoints[step].unlink(missing_ok=True)
