"""The callback that writes a run's metrics for TensorBoard, through tensorboardX."""

from importlib.util import find_spec
from typing import Any

from kilonet.errors import InputError
from kilonet.formats.records import Record, read_records
from kilonet_workers.monitoring.callbacks import Callback, LoggedStep, TrainingPlan, Validation
from kilonet_workers.run.claim import ClaimedRun

_NOT_PLOTTED = ("kind", "step", "ranks", "images")
_SUFFIX = ".kilonet"
# If a write fails on tensorboardX's own thread, that thread dies and `add_scalar` then blocks for ever. So the thread
# must only fill the file's buffer: it never flushes, and its queue holds less than the buffer. We flush, and stop at
# the first error.
_WRITER_OPTIONS = {"flush_secs": 1_000_000, "max_queue": 24}


def check_tensorboard() -> None:
    if find_spec("tensorboardX") is None:
        raise InputError("--tensorboard: needs tensorboardX; pip install '.[tensorboard]'")


class TensorBoardLogger(Callback):
    """Writes each record of metrics.jsonl as scalars in RUN/tensorboard.

    Each job rewrites the whole history, so that a step that was made twice shows once.
    """

    output = "TensorBoard's events"

    def __init__(self, run: ClaimedRun) -> None:
        self._run, self._folder = run, run.path / "tensorboard"
        self._writer: Any = None
        self._has_failed = False

    def on_start(self, plan: TrainingPlan) -> None:
        from tensorboardX import SummaryWriter

        with self._run.writing(self._folder):
            for old in self._folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
                old.unlink()
            # The purge makes a TensorBoard that is already watching forget what it has read.
            self._writer = SummaryWriter(str(self._folder), purge_step=0, filename_suffix=_SUFFIX, **_WRITER_OPTIONS)
        for _, record in read_records(self._run.path):
            self._add(record)

    def on_log(self, logged: LoggedStep) -> None:
        self._add(logged.record)

    def on_validation(self, validation: Validation) -> None:
        self._add(validation.record)

    def close(self) -> None:
        if self._writer:
            with self._run.writing(self._folder):
                self._writer.close()

    def _add(self, record: Record) -> None:
        if self._writer is None or self._has_failed:
            return
        self._has_failed = True  # unless all of the following succeeds
        with self._run.writing(self._folder):
            for key, value in record.items():
                if key.rpartition("/")[2] not in _NOT_PLOTTED and isinstance(value, int | float):
                    self._writer.add_scalar(f"{record['kind']}/{key}", value, record["step"])
            self._writer.flush()
        self._has_failed = False
