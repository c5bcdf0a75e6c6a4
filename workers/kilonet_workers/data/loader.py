"""Decodes micro-batches in other processes, ahead of the step that needs them."""

import math
import mmap
import os
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from multiprocessing import Pipe
from typing import NamedTuple, Self

import numpy as np

from kilonet.errors import InputError
from kilonet.graph.tensor import HostArray
from kilonet.images.transforms import Crop
from kilonet_workers.data.sampling import Draw
from kilonet_workers.data.split import Split
from kilonet_workers.data.worker import Task, perform
from kilonet_workers.supervision import signals

_RUN_AHEAD = 4
# Validation runs while the training stream holds the next epoch's first micro-batches.
_STREAMS = 2


class Batch(NamedTuple):
    """Always a full micro-batch, of which the first `len(draw.indices)` rows count."""

    images: HostArray
    labels: HostArray
    draw: Draw


class _Worker:
    """Answers come back in the order of the tasks."""

    def __init__(self, memory_descriptor: int) -> None:
        self._connection, theirs = Pipe()
        descriptors = theirs.fileno(), memory_descriptor
        program = "from kilonet_workers.data.worker import serve; serve()"
        with theirs, signals.held():  # and held for good in the child: they are the rank's to answer
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", program, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
        self._sent = self._answered = 0
        self._problems: dict[int, str] = {}

    def submit(self, task: Task) -> int:
        try:
            self._connection.send(task)
        except ConnectionError:
            raise self._death() from None
        self._sent += 1
        return self._sent

    def wait(self, ticket: int) -> str | None:
        while self._answered < ticket:
            try:
                problem = self._connection.recv()
            except (EOFError, ConnectionError):
                raise self._death() from None
            self._answered += 1
            if problem:
                self._problems[self._answered] = problem
        return self._problems.pop(ticket, None)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self._connection.close()

    def _death(self) -> ChildProcessError:
        return ChildProcessError(f"loader process {self.process.pid} ended with status {self.process.wait()}")


class Loader:
    """Each micro-batch is shared out among all the workers. With none, this process decodes, for debugging."""

    def __init__(self, micro_batch: int, image_size: int, workers: int) -> None:
        self.micro_batch = micro_batch
        shape = (_STREAMS * _RUN_AHEAD, micro_batch, image_size, image_size, 3)
        with ExitStack() as cleanup:
            # Memory without a name, so that not even SIGKILL can leave any behind.
            descriptor = os.memfd_create("kilonet-loader")
            cleanup.callback(os.close, descriptor)
            os.ftruncate(descriptor, math.prod(shape))
            self._memory = mmap.mmap(descriptor, 0)
            self._workers = [_Worker(descriptor) for _ in range(min(workers, micro_batch))]
        self._slots: HostArray = np.ndarray(shape, np.uint8, self._memory)
        self._free_slots = list(range(len(self._slots)))

    @property
    def processes(self) -> list[subprocess.Popen[bytes]]:
        return [worker.process for worker in self._workers]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers:
            worker.stop()

    def stream(self, split: Split, crop: Crop, draws: Iterator[Draw]) -> Iterator[Batch]:
        """A batch's images are valid until the next one is asked for."""
        ahead: deque[tuple[int, Draw, list[tuple[_Worker, int]]]] = deque()
        while True:
            for draw in islice(draws, (_RUN_AHEAD if self._workers else 1) - len(ahead)):
                slot = self._free_slots.pop()
                ahead.append((slot, draw, self._start(slot, split, crop, draw)))
            if not ahead:
                return
            slot, draw, tickets = ahead.popleft()
            for worker, ticket in tickets:
                _raise_if(worker.wait(ticket))
            yield Batch(self._slots[slot], np.resize(split.labels[draw.indices], self.micro_batch), draw)
            self._free_slots.append(slot)

    def _start(self, slot: int, split: Split, crop: Crop, draw: Draw) -> list[tuple[_Worker, int]]:
        tasks = []
        for rows in np.array_split(np.arange(len(draw.indices)), max(len(self._workers), 1)):
            if rows.size:
                locations = [split.location(index) for index in draw.indices[rows]]
                tasks.append(
                    Task(slot * self.micro_batch + int(rows[0]), locations, draw.augment_keys[rows].tolist(), crop)
                )
        if not self._workers:
            _raise_if(perform(tasks[0], self._memory))
        return [(worker, worker.submit(task)) for worker, task in zip(self._workers, tasks, strict=False)]


def _raise_if(problem: str | None) -> None:
    if problem:
        raise InputError(problem)
