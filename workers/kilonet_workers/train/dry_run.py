"""train --dry-run: times a few real updates at each image size, and a little validation. Nothing is kept."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, islice, takewhile

from kilonet.formats.snapshot import Snapshot
from kilonet.graph.tensor import ceil_div
from kilonet.host.formatting import duration
from kilonet.runtime.replica import Replica
from kilonet_workers.data.discovery import DataSet
from kilonet_workers.data.loading.loader import Loader
from kilonet_workers.data.sampling import rank_micro_batches, sample_training_batches
from kilonet_workers.data.split import Split
from kilonet_workers.distributed.job import Job, JobError
from kilonet_workers.evaluation.batches import validation_batches
from kilonet_workers.evaluation.scores import Scorer
from kilonet_workers.run.saving import checkpoint_bytes, max_checkpoints
from kilonet_workers.train.loop import COMPILING_S

# How long to time training, over all image sizes together, and validation.
_TRAINING_S, _VALIDATION_S = 20.0, 2.0
# Steps before the timing: the first compiles, and the second drains what the loader made meanwhile.
_UNTIMED = 2
_MAX_TIMED = 200
_LOG_LINE_BYTES = 420


@dataclass(frozen=True)
class DryRun:
    """Estimates a run's time and disk space on the ranks that would train it."""

    job: Job
    replica: Replica
    loader: Loader
    data: DataSet
    val_sets: Mapping[str, Split]

    def lines(self, start: Snapshot, steps: range) -> Iterator[str]:
        """Measures, and yields the lines of the estimate. All ranks must iterate over it together."""
        recipe, steps_per_epoch = start.recipe, start.recipe.steps_per_epoch(len(self.data.train))
        sizes, total_s = recipe.steps_by_size(steps, steps_per_epoch), 0.0
        for size, steps_at_size in sizes.items():
            with self._updates(steps_at_size) as update:
                step_s = self._seconds_each(update, _TRAINING_S / len(sizes), min(len(steps_at_size), _MAX_TIMED))
            total_s += len(steps_at_size) * step_s
            speed = f"{1e3 * step_s:,.1f} ms at {size} px, or {recipe.batch / step_s:,.0f} images/s"
            yield f"update  {speed}, {len(steps_at_size):,} times"
        if self.replica.totals().updates_since_divergence:
            raise JobError("the loss or a gradient was not finite in the dry run. Try a lower optimizer.lr")
        splits = self.data.validation, *self.val_sets.values()
        rounds = [ceil_div(len(split), recipe.micro_batch * self.job.comm.size) for split in splits]
        passes = 2 if recipe.ema_decay else 1
        validation_s = passes * sum(rounds) * self._seconds_each(self._validation(), _VALIDATION_S, rounds[0])
        between, end = recipe.validate_every * steps_per_epoch, recipe.total_steps(steps_per_epoch)
        validations = (steps.stop - 1) // between - (steps.start - 1) // between
        if end in steps and end % between:
            validations += 1
        yield f"val     {validation_s:,.1f} s, {validations:,} times"
        total_s += validations * validation_s
        yield f"time    expect {duration(total_s)} ({total_s:.0f} s) for {len(steps):,} updates"
        files, each_bytes = max_checkpoints(start, len(steps)) + 1, checkpoint_bytes(start)
        disk_bytes = files * each_bytes + _LOG_LINE_BYTES * len(steps) // recipe.log_every
        yield f"disk    expect up to {disk_bytes / 1e6:,.1f} MB, with {files} checkpoints of {each_bytes / 1e6:,.1f} MB"

    @contextmanager
    def _updates(self, steps: range) -> Iterator[Callable[[], None]]:
        """Gives a call that makes one update on those steps' data, which is repeated if it runs out.

        The learning rates are those of the run's first steps, at which untrained weights do not diverge.
        """
        recipe, comm, labels = self.replica.recipe, self.job.comm, self.data.train.labels
        sampler = (
            sampled
            for _ in range(_UNTIMED + 1)
            for sampled in sample_training_batches(recipe, labels, steps, comm.rank, comm.size)
        )
        is_wanted, made = True, count(1)
        batches = self.loader.stream(self.data.train, recipe.training_crop, takewhile(lambda _: is_wanted, sampler))
        micro_batches = len(rank_micro_batches(recipe.micro_batches, comm.rank, comm.size))

        def update() -> None:
            for number, batch in enumerate(islice(batches, micro_batches), start=1):
                self.replica.accumulate(
                    batch.images,
                    batch.labels,
                    batch.sampled.dropout_keys,
                    recipe.batch,
                    is_final=number == micro_batches,
                )
            step = next(made)
            self.replica.update(
                recipe.learning_rate(recipe.steps_per_epoch(len(labels)), step), recipe.micro_batches, step
            )

        yield update
        is_wanted = False
        for _ in batches:  # so that the loader has its memory back
            pass

    def _validation(self) -> Callable[[], None]:
        arguments = self.job.comm, self.replica, self.loader, self.data.validation
        batches = (batch for _ in range(_UNTIMED + 1) for batch in validation_batches(*arguments))
        scorer = Scorer(self.replica, self.data.validation)

        def evaluate_batch() -> None:
            for batch in islice(batches, 1):
                scorer(batch)

        return evaluate_batch

    def _seconds_each(self, work: Callable[[], None], budget_s: float, most: int) -> float:
        """The slowest rank's mean time for `work`. The ranks sync after each call, as they do in a run."""

        def clock() -> float:
            self.replica.backend.synchronize()
            return time.monotonic()

        for _ in range(_UNTIMED):
            self.job.stall_limit.beat(COMPILING_S)
            work()
        self.job.comm.allgather(None)
        began, done = clock(), 0
        while not done or (done < most and all(self.job.comm.allgather(time.monotonic() - began < budget_s))):
            work()
            self.job.stall_limit.beat(0)
            done += 1
        return max(self.job.comm.allgather(clock() - began)) / done
