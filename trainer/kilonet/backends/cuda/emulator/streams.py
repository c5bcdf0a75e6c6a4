"""Emulated CUDA streams, which run work as late as possible and detect races between streams.

Ordering is tracked with vector clocks. A clock counts, for each stream, the work that is known to have finished. Work
may touch memory only if its stream's clock covers all other streams' work on that memory. Two reads also count as a
race, which is stricter than CUDA.

Each stream also keeps the time that it would have reached, had its work begun as soon as it was queued. Timed events
read that, so that what the host does before it waits, such as an MPI allreduce, is not counted as the work's time.
"""

from collections import Counter, deque
from collections.abc import Sequence
from itertools import islice, product
from time import perf_counter
from typing import NamedTuple

from kilonet.backends.base import Call, Stream
from kilonet.backends.cuda.emulator.errors import KernelError
from kilonet.backends.cuda.launch import DeviceArray

Clock = Counter[Stream]


class Work(NamedTuple):
    """One queued launch, copy or event, and the device arrays that it touches."""

    name: str
    run: Call
    arrays: Sequence[DeviceArray] = ()


class Streams:
    def __init__(self) -> None:
        self._waiting: dict[Stream, deque[tuple[Work, Clock, float]]] = {stream: deque() for stream in Stream}
        self._clocks = {stream: Clock() for stream in Stream}
        self._ended = Clock()
        self.reached_at = dict.fromkeys(Stream, 0.0)

    def submit(self, stream: Stream, work: Work) -> None:
        clock = self._clocks[stream]
        for other in Stream:
            for earlier, *_ in islice(self._waiting[other], max(clock[other] - self._ended[other], 0), None):
                if any(_overlap(*pair) for pair in product(work.arrays, earlier.arrays)):
                    raise KernelError(f"race: no event orders {work.name} on {stream.name} after {earlier.name}")
        self._waiting[stream].append((work, clock.copy(), perf_counter()))
        clock[stream] += 1

    def now(self, stream: Stream) -> Clock:
        """Returns the clock that an event recorded on the stream now would have."""
        return self._clocks[stream].copy()

    def follow(self, stream: Stream, clock: Clock) -> None:
        """Orders the stream's later work after everything that the clock covers."""
        self._clocks[stream] |= clock

    def run_until(self, clock: Clock) -> None:
        """Runs all queued work that the clock covers, each piece after the work that it waits for."""
        for stream, count in clock.items():
            while self._ended[stream] < count:
                work, after, queued_at = self._waiting[stream][0]
                self.run_until(after)
                self._waiting[stream].popleft()
                self._ended[stream] += 1
                self.reached_at[stream] = max(self.reached_at[stream], queued_at)
                began_at = perf_counter()
                work.run()
                self.reached_at[stream] += perf_counter() - began_at


def _overlap(first: DeviceArray, second: DeviceArray) -> bool:
    return first.address < second.address + second.nbytes and second.address < first.address + first.nbytes
