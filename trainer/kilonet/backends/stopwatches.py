"""Stopwatches that add up the time that COMPUTE spends between their starts and stops."""

import time
from abc import ABC, abstractmethod


class Stopwatch(ABC):
    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def take_seconds(self) -> float:
        """Since they were last taken. Only this waits for the device."""


class HostStopwatch(Stopwatch):
    def __init__(self) -> None:
        self._seconds = self._started = 0.0

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> None:
        self._seconds += time.perf_counter() - self._started

    def take_seconds(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        return seconds
