"""Stopwatches that add up the time that COMPUTE spends between their starts and stops."""

import time
from abc import ABC, abstractmethod


class Stopwatch(ABC):
    """Accumulates device time, as pairs of CUDA events would."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def take_seconds(self) -> float:
        """Returns the time accumulated since the last call. Only this method waits for the device."""


class HostStopwatch(Stopwatch):
    """A stopwatch for a backend whose calls finish their work before they return."""

    def __init__(self) -> None:
        self._seconds = self._started = 0.0

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> None:
        self._seconds += time.perf_counter() - self._started

    def take_seconds(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        return seconds
