"""Measures a run's speed, where each rank's time goes, and which rank holds the others up."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from kilonet.config.recipe import Recipe
from kilonet.host.formatting import duration
from kilonet.runtime.replica import Replica

_SLOW_RATIO = 1.2
# A slow rank is named once it has been so at this many logs in a row, and for this long.
_SLOW_LOGS = 3
_SLOW_S = 10.0


class Speed(NamedTuple):
    """A run's throughput since its last logged step, and the time that it still needs."""

    images_per_s: float
    data_wait: float  # the fraction of the time that the ranks waited for their loaders
    seconds_left: float

    def __str__(self) -> str:
        return f"{self.images_per_s:,.0f} images/s  data wait {self.data_wait:.0%}  {duration(self.seconds_left)} left"


class Speedometer:
    """Measures the Speed of a job that starts at `first_step`, over a window that restarts at each logged step."""

    def __init__(self, recipe: Recipe, first_step: int, steps_per_epoch: int) -> None:
        self._batch = recipe.batch
        remaining = range(first_step, recipe.total_steps(steps_per_epoch) + 1)
        self._steps_by_size = recipe.steps_by_size(remaining, steps_per_epoch)
        self._first_step = first_step

    def start(self) -> None:
        self._started_at = time.monotonic()
        self.restart_window(self._first_step - 1)

    def restart_window(self, step: int) -> None:
        self._window_began_at, self._window_after_step, self._window_wait_s = time.monotonic(), step, 0.0

    def add_data_wait(self, seconds: float) -> None:
        self._window_wait_s += seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the block, such as a validation, out of the throughput. It still counts toward the time left."""
        paused_at = time.monotonic()
        yield
        self._window_began_at += time.monotonic() - paused_at

    def speed(self, step: int) -> Speed:
        window_s = time.monotonic() - self._window_began_at
        images = (step - self._window_after_step) * self._batch
        return Speed(images / window_s, min(self._window_wait_s / window_s, 1.0), self._seconds_left(step))

    def _seconds_left(self, step: int) -> float:
        # A step's time is taken to be proportional to its images' area.
        done = whole = 0
        for size, steps in self._steps_by_size.items():
            done += size**2 * min(max(step + 1 - steps.start, 0), len(steps))
            whole += size**2 * len(steps)
        return (time.monotonic() - self._started_at) * (whole - done) / done


class TimeSplit(NamedTuple):
    """Where the time of an average step goes. Any remainder is spent on logging and saving."""

    data_ms: float
    compute_ms: float
    communication_ms: float  # the part that compute did not hide, which includes waiting for slower ranks


class RankTimes(NamedTuple):
    """One rank's times since the last logged step."""

    name: str
    micro_batches: int  # in a step
    steps: int
    split: TimeSplit

    @property
    def micro_batch_ms(self) -> float:
        """The time that it takes to load and compute one micro-batch."""
        return (self.split.data_ms + self.split.compute_ms) / self.micro_batches


class Timekeeper:
    """Collects one rank's RankTimes."""

    def __init__(self, replica: Replica, name: str, micro_batches: int) -> None:
        self._replica, self._name, self._micro_batches = replica, name, micro_batches
        self._data_s = self._sync_s = 0.0
        self._steps, self._since = 0, time.monotonic()

    def add_step(self, data_wait_s: float) -> None:
        self._steps += 1
        self._data_s += data_wait_s

    def add_sync(self, seconds: float) -> None:
        """Counts time that the host has waited for the other ranks between two steps."""
        self._sync_s += seconds

    def take(self) -> RankTimes:
        """Returns the times since the last call."""
        replica = self._replica
        compute_s, communication_s = replica.computing.take_seconds(), replica.communicating.take_seconds()
        if replica.backend.queues_work:
            # The host's waits cost nothing while the device still has work.
            idle_s = max(time.monotonic() - self._since - compute_s - communication_s, 0)
            data_s = min(self._data_s, idle_s)
        else:
            data_s, communication_s = self._data_s, communication_s + self._sync_s
        split = TimeSplit(*(1e3 * seconds / self._steps for seconds in (data_s, compute_s, communication_s)))
        times = RankTimes(self._name, self._micro_batches, self._steps, split)
        self._data_s = self._sync_s = 0.0
        self._steps, self._since = 0, time.monotonic()
        return times

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the block, such as a validation, out of all the times."""
        paused_at, sync_s = time.monotonic(), self._sync_s
        yield
        self._since += time.monotonic() - paused_at
        self._sync_s = sync_s


def mean_split(ranks: Sequence[RankTimes]) -> TimeSplit:
    """The mean TimeSplit of the ranks that train."""
    return TimeSplit(*map(statistics.fmean, zip(*(rank.split for rank in ranks if rank.micro_batches), strict=True)))


class SlowRanks:
    """Finds ranks that stay slower than the median one."""

    def __init__(self) -> None:
        self._slow_for: dict[str, tuple[int, float]] = {}  # for how many logs and seconds each has been slow
        self._named: set[str] = set()

    def warnings(self, ranks: Sequence[RankTimes]) -> Iterator[str]:
        """Call this with each logged step's times. A rank is named again only after it has caught up."""
        working = sorted((rank for rank in ranks if rank.micro_batches), key=lambda rank: rank.micro_batch_ms)
        median = working[(len(working) - 1) // 2]
        slow = [rank for rank in working if rank.micro_batch_ms > _SLOW_RATIO * median.micro_batch_ms]
        earlier, self._slow_for = self._slow_for, {}
        self._named &= {rank.name for rank in slow}
        for rank in slow:
            logs, seconds = earlier.get(rank.name, (0, 0.0))
            logs, seconds = self._slow_for[rank.name] = logs + 1, seconds + rank.steps * sum(rank.split) / 1e3
            if rank.name not in self._named and logs >= _SLOW_LOGS and seconds >= _SLOW_S:
                self._named.add(rank.name)
                data_ms = rank.split.data_ms / rank.micro_batches - median.split.data_ms / median.micro_batches
                cause = "waiting for data" if 2 * data_ms > rank.micro_batch_ms - median.micro_batch_ms else "computing"
                yield (
                    f"{rank.name} has been slower than the others for {seconds:.0f} s, mostly in {cause}: "
                    f"{rank.micro_batch_ms:,.0f} ms a micro-batch, against {median.micro_batch_ms:,.0f} ms"
                )
