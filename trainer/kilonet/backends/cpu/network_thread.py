"""The CPU's NETWORK stream. MPI makes progress only while it is being called, so that takes a thread."""

import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from kilonet.backends.base import Call

# A socket's buffer holds about this much of a 10 Gbit/s link's traffic.
_PAUSE_S = 0.001


class NetworkThread:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "kilonet-network")
        self._queued: deque[Future[object]] = deque()
        self._is_awaited = threading.Event()

    def queueing(self, call: Call) -> Call:
        return partial(self._queue, call)

    def pause(self) -> bool:
        """Leaves the core to backward for a moment. Returns False, and at once, when backward has ended."""
        return not self._is_awaited.wait(_PAUSE_S)

    def wait(self) -> None:
        self._is_awaited.set()
        try:
            while self._queued:
                self._queued.popleft().result()
        finally:
            self._is_awaited.clear()

    def _queue(self, call: Call) -> None:
        self._queued.append(self._thread.submit(call))
