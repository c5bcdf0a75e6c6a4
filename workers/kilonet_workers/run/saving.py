"""Writes rank 0's checkpoints in a background thread, and keeps the newest few and the best."""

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
from kilonet.formats.files import naming_write_errors
from kilonet.formats.records import Record, validations_at
from kilonet.formats.runs import best_of
from kilonet.formats.snapshot import Snapshot
from kilonet.graph.tensor import HostArray
from kilonet.host.resources import core_count
from kilonet.host.storage_faults import retrying
from kilonet.optim.update import State
from kilonet.runtime.replica import Replica
from kilonet_workers.run.claim import ClaimedRun
from kilonet_workers.run.directory import RunDirectory

# The interval between restart checkpoints. With ten seconds for the write, a failure costs at most a minute.
RESTART_INTERVAL_S = 50.0
# The interval grows if they would otherwise take more than this share of the training time.
_MAX_TIME_SHARE = 0.008

# What `Replica.snapshot` returns: a function that gives the copied weights and optimiser state, by name.
_SnapshotReader = Callable[[], tuple[dict[str, HostArray], State]]


def checkpoint_bytes(start: Snapshot) -> int:
    """The size of the tensors in one checkpoint: the float32 weights, and a copy for each kind of optimiser state."""
    values = sum(math.prod(parameter.file_shape) for parameter in start.network.parameters.values())
    return 4 * (1 + len(start.recipe.state_kinds)) * values


