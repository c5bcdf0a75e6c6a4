"""A loader process: fills its parent's shared memory as asked, and ends with its parent.

It is a new interpreter, not a fork, which MPI and CUDA would not survive, and it loads neither.
"""

import math
import mmap
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

from kilonet.errors import InputError
from kilonet.images.transforms import Crop
from kilonet_workers.data.samples import Location, load_samples
from kilonet_workers.supervision import signals


class Task(NamedTuple):
    first_row: int  # in the shared memory, taken as rows of one image each
    locations: list[Location]
    keys: list[int]
    crop: Crop


def perform(task: Task, memory: mmap.mmap) -> str | None:
    """Returns what was wrong with an image, if anything."""
    shape = (task.crop.size, task.crop.size, 3)
    images = np.ndarray((len(task.locations), *shape), np.uint8, memory, task.first_row * math.prod(shape))
    try:
        load_samples(task.locations, task.keys, task.crop, images)
    except InputError as error:
        return str(error)
    return None


def serve() -> None:
    socket_descriptor, memory_descriptor = map(int, sys.argv[1:])
    signals.die_with_parent()  # a loader that is stuck in a read would never see its socket close
    parent, memory = Connection(socket_descriptor), mmap.mmap(memory_descriptor, 0)
    with suppress(EOFError, ConnectionError):
        while True:
            parent.send(perform(parent.recv(), memory))
