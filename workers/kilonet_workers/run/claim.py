"""Writes a run's files. Only the job that has claimed the directory, by taking its lease, may do so."""

import json
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import takewhile
from pathlib import Path

import yaml

from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.formats import migrations
from kilonet.formats.files import (
    flush_to_disk,
    naming_write_errors,
    open_atomically,
    remove_unfinished,
    write_atomically,
)
from kilonet.formats.records import read_records
from kilonet.formats.runs import checkpoint_name
from kilonet.formats.snapshot import Snapshot, write_checkpoint
from kilonet.host.formatting import printable
from kilonet.host.storage_faults import retrying
from kilonet_workers.run.directory import LEASE_TIMEOUT_S, Failure, RunDirectory, RunInfo, State, in_use_error


class LostClaimError(InputError):
    """Another job has taken the run over, or the run was removed. This job must end, and must not retry."""


@contextmanager
def claim(path: Path, token: str | None = None) -> Iterator["ClaimedRun"]:
    """Creates the run directory if needed and holds its lease. Folders that it created go again if left empty.

    With --restarts, the process that started this job has already done that, and passes its lease's `token`.
    """
    with ExitStack() as cleanup:
        with naming_write_errors(path):
            if not token:
                missing = list(takewhile(lambda folder: not folder.exists(), (path, *path.parents)))
                for folder in reversed(missing):
                    folder.mkdir(exist_ok=True)
                    cleanup.callback(_remove_if_empty, folder)
            descriptor = os.open(path, os.O_PATH | os.O_DIRECTORY)
            cleanup.callback(os.close, descriptor)
        run = ClaimedRun(path, descriptor, token)
        cleanup.callback(run.close)
        with run.naming():
            if not token:
                run.take_lease()
                run.drop_stop_request()
            yield run


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


