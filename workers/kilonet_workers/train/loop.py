"""The training loop, which is the same on one process and on many ranks."""

import math
import shlex
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NoReturn

import numpy as np

from kilonet.formats.runs import checkpoint_name
from kilonet.graph.parameters import Role
from kilonet.graph.tensor import HostArray
from kilonet.runtime.replica import Replica, Totals
from kilonet_workers.data.discovery import DataSet
from kilonet_workers.data.loading.bad_images import BadImages, max_tolerated
from kilonet_workers.data.loading.loader import Batch, Loader
from kilonet_workers.data.sampling import own_micro_batches, sample_training_batches
from kilonet_workers.data.spot_check import SpotCheck
from kilonet_workers.distributed.exit_status import BAD_INPUT, FAILED
from kilonet_workers.distributed.job import Job, JobError
from kilonet_workers.distributed.supervision.stalls import Beat
from kilonet_workers.evaluation.metrics import evaluate
from kilonet_workers.evaluation.predictions import SplitPredictions
from kilonet_workers.monitoring.reporting import Reporter
from kilonet_workers.monitoring.timing import Timekeeper
from kilonet_workers.run.claim import ClaimedRun
from kilonet_workers.run.directory import State
from kilonet_workers.run.saving import Saver

# The first update compiles the CPU's loops.
_COMPILING_S = 60.0
_STOP_REQUEST_POLL_S = 0.2
# How often in a run the report gets each layer's update.
_RATIO_SAMPLES = 40


class StopRequestedError(Exception):
    """Raised on every rank, once the state after `step` is being saved."""

    def __init__(self, step: int, state: State) -> None:
        self.step, self.state = step, state


