"""What rank 0 shows and records of a run."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from kilonet.formats.records import Record, read_records
from kilonet.graph.tensor import HostArray
from kilonet.host.formatting import duration, printable, table
from kilonet.host.storage_faults import retrying
from kilonet.runtime.inspection import norm_of
from kilonet.runtime.replica import Totals
from kilonet_workers.cli.terminal import say, terminal_columns
from kilonet_workers.data.loading.loader import Batch
from kilonet_workers.distributed.exit_status import lines_for
from kilonet_workers.evaluation.metrics import Accuracy
from kilonet_workers.evaluation.predictions import SplitPredictions
from kilonet_workers.monitoring.insights import InsightWriter
from kilonet_workers.monitoring.tensorboard import Events
from kilonet_workers.monitoring.timing import RankTimes, SlowRanks, mean_split
from kilonet_workers.run.claim import ClaimedRun, LostClaimError
from kilonet_workers.run.start import Start

_REDRAW_S = 0.2
_INSIGHTS, _EVENTS = "notes for the report", "TensorBoard's events"


class Reporter:
    """On a terminal, a progress bar stands in for the lines of single updates. train.log gets every line.

    Nothing that fails here ends the run.
    """

    def __init__(
        self, run: ClaimedRun, begun: Start, steps: range, ranks: int, *, tensorboard: bool, notes_steps: bool
    ) -> None:
        start = begun.snapshot
        self._validation_set = {"validation_set": begun.validation_set} if begun.validation_set else {}
        assert start.steps_per_epoch
        self._run, self._steps, self._steps_per_epoch = run, steps, start.steps_per_epoch
        self._recipe, self._names, self._ranks = start.recipe, start.shown_names, ranks
        self._total, self._batch = start.recipe.total_steps(start.steps_per_epoch), start.recipe.batch
        self._epochs, self._sizes = (
            self._epoch(self._total),
            start.recipe.steps_by_size(range(steps.start, self._total + 1), start.steps_per_epoch),
        )
        self._notes_steps, self._failed = notes_steps, set[str]()
        self._started = self._window_start = self._drawn = time.monotonic()
        self._window_first_step = steps.start - 1
        self._loss, self._window_wait_s = "", 0.0
        self._slow_ranks = SlowRanks()
        self._bar: Progress | None = None
        if columns := terminal_columns():
            # No thread and no redirection, so that a debugger's prompt works.
            self._bar = Progress(
                *(BarColumn(10), TextColumn("{task.description}", markup=False)),
                console=Console(force_terminal=True, width=columns),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._task = self._bar.add_task("starting", total=self._total, completed=steps.start - 1)
        self._insights, self._events = InsightWriter(run), None
        with self._tolerating(_INSIGHTS):
            self._insights.begin(start.step)
        if tensorboard:
            with self._tolerating(_EVENTS):
                self._events = Events(run, (record for _, record in read_records(run.path)))

    @contextmanager
    def showing(self) -> Iterator[None]:
        if self._bar is None:
            yield
        else:
            with self._bar:
                yield

    @contextmanager
    def outside_the_rate(self) -> Iterator[None]:
        """Validation and saving count toward the time left, but not toward images per second."""
        paused = time.monotonic()
        yield
        self._window_start += time.monotonic() - paused

    def line(self, text: str, *, show: bool = True) -> None:
        with self._tolerating("lines of the log"):
            self._run.log(text)
        if show and self._bar is not None:
            self._bar.console.print(printable(text), markup=False, emoji=False, highlight=False, soft_wrap=True)
        elif show:
            say(text)

    def warn(self, text: str) -> None:
        self.line(f"warning: {text}")

    def waited_for_data(self, seconds: float) -> None:
        self._window_wait_s += seconds

    def finish(self) -> None:
        with self._tolerating("the last records"):
            retrying(self._run.flush_records)

    def advance(self, step: int) -> None:
        if self._notes_steps:
            with self._tolerating("the count of updates that a restart makes again"):
                self._run.note_reached(step)
        if self._bar is not None and time.monotonic() - self._drawn > _REDRAW_S:
            status = f"epoch {self._epoch(step)}/{self._epochs}{self._loss}  {self._pace(step)}"
            self._bar.update(self._task, completed=step, description=status, refresh=True)
            self._drawn = time.monotonic()

    def trained(self, step: int, totals: Totals, lr: float, times: Sequence[RankTimes]) -> None:
        rate, epoch, split = self._images_per_s(step), self._epoch(step), mean_split(times)
        pace = {"images_per_s": rate, "data_wait": round(self._data_wait(), 4), "ranks": self._ranks}
        pace |= {part: round(ms, 2) for part, ms in split._asdict().items()}
        hits = {"top1": round(100 * totals.top1, 3), "top5": round(100 * totals.top5, 3)}
        pace["seconds_left"] = round(self._seconds_left(step))
        self._record(kind="train", step=step, epoch=epoch, loss=totals.loss, lr=lr, **pace, **hits)
        self._loss = f"  loss {totals.loss:.4f}"
        place = f"epoch {epoch}/{self._epochs}  step {step}/{self._total}"
        parts = "{:,.0f} ms data, {:,.0f} compute, {:,.0f} communication".format(*split)
        self.line(f"{place}{self._loss}  lr {lr:.3g}  {self._pace(step)}  ({parts})", show=self._bar is None)
        for warning in self._slow_ranks.warnings(times):
            self.warn(warning)
        self._window_start, self._window_first_step, self._window_wait_s = time.monotonic(), step, 0.0

    def validated(
        self, step: int, accuracy: Accuracy, of_average: Accuracy | None, predictions: SplitPredictions, seconds: float
    ) -> Record:
        averaged = {f"ema_{key}": getattr(of_average, key) for key in ("loss", "top1", "top5") if of_average}
        with self._tolerating(_INSIGHTS):
            self._insights.note_validation(step, predictions, self._names, seconds)
        record = {"kind": "val", "step": step, "epoch": self._epoch(step), **accuracy._asdict(), **averaged}
        self._record(**record, **self._validation_set)
        self.line(f"epoch {self._epoch(step)}/{self._epochs}  validation  {accuracy}")
        if of_average:
            self.line(f"epoch {self._epoch(step)}/{self._epochs}  of the EMA  {of_average}")
        return record | self._validation_set

    def picturing_first(self, batches: Iterator[Batch], step: int) -> Iterator[Batch]:
        for batch in islice(batches, 1):
            with self._tolerating(_INSIGHTS):
                self._insights.note_batch(step, batch, self._recipe.augment, self._names)
            yield batch
        yield from batches

    def updated(self, step: int, before: Mapping[str, HostArray], after: Mapping[str, HostArray], shows: bool) -> None:
        """The change of a weight is the rate times the optimiser's update, momentum and decay included."""
        with np.errstate(all="ignore"):  # the loop reports a divergence
            norms = {name: (norm_of([weight]), norm_of([after[name] - weight])) for name, weight in before.items()}
        with self._tolerating(_INSIGHTS):
            self._insights.note_ratios(step, norms)
        if not shows:
            return
        rows = [(f"step {step}", "weight norm", "rate x update norm", "ratio")]
        for name, (size, change) in norms.items():
            rows.append((name, f"{size:.4g}", f"{change:.4g}", f"{change / size:.2e}" if size else "-"))
        for line in table(rows, left_columns=1):
            self.line(line)

    def _epoch(self, step: int) -> int:
        return (step - 1) // self._steps_per_epoch + 1

    def _images_per_s(self, step: int) -> float:
        return (step - self._window_first_step) * self._batch / (time.monotonic() - self._window_start)

    def _data_wait(self) -> float:
        return min(self._window_wait_s / (time.monotonic() - self._window_start), 1.0)

    def _record(self, **fields: object) -> None:
        with self._tolerating("records, which are kept for the next try"):
            self._run.record(**fields)
        if self._events:
            with self._tolerating(_EVENTS):
                self._events.add(fields)

    @contextmanager
    def _tolerating(self, what: str) -> Iterator[None]:
        """Warns once for each thing. The loop meets a lost claim by itself."""
        try:
            yield
        except Exception as error:
            if what not in self._failed and not isinstance(error, LostClaimError):
                self._failed.add(what)
                self.warn(f"{self._run.shown(lines_for(error)[0])}; training goes on without writing {what}")

    def _seconds_left(self, step: int) -> float:
        """Takes an update's time to follow its images' area."""
        done = sum(size**2 * min(max(step + 1 - own.start, 0), len(own)) for size, own in self._sizes.items())
        whole = sum(size**2 * len(own) for size, own in self._sizes.items())
        return (time.monotonic() - self._started) * (whole - done) / done

    def _pace(self, step: int) -> str:
        left = duration(self._seconds_left(step))
        return f"{self._images_per_s(step):,.0f} images/s  data wait {self._data_wait():.0%}  {left} left"
