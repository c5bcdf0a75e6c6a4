"""The CPU's NETWORK stream, which runs allreduces.

MPI progresses only while it is being called, so it needs a thread.
"""

import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from kilonet.backends.base import Call

# A socket's buffer holds about this much of a 10 Gbit/s link's traffic.
_PAUSE_S = 0.001


class NetworkThread:
    """Runs queued calls in order on one background thread."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "kilonet-network")
        self._queued: deque[Future[object]] = deque()
        self._is_awaited = threading.Event()

    def deferred(self, call: Call) -> Call:
        """Returns a call that queues the given one and does not wait for it."""
        return partial(self._queue, call)

    def pause(self) -> bool:
        """Sleeps for a moment, to leave the core to backward. Returns False at once if backward has ended."""
        return not self._is_awaited.wait(_PAUSE_S)

    def wait(self) -> None:
        """Waits for all the queued calls, and raises any error of theirs."""
        self._is_awaited.set()
        try:
            while self._queued:
                self._queued.popleft().result()
        finally:
            self._is_awaited.clear()

    def _queue(self, call: Call) -> None:
        self._queued.append(self._thread.submit(call))
