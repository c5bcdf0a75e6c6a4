"""A loader process: reads ahead on threads, does its parent's tasks in order, and ends with its parent.

It is a new interpreter, not a fork, which MPI and CUDA would not survive, and it loads neither.
"""

import mmap
import os
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from kilonet.errors import InputError
from kilonet.host.storage_faults import StorageError
from kilonet.images.decoding import BadImageError
from kilonet.images.transforms import Crop
from kilonet_workers.data.loading.read_ahead import ReadAhead
from kilonet_workers.data.location import Location
from kilonet_workers.distributed.supervision import signals

Answer_co = TypeVar("Answer_co", covariant=True)
Reads = Iterable[Callable[[], bytes]]


class Task(Protocol[Answer_co]):
    @property
    def locations(self) -> Sequence[Location]: ...

    def perform(self, reads: Reads, memory: mmap.mmap) -> Answer_co:
        """Each of `reads` gives its location's bytes, or raises what reading them raised."""


class Cropping(NamedTuple):
    locations: list[Location]
    keys: list[int]
    crop: Crop
    offset_bytes: int  # of the micro-batch in the shared memory
    first_row: int

    def perform(self, reads: Reads, memory: mmap.mmap) -> dict[int, str]:
        """Returns what was wrong with any bad images, by row. Those are left black."""
        shape, problems = (self.first_row + len(self.keys), *self.crop.shape), {}
        images = np.ndarray(shape, self.crop.dtype, memory, self.offset_bytes)
        for row, (location, key, read) in enumerate(zip(self.locations, self.keys, reads, strict=True), self.first_row):
            try:
                images[row] = self.crop.of_file(read(), str(location), key)
            except BadImageError as error:
                images[row], problems[row] = 0, str(error)
        return problems


def serve() -> None:
    socket_descriptor, memory_descriptor = map(int, sys.argv[1:])
    signals.die_with_parent()  # a loader that is stuck in a read would never see its socket close
    parent, memory = Connection(socket_descriptor), mmap.mmap(memory_descriptor, 0)
    tasks: SimpleQueue[Task[Any]] = SimpleQueue()
    ahead = ReadAhead()
    threading.Thread(target=_receive, args=(parent, tasks, ahead), daemon=True).start()
    with suppress(ConnectionError):
        while True:
            task = tasks.get()
            reads = (ahead.take().result for _ in task.locations)
            try:
                answer = task.perform(reads, memory)
            except (InputError, StorageError) as error:
                answer = error
            deque(reads, maxlen=0)  # those that a failed task left
            parent.send(answer)


def _receive(parent: Connection, tasks: SimpleQueue[Task[Any]], ahead: ReadAhead) -> None:
    try:
        while True:
            task = parent.recv()
            ahead.add(task.locations)
            tasks.put(task)
    except (EOFError, ConnectionError):
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # or the main thread would wait for tasks for ever