@dataclass
class Loop:
    job: Job
    replica: Replica
    loader: Loader
    data: DataSet
    spot_check: SpotCheck
    run: ClaimedRun | None  # rank 0's
    reporter: Reporter | None  # rank 0's
    saver: Saver | None  # rank 0's
    beat: Beat
    show_norms: bool
    _stop: State | None = field(default=None, init=False)
    _looked_for_stop_at: float = field(default=-math.inf, init=False)
    _waited_us: int = field(default=0, init=False)  # for training batches, since the ranks last conferred

    def __post_init__(self) -> None:
        comm = self.job.comm
        self._own_micro_batches = len(own_micro_batches(self.replica.recipe.micro_batches, comm.rank, comm.size))
        self._times = Timekeeper(self.replica, self.job.name, self._own_micro_batches)
        self._bad_in_training = BadImages(partial(self._warn, "another image takes its place"))
        self._bad_in_validation = BadImages(partial(self._warn, "it counts as a miss"))

    def train(self, steps: range, validate_first: bool) -> None:
        """Makes those updates, and saves after the last. The host waits for the device only to log or save."""
        self.beat(_COMPILING_S)
        try:
            if validate_first:
                self._validate(steps.start - 1)
            self._make_updates(steps)
        except StopRequestedError:
            self._finish_saving()
            raise
        self._finish_saving()

    def _make_updates(self, steps: range) -> None:
        recipe, comm, reporter = self.replica.recipe, self.job.comm, self.reporter
        steps_per_epoch = recipe.steps_per_epoch(len(self.data.train))
        draws = sample_training_batches(recipe, self.data.train.labels, steps, comm.rank, comm.size)
        batches = self.loader.stream(self.data.train, recipe.training_crop, draws)
        ratios_every = max(recipe.total_steps(steps_per_epoch) // _RATIO_SAMPLES, recipe.log_every)
        if reporter:
            batches = reporter.picturing_first(batches, steps.start)
        for step in steps:
            is_logged = step % recipe.log_every == 0 or step == recipe.total_steps(steps_per_epoch)
            is_validated = recipe.validates_after(step, steps_per_epoch)
            is_saved = (
                step % steps_per_epoch == 0 or step == steps[-1] or step % (recipe.checkpoint_every or math.inf) == 0
            )
            shows_norms = reporter and self.show_norms and (is_logged or step in (steps[0], steps[-1]))
            notes_ratios = step % ratios_every == 0 or step == steps[-1]
            weights_before = self._layer_weights() if reporter and (shows_norms or notes_ratios) else None
            lr = recipe.learning_rate(steps_per_epoch, step)
            self._update(batches, lr, step, recipe.warmup_steps(steps_per_epoch))
            conferring_at = time.monotonic()
            is_due, is_spare_due = self._confer()
            if comm.size > 1:
                self._times.conferring_s += time.monotonic() - conferring_at
            too_many_bad = len(self._bad_in_training.known) > max_tolerated(len(self.data.train), recipe.max_bad_share)
            is_saved |= is_due or too_many_bad
            if reporter:
                reporter.advance(step)
                if weights_before is not None:
                    reporter.updated(step, weights_before, self._layer_weights(), shows=bool(shows_norms))
            if is_logged or is_saved or is_spare_due:
                totals = self._finite_totals(step)
                if is_logged:
                    times = comm.allgather(self._times.take())
                    if reporter:
                        reporter.trained(step, totals, lr, times)
            if is_saved or is_spare_due:
                checking_at = time.monotonic()
                self.job.on_all(self.spot_check.check)
                if self.saver:
                    self.saver.save(step, is_spare=not is_saved, checked_s=time.monotonic() - checking_at)
            if too_many_bad:
                self._refuse_the_data(step)
            # After the save, so that a kill does not cost the epoch.
            if is_validated:
                with reporter.outside_the_rate() if reporter else nullcontext(), self._times.paused():
                    self._validate(step)
            if self._stop and step != steps[-1]:
                raise StopRequestedError(step, self._stop)

    def _update(self, batches: Iterator[Batch], lr: float, step: int, warmup_steps: int) -> None:
        recipe, waited_before_s = self.replica.recipe, self.loader.waited_s
        for count, batch in enumerate(islice(batches, self._own_micro_batches), start=1):
            self._bad_in_training.note(batch.bad)
            inputs = batch.images, batch.labels, batch.sampled.dropout_keys
            self.replica.accumulate(*inputs, recipe.batch, is_final=count == self._own_micro_batches)
        self._waited_us = round(1e6 * (self.loader.waited_s - waited_before_s))
        self._times.updated(self.loader.waited_s - waited_before_s)
        self.replica.update(lr, recipe.micro_batches, step, warmup_steps)

    def _confer(self) -> tuple[bool, bool]:
        """Pools what single ranks have seen, so that all act on it at the same point.

        Returns whether to save a checkpoint, and whether to save a spare.
        """
        seen = [self.job.watchdog.stop_signal is not None, False, False, False, False]
        if saver := self.saver:
            seen[1:] = self._finds_stop_request(), saver.is_due, saver.is_spare_due, saver.has_failed
        votes = np.array([*seen, len(self._bad_in_training.unshared), self._waited_us], np.int64)
        self.job.comm.allreduce(votes)
        self.beat(0)
        was_signalled, was_asked, is_due, is_spare_due, saving_failed, met_bad_images, waited_us = votes.tolist()
        self._waited_us = 0
        if self.reporter:
            self.reporter.waited_for_data(waited_us / 1e6 / min(self.job.comm.size, self.replica.recipe.micro_batches))
        if met_bad_images:
            self._bad_in_training.share(self.job.comm)
        if saving_failed:
            self._finish_saving()
        if was_asked or was_signalled:
            self._stop = State.STOPPED if was_asked else self._stop or State.INTERRUPTED
        return bool(is_due or self._stop), bool(is_spare_due)

    def _finds_stop_request(self) -> bool:
        if not self.run or time.monotonic() - self._looked_for_stop_at < _STOP_REQUEST_POLL_S:
            return False
        self._looked_for_stop_at = time.monotonic()
        try:
            self.run.check_claim()
            return self.run.is_asked_to_stop()
        except OSError:  # the next save will tell whether the disk is lost
            return False

    def _finite_totals(self, step: int) -> Totals:
        # The loss and the overflow flag have been allreduced, so all ranks come to the same verdict.
        totals = self.replica.totals()
        if totals.updates_since_divergence:
            first = step + 1 - totals.updates_since_divergence
            if self.saver and self.run:
                # No update has been made since, so replay can start right before that one.
                self.saver.save(first - 1, self.run.replay_folder)
            self._finish_saving()
            self._diverged(first, f"the loss or a gradient was not finite at step {first}")
        return totals

    def _validate(self, step: int) -> None:
        def leave_if_stopped() -> None:
            self._confer()
            if self._stop:
                raise StopRequestedError(step, self._stop)

        began, split = time.monotonic(), self.data.validation
        arguments = self.job.comm, self.replica, self.loader, split, self._bad_in_validation, leave_if_stopped
        accuracy, of_average = evaluate(*arguments, predictions := SplitPredictions(split)), None
        self.job.on_all(self.spot_check.check)
        if not math.isfinite(accuracy.loss):
            self._finish_saving()
            if self.run:
                with self.run.writing(path := self.run.replay_folder / checkpoint_name(step)):
                    (self.run.checkpoint_folder / path.name).replace(path)
            self._diverged(step, f"the validation loss was not finite after step {step}")
        if self.replica.recipe.ema_decay:
            with self.replica.averaged():
                of_average = evaluate(*arguments)
        if self.reporter and self.saver:
            seconds = time.monotonic() - began
            self.saver.validated(self.reporter.validated(step, accuracy, of_average, predictions, seconds))

    def _finish_saving(self) -> None:
        step = self.job.on_first(lambda: self.saver.finish() if self.saver else None)
        if step is not None:
            self._diverged(step, f"the weights were not finite after step {step}")

    def _diverged(self, step: int, what: str) -> NoReturn:
        message = what
        if self.reporter and self.run:
            checkpoints = list(map(self.run.shown, self.run.checkpoints().values()))
            kept = f"The last good checkpoint is {checkpoints[-1]}" if checkpoints else "No checkpoint was saved"
            replay = f"kilonet replay {shlex.quote(str(self.run.shown_path))} --step {step}"
            message += f". {kept}. Try a lower optimizer.lr or a longer warm-up, or find the layer with: {replay}"
            self.reporter.line(message, show=False)
            self.run.set_state(State.DIVERGED)
        raise JobError(message, FAILED)

    def _refuse_the_data(self, step: int) -> NoReturn:
        self._finish_saving()
        bad, share = self._bad_in_training.known, self.replica.recipe.max_bad_share
        message = (
            f"{self.data.train.source}: {len(bad):,} of its {len(self.data.train):,} images have been bad so far, "
            f"which is past max_bad_share ({share:g}), so the run is saved after step {step}. The first was "
            f"{next(iter(bad.values()))}. `kilonet data check` lists them all"
        )
        if self.reporter:
            self.reporter.line(message, show=False)
        raise JobError(message, BAD_INPUT)

    def _warn(self, consequence: str, problem: str) -> None:
        if self.reporter:
            self.reporter.warn(f"{problem}; {consequence}")

    def _layer_weights(self) -> dict[str, HostArray]:
        parameters = self.replica.network.parameters
        return {
            name: values for name, values in self.replica.weights().items() if parameters[name].role is Role.DECAYED
        }
