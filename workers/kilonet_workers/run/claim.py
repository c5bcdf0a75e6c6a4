"""Writing a run's files, which only the job that has claimed the directory does."""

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
from kilonet.formats.files import flush_to_disk, publish, publishing, writing
from kilonet.formats.records import read_records
from kilonet.formats.runs import checkpoint_name
from kilonet.formats.snapshot import Snapshot, write_checkpoint
from kilonet.host.formatting import printable
from kilonet.host.storage_faults import retrying
from kilonet_workers.run.directory import PATIENCE_S, Failure, Marker, RunDirectory, State, in_use


class LostClaimError(InputError):
    """No retry may take the run back."""


@contextmanager
def claim(path: Path, token: str | None = None) -> Iterator["ClaimedRun"]:
    """With a `token`, the relay that started this job already holds the lease for it."""
    with ExitStack() as held:
        with writing(path):
            if not token:
                for folder in reversed(list(takewhile(lambda folder: not folder.exists(), (path, *path.parents)))):
                    folder.mkdir(exist_ok=True)
                    held.callback(_remove_if_empty, folder)
            held.callback(os.close, descriptor := os.open(path, os.O_PATH | os.O_DIRECTORY))
        run = ClaimedRun(path, descriptor, token)
        held.callback(run.close)
        with run.naming():
            if not token:
                run.take_lease()
                run.drop_stop_request()
            yield run


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


class ClaimedRun(RunDirectory):
    """Its paths go through an open descriptor, so it stays the directory that was claimed even if that is renamed.

    Each write first makes sure that no other job has taken over, as one does from a job that has gone silent.
    """

    def __init__(self, named: Path, descriptor: int, token: str | None) -> None:
        super().__init__(Path(f"/proc/self/fd/{descriptor}"))
        self._named, self.token = named, token
        self._has_noted_a_save = False
        self._unwritten: list[str] = []
        self._torn_at: int | None = None  # where a write of those began, and may have left a part
        self._recording = threading.Lock()
        self._reached_descriptor: int | None = None

    @property
    def has_moved(self) -> bool:
        return not (self._named.exists() and self._named.samefile(self.path))

    @property
    def shown_path(self) -> Path:
        """As the user knows it, or where it has been moved to."""
        with suppress(OSError):
            if self.has_moved:
                return Path(str(self.path.readlink()).removesuffix(" (deleted)"))
        return self._named

    def shown(self, text: object) -> str:
        return str(text).replace(str(self.path), str(self.shown_path))

    @contextmanager
    def naming(self) -> Iterator[None]:
        """Puts the run's own path into errors."""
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
        with self.naming(), writing(path):
            self.check_claim()
            yield

    def check_claim(self) -> None:
        holder = self.lease.written()
        # A user may have removed the lease's file, thinking it stale.
        if (holder.token if holder else self.marker().job) != self.token:
            what = f"has been taken over by {holder.name}" if holder else "has been removed or taken over"
            raise LostClaimError(f"{self.shown_path}: {what}, so this job ends without writing to it")

    def take_lease(self) -> None:
        """With a new token, so that no rank with an earlier one can write."""
        with writing(self.lease.path):
            if not retrying(self.lease.renew):
                self.lease.release()
                if holder := retrying(lambda: self.lease.take(PATIENCE_S)):
                    raise in_use(self.path, holder)
        self.token = self.lease.token

    def drop_stop_request(self) -> None:
        with self.writing(self._stop_request):
            self._stop_request.unlink(missing_ok=True)

    def close(self) -> None:
        if self._reached_descriptor is not None:
            with suppress(OSError):
                os.close(self._reached_descriptor)
        self.lease.release()

    def begin(self, recipe: Recipe, step: int, marker: Marker) -> None:
        """Makes ready to go on after update `step`. Later records go, as those updates will be made again."""
        for folder in (self.checkpoint_folder, self.replay_folder):
            with self.writing(folder):
                folder.mkdir(exist_ok=True)
                for unfinished in folder.glob(".step-*.partial"):
                    unfinished.unlink()
                tempfile.TemporaryFile(dir=folder).close()  # better to fail now than at the first save
        with self.writing(self.path):
            self._reached.unlink(missing_ok=True)
            # Before the marker, so that an earlier job's end is never taken for this one's.
            self.set_state(State.RUNNING)
            self._write_marker(marker._replace(job=self.token, has_saved=bool(self.checkpoints())))
            with publishing(self._metrics) as file:
                file.writelines(line for line, _ in read_records(self.path, step))
            publish(self._config, yaml.safe_dump(recipe.as_stored(), sort_keys=False).encode())

    def save(self, snapshot: Snapshot, folder: Path) -> Path:
        path = folder / checkpoint_name(snapshot.step)

        def write() -> None:
            with self.writing(path):
                write_checkpoint(path, snapshot)
                if folder == self.checkpoint_folder and not self._has_noted_a_save:
                    self._write_marker(self.marker()._replace(has_saved=True))

        retrying(write)
        return path

    def set_state(self, state: State) -> None:
        retrying(lambda: self.publish(self._state, f"{state}\n".encode()))

    def publish(self, path: Path, content: bytes, *, private: bool = False) -> None:
        with self.writing(path):
            publish(path, content, private=private)

    def record(self, **fields: object) -> None:
        """One that cannot be written is kept, and goes before the next."""
        with self._recording:
            self._unwritten.append(json.dumps(fields) + "\n")
            self._write_records()

    def flush_records(self) -> None:
        with self._recording, self.writing(self._metrics):
            self._write_records()
            flush_to_disk(self._metrics)

    def note_reached(self, step: int) -> None:
        """At every update, so the file stays open and is never flushed."""
        if self._reached_descriptor is None:
            with self.writing(self._reached):
                self._reached_descriptor = os.open(self._reached, os.O_WRONLY | os.O_CREAT, 0o666)
        os.pwrite(self._reached_descriptor, b"%d\n" % step, 0)

    def note_failure(self, failure: Failure) -> None:
        self.append(self._failures, json.dumps(failure._asdict()))

    def log(self, text: str) -> None:
        self.append(self.log_path, f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S}  {printable(text)}")

    def append(self, path: Path, line: str) -> None:
        with self.writing(path), path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def _write_marker(self, marker: Marker) -> None:
        stored = marker._asdict() | {"began": marker.began and marker.began._asdict()}
        publish(self._marker, json.dumps({migrations.VERSION_KEY: migrations.RUN_VERSION} | stored).encode() + b"\n")
        self._has_noted_a_save = bool(marker.has_saved)

    def _write_records(self) -> None:
        with self.writing(self._metrics), self._metrics.open("ab") as file:
            if self._torn_at is None or self._torn_at > file.tell():
                self._torn_at = file.tell()
            elif self._torn_at < file.tell():
                file.truncate(self._torn_at)
            file.write("".join(self._unwritten).encode())
        self._unwritten, self._torn_at = [], None
