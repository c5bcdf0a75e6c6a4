"""Reads files on threads before they are needed, within a memory budget."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from queue import SimpleQueue

from kilonet_workers.data.location import Location

# Enough to hide 5 ms a read at several thousand images a second.
_THREADS = 16
_BUDGET_BYTES = 64 << 20


class ReadAhead:
    """A queue of files that are read in the background, and taken in the order in which they were added.

    Reads start as long as the files not yet taken fit in `budget_bytes`. The next file is always read, however large.
    """

    def __init__(self, budget_bytes: int = _BUDGET_BYTES) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[Location] = deque()
        self._started: deque[tuple[Future[bytes], int]] = deque()
        self._free_bytes = budget_bytes
        self._requests: SimpleQueue[tuple[Location, Future[bytes]]] = SimpleQueue()
        # Not a ThreadPoolExecutor: Python joins its threads at exit, and a read can hang for ever.
        for _ in range(_THREADS):
            threading.Thread(target=self._keep_reading, daemon=True).start()

    def add(self, locations: Sequence[Location]) -> None:
        with self._lock:
            self._waiting += locations
            self._start_reads()

    def take(self) -> Future[bytes]:
        with self._lock:
            read, size = self._started.popleft()
            self._free_bytes += size
            self._start_reads()
        return read

    def _start_reads(self) -> None:
        while self._waiting and (not self._started or self._waiting[0].size <= self._free_bytes):
            location = self._waiting.popleft()
            self._free_bytes -= location.size
            read: Future[bytes] = Future()
            self._started.append((read, location.size))
            self._requests.put((location, read))

    def _keep_reading(self) -> None:
        while True:
            _read_into(*self._requests.get())


def _read_into(location: Location, future: Future[bytes]) -> None:
    try:
        future.set_result(location.read())
    except Exception as error:
        future.set_exception(error)
