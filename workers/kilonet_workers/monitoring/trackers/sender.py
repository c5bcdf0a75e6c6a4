"""The process that follows a run's metrics.jsonl and gives each record to a tracker's client.

Its rank writes two lines to its standard input: its task, and at last how the job ended. It answers with JSON lines
that each have one of the keys "bookmark", "location", "error" and "finished".
"""

import json
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import BinaryIO, NamedTuple, cast

from kilonet.formats.records import Record
from kilonet_workers.monitoring.trackers.client import Bookmark, Client, Description, Ending

_POLL_S = 0.5
_RETRY_S = 30.0
_BATCH_RECORDS = 50  # few enough for one request to MLflow


class Task(NamedTuple):
    tracker: str
    description: Description
    bookmark: Bookmark
    metrics_descriptor: int
    closing_s: float  # how long the sender may outlive the job


class _Sender:
    def __init__(self, task: Task, answers: BinaryIO) -> None:
        self._task, self._answers, self._bookmark = task, answers, task.bookmark
        self._metrics = os.fdopen(task.metrics_descriptor, "rb")
        self._has_ended = threading.Event()
        self._ending: Ending = "failed"

    def watch_rank(self) -> None:
        """Runs in a thread, so that a client that hangs cannot outlive a rank that was killed."""
        self._ending = cast(Ending, os.read(0, 64).decode().strip() or "failed")
        self._has_ended.set()
        time.sleep(self._task.closing_s)
        os.killpg(0, signal.SIGKILL)

    def run(self) -> None:
        """Tries until the job has ended, so that a server that comes back gets all that it missed."""
        while True:
            is_last_try = self._has_ended.is_set()
            try:
                return self._send_all()
            except Exception as error:
                self._answer(error=f"{type(error).__name__}: {error}")
            if is_last_try:
                return None
            self._has_ended.wait(_RETRY_S)

    def _send_all(self) -> None:
        client = _client_class(self._task.tracker)(self._task.description, self._bookmark)
        self._keep_bookmark(client)
        self._answer(location=client.location)
        client.log([])
        self._metrics.seek(0)
        while True:
            has_ended = self._has_ended.is_set()
            unsent = (new for new in self._new_records() if new["step"] > client.reached.get(new["kind"], -1))
            while batch := list(islice(unsent, _BATCH_RECORDS)):
                client.log(batch)
                client.reached = client.reached | {record["kind"]: record["step"] for record in batch}
                self._keep_bookmark(client)
            if has_ended:
                client.finish(self._ending)
                return self._answer(finished=True)
            self._has_ended.wait(_POLL_S)

    def _new_records(self) -> Iterator[Record]:
        while (line := self._metrics.readline()).endswith(b"\n"):
            yield json.loads(line)
        self._metrics.seek(-len(line), os.SEEK_CUR)  # the rest of that line is still to come

    def _keep_bookmark(self, client: Client) -> None:
        if (bookmark := client.bookmark()) != self._bookmark:
            self._bookmark = bookmark
            self._answer(bookmark=bookmark)

    def _answer(self, **fields: object) -> None:
        with suppress(BrokenPipeError):  # the rank was killed, and the tracker should still learn of that
            self._answers.write(json.dumps(fields).encode() + b"\n")


def _client_class(tracker: str) -> type[Client]:
    if tracker == "wandb":
        from kilonet_workers.monitoring.trackers.wandb_client import WandbClient

        return WandbClient
    from kilonet_workers.monitoring.trackers.mlflow_client import MlflowClient

    return MlflowClient


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # the clients print
    # Unbuffered, so that the second line is left for `watch_rank`.
    task = Task(*json.loads(os.fdopen(0, "rb", buffering=0, closefd=False).readline()))
    sender = _Sender(task._replace(description=Description(*task.description)), answers)
    threading.Thread(target=sender.watch_rank, daemon=True).start()
    sender.run()