def max_checkpoints(start: Snapshot, updates: int) -> int:
    """The most checkpoints that are on disk at once during that many updates.

    Besides the newest `keep_checkpoints`, there may be the best one and the one that is being written.
    """
    saves = 1 + sum(updates // every for every in (start.steps_per_epoch, start.recipe.checkpoint_every) if every)
    return min(saves, start.recipe.keep_checkpoints + 2)


def check_disk_space(run: RunDirectory, start: Snapshot, updates: int, *, for_restarts: bool = False) -> None:
    """Refuses a disk that is not writable, or has no space for the checkpoints of that many more updates."""
    present = len(run.checkpoints())
    needed = max(min(max_checkpoints(start, updates), start.recipe.keep_checkpoints + 2 - present), 1)
    if not present:
        needed += 1  # the initial state, for replay
    if for_restarts:
        needed += 1  # the restart checkpoint
    needed_bytes = needed * checkpoint_bytes(start)
    folder = run.checkpoint_folder.absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    with naming_write_errors(run.checkpoint_folder if nearest == folder else run.path):
        tempfile.TemporaryFile(dir=nearest).close()
    disk = shutil.disk_usage(nearest)
    if disk.total and disk.free < needed_bytes:  # some file systems report no size
        raise InputError(
            f"{run.path}: its disk has {decimal(disk.free)} of space free, and the checkpoints need "
            f"{decimal(needed_bytes)}. Free some, lower keep_checkpoints, or choose another --out"
        )


class Saver:
    """Saves checkpoints in a background thread, and deletes those that are no longer kept.

    Training waits only for a copy of the state, and for the previous save if that is still being written. After a save
    that failed, or that found weights that are not finite, no more are made.

    With `for_restarts` (--restarts) there are also restart checkpoints, about one a minute, which bound the work that a
    failure loses. The next save deletes a restart checkpoint, so it does not count towards `keep_checkpoints`.
    """

    def __init__(self, run: ClaimedRun, replica: Replica, origin: Snapshot, *, for_restarts: bool = False) -> None:
        """Every checkpoint is `origin` with the replica's current weights, optimiser state and step."""
        self._run, self._replica, self._origin = run, replica, origin
        self._validations = validations_at(run.path, run.checkpoints())
        self._thread = ThreadPoolExecutor(1, "kilonet-save")
        self._latest_write: Future[int | None] = self._thread.submit(lambda: None)
        self._last_save_at = self._last_regular_save_at = time.monotonic()
        self._min_restart_interval_s = RESTART_INTERVAL_S if for_restarts else math.inf
        self._cost_s = 0.0  # the training time that the latest save took away
        self._restart_checkpoint: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown()

    @property
    def is_writing(self) -> bool:
        return not self._latest_write.done()

    @property
    def is_due(self) -> bool:
        """Whether `checkpoint_minutes` have passed since the last regular checkpoint, and no write is under way."""
        minutes = self._origin.recipe.checkpoint_minutes
        if minutes is None or self.is_writing:
            return False
        return time.monotonic() - self._last_regular_save_at >= 60 * minutes

    @property
    def restart_interval_s(self) -> float:
        """The current interval between restart checkpoints, which is infinite without --restarts."""
        return max(self._min_restart_interval_s, self._cost_s / _MAX_TIME_SHARE)

    @property
    def is_restart_save_due(self) -> bool:
        """Whether a restart checkpoint is due, and no write is under way."""
        return not self.is_writing and time.monotonic() - self._last_save_at >= self.restart_interval_s

    @property
    def has_failed(self) -> bool:
        """Whether a save has raised, or has found weights that are not finite. `finish` tells which."""
        write = self._latest_write
        return write.done() and (write.exception() is not None or write.result() is not None)

    def save(self, step: int, folder: Path | None = None, *, for_restart: bool = False, checked_s: float = 0) -> None:
        """Copies the replica's state and starts to write it to `folder`, by default the run's checkpoints/.

        `for_restart` makes it a restart checkpoint. `checked_s` is how long training has already waited for the sake of
        this save, which counts towards its cost.
        """
        wait([self._latest_write])
        if self.has_failed:
            return
        started_at = time.monotonic()
        read_snapshot = self._replica.snapshot()
        self._last_save_at = time.monotonic()
        self._cost_s = checked_s + self._last_save_at - started_at
        if not for_restart:
            self._last_regular_save_at = self._last_save_at
        folder = folder or self._run.checkpoint_folder
        self._latest_write = self._thread.submit(self._write, folder, step, read_snapshot, for_restart)

    def has_written(self) -> bool:
        """Waits for the latest save, and says whether it succeeded."""
        wait([self._latest_write])
        return not self.has_failed

    def validated(self, record: Record) -> None:
        """Takes note of a validation's record, so that the best checkpoint is kept."""
        # A new dict, because the writing thread may be reading the old one.
        self._validations = self._validations | {record["step"]: record}

    def finish(self) -> int | None:
        """Waits for the last save, and raises what it raised. Returns its step if its weights were not finite."""
        not_finite_after = self._latest_write.result()
        retrying(self._prune)
        return not_finite_after

    def _write(self, folder: Path, step: int, read_snapshot: _SnapshotReader, for_restart: bool) -> int | None:
        """Runs in the background thread. If the weights are not finite, it writes nothing and returns `step`."""
        thread_time_before = time.thread_time()
        weights, state = read_snapshot()
        if not all(np.isfinite(values).all() for values in weights.values()):
            return step
        # The metrics go first, so that not even a power cut leaves a checkpoint ahead of them.
        # If they cannot be written, the code that logs them gives the warning.
        with suppress(InputError, OSError):
            self._run.flush_records()
        path = self._run.save(replace(self._origin, weights=weights, state=state, step=step), folder)
        if folder == self._run.checkpoint_folder:
            superseded = self._restart_checkpoint
            self._restart_checkpoint = path if for_restart else None
            retrying(lambda: self._prune(superseded))
        if self._replica.backend.on_host:  # training on the CPU has lost one of its cores for that long
            self._cost_s += (time.thread_time() - thread_time_before) / core_count()
        return None

    def _prune(self, superseded: Path | None = None) -> None:
        """Deletes `superseded`, and the regular checkpoints other than the newest `keep_checkpoints` and the best."""
        with self._run.writing(self._run.checkpoint_folder):
            if superseded:
                superseded.unlink(missing_ok=True)
            regular = {step: path for step, path in self._run.checkpoints().items() if path != self._restart_checkpoint}
            best = best_of(regular, self._validations)
            for step in list(regular)[: -self._origin.recipe.keep_checkpoints]:
                if not (best and best.step == step):
                    regular[step].unlink(missing_ok=True)