class ClaimedRun(RunDirectory):
    """A run directory that this job may write to. `claim` makes one.

    `path` is /proc/self/fd/N, for an open descriptor of the directory. So the job keeps writing to the directory that
    it claimed even if that is renamed, and never to a new one of the same name. Messages use `shown_path`.

    Each write first checks that no other job has taken the run over, which happens if this one's heartbeat stops.
    """

    def __init__(self, given_path: Path, descriptor: int, token: str | None) -> None:
        super().__init__(Path(f"/proc/self/fd/{descriptor}"))
        self._given_path, self.token = given_path, token
        self._has_recorded_save = False
        self._pending_records: list[str] = []  # lines that have not reached metrics.jsonl yet
        self._pending_offset: int | None = None  # where a failed write of them began, and may have left a fragment
        self._records_lock = threading.Lock()
        self._step_descriptor: int | None = None

    @property
    def has_moved(self) -> bool:
        """Whether the directory has been renamed or removed since it was claimed."""
        return not (self._given_path.exists() and self._given_path.samefile(self.path))

    @property
    def shown_path(self) -> Path:
        """The path for messages: the one that the user gave, or the new one if the directory has moved."""
        with suppress(OSError):
            if self.has_moved:
                return Path(str(self.path.readlink()).removesuffix(" (deleted)"))
        return self._given_path

    def shown(self, text: object) -> str:
        """The text with the /proc path replaced by `shown_path`."""
        return str(text).replace(str(self.path), str(self.shown_path))

    @contextmanager
    def naming(self) -> Iterator[None]:
        """Replaces the /proc path by `shown_path` in any error that is raised inside the block."""
        try:
            yield
        except (InputError, OSError) as error:
            if isinstance(error, OSError) and error.filename:
                error.filename = self.shown(error.filename)
            elif len(error.args) == 1:
                error.args = (self.shown(error),)
            raise

    @contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        """Wraps every write: checks the claim first, and makes an error name `path` as the user knows it."""
        with self.naming(), naming_write_errors(path):
            self.check_claim()
            yield

    def check_claim(self) -> None:
        """Raises LostClaimError if the run no longer belongs to this job."""
        holder = self.lease.read()
        # A user may have removed run.lock, thinking it stale. run.json has the token too.
        current_token = holder.token if holder else self.info().job
        if current_token != self.token:
            what = f"has been taken over by {holder.name}" if holder else "has been removed or taken over"
            raise LostClaimError(f"{self.shown_path}: {what}, so this job ends without writing to it")

    def take_lease(self) -> None:
        """Takes or renews the lease with a new token, so that no rank with an earlier token can write."""
        with naming_write_errors(self.lease.path):
            if not retrying(self.lease.renew):
                self.lease.release()
                if holder := retrying(lambda: self.lease.take(LEASE_TIMEOUT_S)):
                    raise in_use_error(self.path, holder)
        self.token = self.lease.token

    def drop_stop_request(self) -> None:
        """Removes a run.stop that was meant for an earlier job."""
        with self.writing(self._stop_path):
            self._stop_path.unlink(missing_ok=True)

    def close(self) -> None:
        if self._step_descriptor is not None:
            with suppress(OSError):
                os.close(self._step_descriptor)
        self.lease.release()

    def begin(self, recipe: Recipe, step: int, info: RunInfo) -> None:
        """Prepares the files for training on from `step`. Later records are dropped, as their updates are redone."""
        for folder in (self.checkpoint_folder, self.replay_folder):
            with self.writing(folder):
                folder.mkdir(exist_ok=True)
                remove_unfinished(folder, "step-")
                tempfile.TemporaryFile(dir=folder).close()  # better to fail now than at the first save
        with self.writing(self.path):
            replaced = self._info_path, self._state_path, self._metrics_path, self._config_path
            remove_unfinished(self.path, *(path.name for path in replaced))
            self._step_path.unlink(missing_ok=True)
            # Before run.json names this job, so that an earlier job's final state is never taken for this one's.
            self.set_state(State.RUNNING)
            self._write_info(info._replace(job=self.token, has_saved=bool(self.checkpoints())))
            with open_atomically(self._metrics_path) as file:
                file.writelines(line for line, _ in read_records(self.path, step))
            write_atomically(self._config_path, yaml.safe_dump(recipe.as_stored(), sort_keys=False).encode())

    def save(self, snapshot: Snapshot, folder: Path) -> Path:
        """Writes a checkpoint into `checkpoint_folder` or `replay_folder`, and returns its path."""
        path = folder / checkpoint_name(snapshot.step)

        def write() -> None:
            with self.writing(path):
                write_checkpoint(path, snapshot)
                if folder == self.checkpoint_folder and not self._has_recorded_save:
                    self._write_info(self.info()._replace(has_saved=True))

        retrying(write)
        return path

    def set_state(self, state: State) -> None:
        retrying(lambda: self.publish(self._state_path, f"{state}\n".encode()))

    def publish(self, path: Path, content: bytes, *, private: bool = False) -> None:
        """Replaces a file atomically. Only its owner can read a `private` one."""
        with self.writing(path):
            write_atomically(path, content, private=private)

    def record(self, **fields: object) -> None:
        """Appends a line to metrics.jsonl. If that raises, the line is kept and written before the next one."""
        with self._records_lock:
            self._pending_records.append(json.dumps(fields) + "\n")
            self._write_records()

    def flush_records(self) -> None:
        with self._records_lock, self.writing(self._metrics_path):
            self._write_records()
            flush_to_disk(self._metrics_path)

    def note_reached(self, step: int) -> None:
        """Writes run.step. This is called at every update, so the file stays open and is never synced to disk."""
        if self._step_descriptor is None:
            with self.writing(self._step_path):
                self._step_descriptor = os.open(self._step_path, os.O_WRONLY | os.O_CREAT, 0o666)
        os.pwrite(self._step_descriptor, b"%d\n" % step, 0)

    def note_failure(self, failure: Failure) -> None:
        self.append(self._failures_path, json.dumps(failure._asdict()))

    def log(self, text: str) -> None:
        """Appends a line to train.log, after the time."""
        self.append(self.log_path, f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S}  {printable(text)}")

    def append(self, path: Path, line: str) -> None:
        with self.writing(path), path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def _write_info(self, info: RunInfo) -> None:
        stored = {migrations.VERSION_KEY: migrations.RUN_VERSION} | info._asdict()
        stored["began"] = info.began._asdict() if info.began else None
        write_atomically(self._info_path, json.dumps(stored).encode() + b"\n")
        self._has_recorded_save = bool(info.has_saved)

    def _write_records(self) -> None:
        with self.writing(self._metrics_path), self._metrics_path.open("ab") as file:
            if self._pending_offset is None or self._pending_offset > file.tell():
                self._pending_offset = file.tell()
            elif self._pending_offset < file.tell():
                file.truncate(self._pending_offset)  # drops the fragment
            file.write("".join(self._pending_records).encode())
        self._pending_records, self._pending_offset = [], None
