"""A rank's loader processes, and the memory that it shares with them."""

import mmap
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from multiprocessing import Pipe
from typing import Any, Self, TypeVar

from kilonet_workers.data.loading import worker
from kilonet_workers.data.loading.worker import Task
from kilonet_workers.distributed.supervision import signals

_TASKS_AHEAD = 3

Answer = TypeVar("Answer")


class _Worker:
    """Answers come back in the order of the tasks."""

    def __init__(self, memory_descriptor: int) -> None:
        self._connection, theirs = Pipe()
        descriptors = theirs.fileno(), memory_descriptor
        with theirs, signals.held():  # and held for good in the child: they are the rank's to answer
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {worker.__name__} import serve; serve(*{descriptors})"],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
        self._sent = self._answered = 0
        self._answers: dict[int, Any] = {}

    def submit(self, task: Task[Answer]) -> Callable[[], Answer]:
        try:
            self._connection.send(task)
        except ConnectionError:
            raise self._death() from None
        self._sent += 1
        return partial(self._wait, self._sent)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self._connection.close()

    def _wait(self, ticket: int) -> Any:
        while self._answered < ticket:
            try:
                self._answers[self._answered + 1] = self._connection.recv()
            except (EOFError, ConnectionError):
                raise self._death() from None
            self._answered += 1
        answer = self._answers.pop(ticket)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _death(self) -> ChildProcessError:
        return ChildProcessError(f"loader process {self.process.pid} ended with status {self.process.wait()}")


class Pool:
    """With no workers, this process does each task when its answer is asked for, for debugging."""

    def __init__(self, workers: int, memory_bytes: int = 1) -> None:
        with ExitStack() as cleanup:
            # Memory without a name, so that not even SIGKILL can leave any behind.
            descriptor = os.memfd_create("kilonet-loader")
            cleanup.callback(os.close, descriptor)
            os.ftruncate(descriptor, memory_bytes)
            self.memory = mmap.mmap(descriptor, 0)
            self._workers: list[_Worker] = []
            try:
                for _ in range(workers):
                    self._workers.append(_Worker(descriptor))
            except BaseException:
                self._stop_workers()
                raise
        self.width = max(workers, 1)
        self._submitted = 0

    @property
    def processes(self) -> list[subprocess.Popen[bytes]]:
        return [worker.process for worker in self._workers]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_workers()

    def submit(self, task: Task[Answer]) -> Callable[[], Answer]:
        """To each worker in turn. Returns the call that waits for the answer."""
        if not self._workers:
            return partial(task.perform, [location.read for location in task.locations], self.memory)
        self._submitted += 1
        return self._workers[self._submitted % self.width].submit(task)

    def map(self, tasks: Iterable[Task[Answer]]) -> Iterator[Answer]:
        ahead: deque[Callable[[], Answer]] = deque()
        for task in tasks:
            ahead.append(self.submit(task))
            if len(ahead) > _TASKS_AHEAD * self.width:
                yield ahead.popleft()()
        while ahead:
            yield ahead.popleft()()

    def _stop_workers(self) -> None:
        for started in self._workers:
            started.stop()
