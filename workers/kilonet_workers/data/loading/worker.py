"""A loader process: it reads files ahead on threads, runs its rank's tasks in order, and ends with its rank.

It is a new interpreter and not a fork, which MPI and CUDA would not survive. It loads neither of them.
"""

import mmap
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

import numpy as np

from kilonet.errors import InputError
from kilonet.host.storage_faults import StorageError
from kilonet.images.decoding import BadImageError
from kilonet.images.transforms import RowWriter
from kilonet_workers.data.loading.read_ahead import ReadAhead
from kilonet_workers.data.location import Location
from kilonet_workers.distributed.supervision import signals

Result_co = TypeVar("Result_co", covariant=True)
Reads = Iterable[Callable[[], bytes]]


class Task(Protocol[Result_co]):
    """Work that a loader process does on some files. It is pickled to get there, and so is its result."""

    @property
    def locations(self) -> Sequence[Location]: ...

    def perform(self, reads: Reads, memory: mmap.mmap) -> Result_co:
        """Each of `reads` returns the bytes of the matching location, or raises the error from reading them."""


class CropTask(NamedTuple):
    """Decodes and crops consecutive rows of a micro-batch into the shared memory."""

    locations: list[Location]
    keys: list[int]  # each image's rng key
    crop: RowWriter
    offset_bytes: int  # of the micro-batch in the shared memory
    first_row: int

    def perform(self, reads: Reads, memory: mmap.mmap) -> dict[int, str]:
        """Returns the problem of each bad image, by its row. Those rows are left black."""
        problems = {}
        rows = np.ndarray(self.first_row + len(self.keys), self.crop.row_dtype, memory, self.offset_bytes)
        for row, (location, key, read) in enumerate(zip(self.locations, self.keys, reads, strict=True), self.first_row):
            try:
                self.crop.write_row(rows, row, read(), str(location), key)
            except BadImageError as error:
                self.crop.clear_row(rows, row)
                problems[row] = str(error)
        return problems


def serve(socket_descriptor: int, memory_descriptor: int) -> None:
    """The main function of a loader process. Returns when the rank hangs up, and raises any unexpected error.

    All the work is on daemon threads, and this one only waits for the first of them to end. So the process can exit
    even while a thread is stuck in a read or a send.
    """
    signals.die_with_parent()  # also covers a loader that is stopped, or stuck while it holds the GIL
    parent, memory = Connection(socket_descriptor), mmap.mmap(memory_descriptor, 0)
    tasks: SimpleQueue[Task[Any]] = SimpleQueue()
    read_ahead = ReadAhead()
    endings: SimpleQueue[BaseException] = SimpleQueue()

    def run(loop: Callable[[], NoReturn]) -> None:
        try:
            loop()
        except BaseException as error:
            endings.put(error)

    receiving = partial(_receive_tasks, parent, tasks, read_ahead)
    performing = partial(_perform_tasks, parent, tasks, read_ahead, memory)
    for loop in (receiving, performing):
        threading.Thread(target=run, args=(loop,), daemon=True).start()
    with suppress(_HungUpError):
        raise endings.get()


class _HungUpError(Exception):
    """The rank has closed its end of the socket."""


def _receive_tasks(parent: Connection, tasks: SimpleQueue[Task[Any]], read_ahead: ReadAhead) -> NoReturn:
    while True:
        try:
            task = parent.recv()
        except (EOFError, ConnectionError):
            raise _HungUpError from None
        read_ahead.add(task.locations)
        tasks.put(task)


def _perform_tasks(
    parent: Connection, tasks: SimpleQueue[Task[Any]], read_ahead: ReadAhead, memory: mmap.mmap
) -> NoReturn:
    while True:
        task = tasks.get()
        reads = (read_ahead.take().result for _ in task.locations)
        try:
            result = task.perform(reads, memory)
        except (InputError, StorageError) as error:
            result = error
        deque(reads, maxlen=0)  # discards the reads that a failed task did not take
        try:
            parent.send(result)
        except ConnectionError:
            raise _HungUpError from None
