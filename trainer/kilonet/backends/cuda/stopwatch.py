"""Times intervals on the device with CUDA events, without blocking the host until the total is read."""

from collections import deque

from kilonet.backends.base import Stream
from kilonet.backends.cuda.device import Device, Event
from kilonet.backends.stopwatches import Stopwatch

# The host is never this many intervals ahead, so the oldest has ended by the time its events are reused.
_LAPS = 32


class DeviceStopwatch(Stopwatch):
    def __init__(self, device: Device) -> None:
        self._free = [(device.event(timed=True), device.event(timed=True)) for _ in range(_LAPS)]
        self._unread: deque[tuple[Event, Event]] = deque()
        self._seconds = 0.0

    def start(self) -> None:
        if not self._free:
            self._read_oldest()
        self._free[-1][0].record(Stream.COMPUTE)

    def stop(self) -> None:
        self._unread.append(self._free.pop())
        self._unread[-1][1].record(Stream.COMPUTE)

    def take_seconds(self) -> float:
        while self._unread:
            self._read_oldest()
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _read_oldest(self) -> None:
        start, end = lap = self._unread.popleft()
        end.synchronize()
        self._seconds += end.seconds_since(start)
        self._free.append(lap)
