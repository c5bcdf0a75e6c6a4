"""Trains a sweep's runs one after another, each as a `kilonet train` of its own, so that one's failure is its own."""

import signal
import subprocess
import sys
from collections.abc import Sequence
from enum import Enum

from kilonet_workers.distributed.exit_status import INTERRUPTED, INTERRUPTED_UNSAVED
from kilonet_workers.distributed.supervision import signals
from kilonet_workers.monitoring.run_log import logger
from kilonet_workers.run.directory import RunDirectory, State
from kilonet_workers.sweep.planning import SweptRun


class Result(Enum):
    DONE = "done"
    DIVERGED = "diverged"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    IN_USE = "with another job"
    NOT_STARTED = "not started"


class Runner:
    """Creating it takes over the process's stop signals. One goes to the current run, and no further run starts."""

    def __init__(self, arguments: Sequence[str]) -> None:
        """`arguments` are those of `kilonet train` that all runs share."""
        self._command = [sys.executable, "-P", "-m", "kilonet_workers", "train", *arguments]
        self._process: subprocess.Popen[bytes] | None = None
        self._received: list[int] = []
        for number in signals.STOP_SIGNALS:
            signal.signal(number, self._handle_signal)

    def train(self, runs: Sequence[SweptRun]) -> list[Result]:
        results = []
        for number, run in enumerate(runs, start=1):
            result = _result_without_training(run)
            if self._received:
                results.append(result or Result.NOT_STARTED)
                continue
            skipped = f"; {result.value}, so it is skipped" if result else ""
            logger.info(f"run {number} of {len(runs)}: {' '.join(run.point)}{skipped}")
            results.append(result or self._train(run))
        return results

    def _train(self, run: SweptRun) -> Result:
        self._process = signals.start_apart([*self._command, *run.point, f"--out={run.path}"])
        if self._received:  # it came while there was no process to pass it to
            self._process.send_signal(signal.SIGTERM)
        status, directory = self._process.wait(), RunDirectory(run.path)
        if status == 0:
            return Result.DONE
        if self._received or status in (INTERRUPTED, INTERRUPTED_UNSAVED):
            return Result.INTERRUPTED
        if directory.lease.holder():
            return Result.IN_USE
        if status < 0:
            logger.warning(f"{run.path}: its job was killed by signal {-status}")
        return Result.DIVERGED if directory.state() == State.DIVERGED else Result.FAILED

    def _handle_signal(self, number: int, _: object) -> None:
        self._received.append(number)
        if self._process:
            self._process.send_signal(number)


def _result_without_training(run: SweptRun) -> Result | None:
    directory = RunDirectory(run.path)
    if not run.has_work:
        return Result.DONE
    if directory.lease.holder():
        return Result.IN_USE
    # It would diverge again at the same step. Without a checkpoint, nothing has shown that it is still the same run.
    return Result.DIVERGED if directory.state() == State.DIVERGED and directory.checkpoints() else None
