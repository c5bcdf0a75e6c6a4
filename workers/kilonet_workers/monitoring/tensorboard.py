"""A run's records as TensorBoard's events. The home of tensorboardX, of which only the file format is used."""

import time
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

from kilonet.errors import InputError
from kilonet.formats.records import Record
from kilonet_workers.run.claim import ClaimedRun

_NOT_PLOTTED = ("kind", "step", "ranks", "images")


def check_tensorboard() -> None:
    if find_spec("tensorboardX") is None:
        raise InputError("--tensorboard: needs tensorboardX; pip install '.[tensorboard]'")


class Events:
    """Each job writes the whole history afresh, so that updates which were made again show once."""

    def __init__(self, run: ClaimedRun, earlier: Iterable[Record]) -> None:
        from tensorboardX.proto import event_pb2
        from tensorboardX.record_writer import RecordWriter

        self._run, self._folder, self._event = run, run.path / "tensorboard", event_pb2.Event
        with run.writing(self._folder):
            self._folder.mkdir(exist_ok=True)
            for old in self._folder.glob("events.out.tfevents.*.kilonet"):
                old.unlink()
            self._writer = RecordWriter(str(self._folder.absolute() / f"events.out.tfevents.{time.time():.6f}.kilonet"))
        self._write(file_version="brain.Event:2")
        # This makes a TensorBoard that is already watching forget what it has read.
        self._write(step=0, session_log={"status": event_pb2.SessionLog.START})
        for record in earlier:
            self.add(record)

    def add(self, record: Record) -> None:
        plotted = {
            key: value for key, value in record.items() if key not in _NOT_PLOTTED and isinstance(value, int | float)
        }
        values = [{"tag": f"{record['kind']}/{key}", "simple_value": value} for key, value in plotted.items()]
        self._write(step=record["step"], summary={"value": values})

    def _write(self, **fields: Any) -> None:
        with self._run.writing(self._folder):
            self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
            self._writer.flush()
