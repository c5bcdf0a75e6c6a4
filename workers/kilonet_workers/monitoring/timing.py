"""Where the ranks' time goes, and which of them holds the others up."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from kilonet.runtime.replica import Replica

_SLOW_RATIO = 1.2
# A slow rank is named once it has been so at this many logs in a row, and for this long.
_SLOW_LOGS = 3
_SLOW_S = 10.0


class TimeSplit(NamedTuple):
    """Of a mean update. What is left of it goes on logging and saving."""

    data_ms: float
    compute_ms: float
    communication_ms: float  # that compute did not hide, which includes waiting for slower ranks


class RankTimes(NamedTuple):
    name: str
    micro_batches: int  # in an update
    updates: int
    split: TimeSplit

    @property
    def own_ms(self) -> float:
        """For a micro-batch."""
        return (self.split.data_ms + self.split.compute_ms) / self.micro_batches


class Timekeeper:
    """One rank's. The loop adds to `conferring_s` what the host waits for the other ranks between updates."""

    def __init__(self, replica: Replica, name: str, micro_batches: int) -> None:
        self._replica, self._name, self._micro_batches = replica, name, micro_batches
        self._data_s = self.conferring_s = 0.0
        self._updates = 0
        self._since = time.monotonic()

    def updated(self, waited_for_data_s: float) -> None:
        self._updates += 1
        self._data_s += waited_for_data_s

    def take(self) -> RankTimes:
        replica = self._replica
        compute_s, communication_s = replica.computing.take_seconds(), replica.communicating.take_seconds()
        if replica.backend.queues_work:
            # The host's waits cost nothing while the device still has work.
            idle_s = max(time.monotonic() - self._since - compute_s - communication_s, 0)
            data_s = min(self._data_s, idle_s)
        else:
            data_s, communication_s = self._data_s, communication_s + self.conferring_s
        split = TimeSplit(*(1e3 * seconds / self._updates for seconds in (data_s, compute_s, communication_s)))
        times = RankTimes(self._name, self._micro_batches, self._updates, split)
        self._data_s, self.conferring_s, self._updates, self._since = 0.0, 0.0, 0, time.monotonic()
        return times

    @contextmanager
    def paused(self) -> Iterator[None]:
        paused_at = time.monotonic()
        yield
        self._since += time.monotonic() - paused_at


def mean_split(ranks: Sequence[RankTimes]) -> TimeSplit:
    """Over the ranks that train."""
    return TimeSplit(*map(statistics.fmean, zip(*(rank.split for rank in ranks if rank.micro_batches), strict=True)))


class SlowRanks:
    def __init__(self) -> None:
        self._spells: dict[str, tuple[int, float]] = {}  # logs and seconds
        self._named: set[str] = set()

    def warnings(self, ranks: Sequence[RankTimes]) -> Iterator[str]:
        """Takes each log's times. A rank is named again only after it has caught up."""
        working = sorted((rank for rank in ranks if rank.micro_batches), key=lambda rank: rank.own_ms)
        usual = working[(len(working) - 1) // 2]
        slow = [rank for rank in working if rank.own_ms > _SLOW_RATIO * usual.own_ms]
        earlier, self._spells = self._spells, {}
        self._named &= {rank.name for rank in slow}
        for rank in slow:
            logs, seconds = earlier.get(rank.name, (0, 0.0))
            logs, seconds = self._spells[rank.name] = logs + 1, seconds + rank.updates * sum(rank.split) / 1e3
            if rank.name not in self._named and logs >= _SLOW_LOGS and seconds >= _SLOW_S:
                self._named.add(rank.name)
                data_ms = rank.split.data_ms / rank.micro_batches - usual.split.data_ms / usual.micro_batches
                cause = "waiting for data" if 2 * data_ms > rank.own_ms - usual.own_ms else "computing"
                yield (
                    f"{rank.name} has been slower than the others for {seconds:.0f} s, mostly in {cause}: "
                    f"{rank.own_ms:,.0f} ms a micro-batch, against {usual.own_ms:,.0f} ms"
                )
