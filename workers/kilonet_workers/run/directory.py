"""Reads the files of a run directory. To write them, a job first claims the directory: see claim.py."""

import json
import logging
import os
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet.formats import migrations
from kilonet.formats.files import naming_write_errors
from kilonet.formats.records import latest_record, metrics_path
from kilonet.formats.runs import checkpoint_folder, checkpoints_in, marker_path
from kilonet_workers.data.forms.patterns import may_exist
from kilonet_workers.distributed.lease import SILENCE_S, Holder, Lease

logger = logging.getLogger(__name__)

# How long to wait for a run's lease before refusing. A job that has just been killed needs a moment to end.
LEASE_TIMEOUT_S = 5.0


class State(StrEnum):
    """The content of run.state: the last state that a job reported. A job that failed or was killed leaves RUNNING."""

    RUNNING = "running"
    INTERRUPTED = "interrupted"  # by a signal
    STOPPED = "stopped"  # by `kilonet stop` or --stop-after
    DIVERGED = "diverged"
    FINISHED = "finished"
    ENDED_EARLY = "ended early"  # by a callback


class FirstCommand(NamedTuple):
    """What the command that created a run asked for. The fields are the keys of `began` in run.json."""

    recipe: str  # the name of the shipped recipe that it used or extended; empty if none
    init: str | None  # its --init
    parent: str | None  # its --from: the run or checkpoint that this run branched from


class RunInfo(NamedTuple):
    """The content of run.json, whose presence marks a folder as a run. The fields are its keys."""

    data: str | None = None  # the last job's --data; None in version 1
    first_step: int = 0  # for a branch, the number of updates that it inherited
    began: FirstCommand | None = None  # None in versions 1 and 2
    validation_set: str | None = None  # the digest of the validation images, unless a record names another
    val: str | None = None  # the last job's --val
    job: str | None = None  # the token of the last job's lease
    has_saved: bool | None = False  # whether the run has ever had a checkpoint; None in versions 1 to 4


class Failure(NamedTuple):
    """A line of failures.jsonl: one failed attempt of a job with --restarts."""

    time: str
    job: str  # the token of the attempt's lease
    cause: str
    step: int  # of the newest checkpoint at that time
    updates_lost: int
    restarted: bool


