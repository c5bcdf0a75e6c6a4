"""A run's files, for reading. To write them, a job first claims the directory: see claim.py."""

import json
import logging
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet.formats import migrations
from kilonet.formats.files import writing
from kilonet.formats.records import latest_record, metrics_path
from kilonet.formats.runs import checkpoint_folder, checkpoints_in, marker_path
from kilonet_workers.data.forms.patterns import may_exist
from kilonet_workers.distributed.lease import SILENCE_S, Holder, Lease

logger = logging.getLogger(__name__)

# A job that has just been killed needs a moment to end.
PATIENCE_S = 5.0


class State(StrEnum):
    """The last that a job said. One that failed or was killed leaves RUNNING."""

    RUNNING = "running"
    INTERRUPTED = "interrupted"  # by a signal
    STOPPED = "stopped"  # by `kilonet stop` or --stop-after
    DIVERGED = "diverged"
    FINISHED = "finished"


class Beginning(NamedTuple):
    """What the command that began a run named."""

    recipe: str  # the shipped one that it was or extended; empty if none
    init: str | None
    parent: str | None


class Marker(NamedTuple):
    """run.json, beside its format version."""

    data: str | None = None  # where the last job found it; version 1 did not say
    first_step: int = 0  # the updates that a branch took over
    began: Beginning | None = None  # versions 1 and 2 did not say
    validation_set: str | None = None  # the digest of the images of the records that name none
    val: str | None = None  # the last job's --val
    job: str | None = None  # the token of the last job's lease
    has_saved: bool | None = False  # a checkpoint, ever; versions 1 to 4 did not say


class Failure(NamedTuple):
    """A line of failures.jsonl."""

    time: str
    job: str
    cause: str
    step: int  # of the checkpoint that stood
    updates_lost: int
    restarted: bool


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lease = Lease(path / "run.lock")
        self.log_path = path / "train.log"
        self.checkpoint_folder = checkpoint_folder(path)
        # States that only replay starts from: the run's first, and the one before a divergence.
        self.replay_folder = path / "replay"
        self._marker = marker_path(path)
        self._state = path / "run.state"
        self._stop_request = path / "run.stop"
        self._reached = path / "run.step"
        self._config = path / "config.yaml"
        self._metrics = metrics_path(path)
        self._failures = path / "failures.jsonl"

    def checkpoints(self) -> dict[int, Path]:
        return checkpoints_in(self.checkpoint_folder)

    def is_run(self) -> bool:
        return self._marker.exists() or bool(self.checkpoints())

    def check_is_run(self) -> None:
        if not self.is_run():
            raise InputError(f"{self.path}: not a run directory")
        self.marker()

    def check_usable(self) -> None:
        """Refuses a folder in which a job would write over something."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path}: is a file, and --out takes a folder")
        if not self.is_run():
            for foreign in filter(Path.exists, (self._config, self._metrics)):
                raise InputError(
                    f"{foreign}: is not part of a kilonet run, and would be overwritten; choose another --out"
                )
        # In this order, as a live job may be making its first save.
        if self._has_saved() and not self.checkpoints() and latest_record(self.path, "train"):
            raise InputError(
                f"{self.path}: holds the records of a run whose checkpoints are gone, and a new run would write over "
                "them. Put a checkpoint back to go on, choose another --out, or remove the folder"
            )

    def check_free(self, own_token: str | None = None) -> None:
        """Refuses a run that a live job holds. Waits where that job may have just died."""

        def say_why(holder: Holder) -> None:
            logger.info(f"{self.path}: waiting up to {SILENCE_S:.0f} s to see whether {holder.name} is still alive")

        is_own = own_token and (found := self.lease.written()) and found.token == own_token
        if not is_own and (holder := self.lease.wait(PATIENCE_S, say_why)):
            raise in_use(self.path, holder)

    def marker(self) -> Marker:
        if not self._marker.exists():
            return Marker()
        content = self._marker.read_bytes()
        try:
            stored = migrations.current_run(json.loads(content), str(self._marker))
            return Marker(**stored)._replace(began=stored["began"] and Beginning(**stored["began"]))
        except migrations.NewerFormatError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{self._marker}: is not a kilonet run's; choose another folder") from None

    def recorded_data(self) -> Path:
        recorded = self.marker().data
        if recorded is None or not may_exist(Path(recorded)):
            where = f"its data is no longer at {recorded}" if recorded else "it does not say where its data is"
            raise InputError(f"{self.path}: {where}; give --data PATH")
        return Path(recorded)

    def recorded_val(self, data: Path) -> Path | None:
        """If it lay within the data, it has moved with that."""
        marker = self.marker()
        if marker.val is None or marker.data is None:
            return None
        path = Path(marker.val)
        if path.is_relative_to(marker.data) and may_exist(moved := data / path.relative_to(marker.data)):
            return moved
        if not may_exist(path):
            raise InputError(f"{self.path}: its validation split is no longer at {path}; give --val PATH")
        return path

    def state(self) -> str | None:
        return self._state.read_text("utf-8").strip() if self._state.exists() else None

    def reached_step(self) -> int:
        """The last update that the last job is known to have made."""
        logged, noted = latest_record(self.path, "train"), self._reached.read_bytes() if self._reached.exists() else b""
        return max(logged["step"] if logged else 0, int(noted) if noted.strip().isdigit() else 0)

    def failures(self) -> list[Failure]:
        found = []
        for line in self._failures.read_bytes().splitlines() if self._failures.exists() else ():
            with suppress(ValueError, TypeError):  # a full disk may have cut it short
                found.append(Failure(**json.loads(line)))
        return found

    def request_stop(self) -> None:
        with writing(self._stop_request):
            self._stop_request.touch()

    def is_asked_to_stop(self) -> bool:
        return self._stop_request.exists()

    def _has_saved(self) -> bool:
        if (has_saved := self.marker().has_saved) is not None:
            return has_saved
        has_ended_well = self.state() in (State.FINISHED, State.STOPPED, State.INTERRUPTED)
        return has_ended_well or latest_record(self.path, "val") is not None


def in_use(path: Path, holder: Holder) -> InputError:
    return InputError(
        f"{path}: is locked by a job that is still running ({holder.name}). "
        "End it with `kilonet stop`, or choose another --out"
    )
