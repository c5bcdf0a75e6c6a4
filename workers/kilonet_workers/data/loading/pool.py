"""A rank's loader processes, and the memory that it shares with them."""

import mmap
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import Pipe
from typing import Any, Self, TypeVar

from kilonet_workers.data.loading import worker
from kilonet_workers.data.loading.worker import Task
from kilonet_workers.distributed.job import Job
from kilonet_workers.distributed.supervision import signals

_TASKS_AHEAD = 3

Result = TypeVar("Result")


class _Worker:
    """One loader process and the socket to it. Results come back in the order of the tasks."""

    def __init__(self, memory_descriptor: int) -> None:
        self._connection, child_end = Pipe()
        descriptors = child_end.fileno(), memory_descriptor
        with child_end, signals.held():  # the child keeps the stop signals blocked, as its rank handles them
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {worker.__name__} import serve; serve(*{descriptors})"],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
        self._sent = self._received = 0
        self._results: dict[int, Any] = {}

    def submit(self, task: Task[Result]) -> Callable[[], Result]:
        try:
            self._connection.send(task)
        except ConnectionError:
            raise self._exit_error() from None
        self._sent += 1
        return partial(self._wait, self._sent)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self._connection.close()

    def _wait(self, ticket: int) -> Any:
        while self._received < ticket:
            try:
                self._results[self._received + 1] = self._connection.recv()
            except (EOFError, ConnectionError):
                raise self._exit_error() from None
            self._received += 1
        result = self._results.pop(ticket)
        if isinstance(result, Exception):
            raise result
        return result

    def _exit_error(self) -> ChildProcessError:
        return ChildProcessError(f"loader process {self.process.pid} ended with status {self.process.wait()}")


class Pool:
    """A rank's loader processes, which run tasks, and `memory_bytes` of memory that they share with it.

    With no workers, each task runs in this process when its result is requested, as with `num_workers=0` in PyTorch.
    """

    def __init__(self, workers: int, memory_bytes: int = 1) -> None:
        with ExitStack() as cleanup:
            # Anonymous memory, so that not even SIGKILL can leave any behind.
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
        self.width = max(workers, 1)  # how many tasks run at once
        self._submitted = 0

    @property
    def processes(self) -> list[subprocess.Popen[bytes]]:
        return [worker.process for worker in self._workers]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_workers()

    def submit(self, task: Task[Result]) -> Callable[[], Result]:
        """Sends a task to the next worker, round-robin. Returns a function that waits for its result."""
        if not self._workers:
            return partial(task.perform, [location.read for location in task.locations], self.memory)
        self._submitted += 1
        return self._workers[self._submitted % self.width].submit(task)

    def on_each(self, task: Task[Result]) -> list[Result]:
        """Runs the task once in every worker."""
        return [wait() for wait in [self.submit(task) for _ in range(self.width)]]

    def map(self, tasks: Iterable[Task[Result]]) -> Iterator[Result]:
        """Yields the tasks' results in order, keeping a few tasks queued for each worker."""
        pending: deque[Callable[[], Result]] = deque()
        for task in tasks:
            pending.append(self.submit(task))
            if len(pending) > _TASKS_AHEAD * self.width:
                yield pending.popleft()()
        while pending:
            yield pending.popleft()()

    def _stop_workers(self) -> None:
        for started in self._workers:
            started.stop()


@contextmanager
def open_pool(job: Job, workers: int | None) -> Iterator[Pool]:
    """Starts a pool that the job's watchdog watches, by default with one process for each of the rank's cores."""
    with Pool(job.cores if workers is None else workers) as pool, job.watchdog.watching("loader", pool.processes):
        yield pool