class RunDirectory:
    """The paths of a run's files, and what can be read from them without holding the run's lease."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lease = Lease(path / "run.lock")
        self.log_path = path / "train.log"
        self.checkpoint_folder = checkpoint_folder(path)
        # Checkpoints for `kilonet replay`: the run's initial state, and the state just before a divergence.
        self.replay_folder = path / "replay"
        self.code_folder = path / "code"
        self._info_path = marker_path(path)
        self._state_path = path / "run.state"
        self._stop_path = path / "run.stop"
        self._step_path = path / "run.step"
        self._config_path = path / "config.yaml"
        self._metrics_path = metrics_path(path)
        self._failures_path = path / "failures.jsonl"

    def checkpoints(self) -> dict[int, Path]:
        """The checkpoints by step, oldest first."""
        return checkpoints_in(self.checkpoint_folder)

    def is_run(self) -> bool:
        return self._info_path.exists() or bool(self.checkpoints())

    def check_is_run(self) -> None:
        """Refuses a folder that is not a run, or whose run.json cannot be read."""
        if not self.is_run():
            raise InputError(f"{self.path}: not a run directory")
        self.info()

    def check_usable(self) -> None:
        """Refuses an --out where a job would overwrite a user's files, or a run that has lost its checkpoints."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path}: is a file, and --out takes a folder")
        # The files are listed first, because a job that is starting here writes run.json before them.
        existing = [path for path in (self._config_path, self._metrics_path) if path.exists()]
        if existing and not self.is_run():
            raise InputError(
                f"{existing[0]}: is not part of a kilonet run, and would be overwritten; choose another --out"
            )
        # has_saved is read before the checkpoints are listed, because a running job may be making its first save.
        if self._has_saved() and not self.checkpoints() and latest_record(self.path, "train"):
            raise InputError(
                f"{self.path}: holds the records of a run whose checkpoints are gone, and a new run would overwrite "
                "them. Put a checkpoint back to resume it, choose another --out, or remove the folder"
            )

    def check_free(self, own_token: str | None = None) -> None:
        """Refuses a run whose lease a live job holds, unless with `own_token`. Waits if that job may have just died."""

        def log_wait(holder: Holder) -> None:
            logger.info(f"{self.path}: waiting up to {SILENCE_S:.0f} s to see whether {holder.name} is still alive")

        if own_token and (recorded := self.lease.read()) and recorded.token == own_token:
            return
        if holder := self.lease.wait(LEASE_TIMEOUT_S, log_wait):
            raise in_use_error(self.path, holder)

    def info(self) -> RunInfo:
        """Reads run.json, of any format version. Returns the defaults if there is none."""
        if not self._info_path.exists():
            return RunInfo()
        content = self._info_path.read_bytes()
        try:
            stored = migrations.current_run(json.loads(content), str(self._info_path))
            began = FirstCommand(**stored["began"]) if stored["began"] else None
            return RunInfo(**stored)._replace(began=began)
        except migrations.NewerFormatError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{self._info_path}: is not a kilonet run's; choose another folder") from None

    def recorded_data(self) -> Path:
        """The last job's --data. Raises InputError if it was not recorded or no longer exists."""
        recorded = self.info().data
        if recorded is None or not may_exist(Path(recorded)):
            where = f"its data is no longer at {recorded}" if recorded else "it does not say where its data is"
            raise InputError(f"{self.path}: {where}; give --data PATH")
        return Path(recorded)

    def recorded_val(self, data: Path) -> Path | None:
        """The last job's --val, if any. One that was inside that job's --data is first looked for inside `data`."""
        marker = self.info()
        if marker.val is None or marker.data is None:
            return None
        path = Path(marker.val)
        if path.is_relative_to(marker.data) and may_exist(moved := data / path.relative_to(marker.data)):
            return moved
        if not may_exist(path):
            raise InputError(f"{self.path}: its validation split is no longer at {path}; give --val PATH")
        return path

    def state(self) -> str | None:
        """The content of run.state, which is normally a `State`, or None if there is no such file."""
        return self._state_path.read_text("utf-8").strip() if self._state_path.exists() else None

    def reached_step(self) -> int:
        """The last update that the last job is known to have made."""
        record = latest_record(self.path, "train")
        step_text = self._step_path.read_bytes() if self._step_path.exists() else b""
        return max(record["step"] if record else 0, int(step_text) if step_text.strip().isdigit() else 0)

    def failures(self) -> list[Failure]:
        if not self._failures_path.exists():
            return []
        failures = []
        for line in self._failures_path.read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # a full disk may have cut the line short
                failures.append(Failure(**json.loads(line)))
        return failures

    def request_stop(self) -> None:
        """Asks the running job to save and exit, by creating run.stop."""
        with naming_write_errors(self._stop_path):
            self._stop_path.touch()

    def is_asked_to_stop(self) -> bool:
        return self._stop_path.exists()

    def _has_saved(self) -> bool:
        if (has_saved := self.info().has_saved) is not None:
            return has_saved
        # Before version 5 this was not recorded, but a job always saved before it validated or ended in order.
        has_ended_well = self.state() in (State.FINISHED, State.STOPPED, State.INTERRUPTED)
        return has_ended_well or latest_record(self.path, "val") is not None


def runs_in(folder: Path) -> list[Path]:
    """The run directories right inside a folder, such as a sweep's, in the order of their names."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return sorted(path for path in folder.iterdir() if os.access(marker_path(path), os.F_OK))
    return []


def in_use_error(path: Path, holder: Holder) -> InputError:
    return InputError(
        f"{path}: is locked by a job that is still running ({holder.name}). "
        "End it with `kilonet stop`, or choose another --out"
    )
