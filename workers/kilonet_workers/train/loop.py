"""The training loop, which is the same in one process and on many ranks.

Everything that runs a collective is called from this file, because all ranks must run collectives in the same order.
Whatever only observes is a callback.
"""

import math
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple, NoReturn

from kilonet.formats.runs import checkpoint_name, checkpoint_path
from kilonet.runtime.replica import Replica, Totals
from kilonet_workers.data.discovery import DataSet
from kilonet_workers.data.loading.bad_images import BadImages, max_tolerated
from kilonet_workers.data.loading.loader import Batch, Loader
from kilonet_workers.data.sampling import rank_micro_batches, sample_training_batches
from kilonet_workers.data.spot_check import SpotCheck
from kilonet_workers.distributed.job import Job, JobError, JobInputError
from kilonet_workers.evaluation.validation import Validator
from kilonet_workers.monitoring.callbacks import LoggedStep, TrainingPlan
from kilonet_workers.monitoring.dispatch import Callbacks, Verdict
from kilonet_workers.monitoring.run_log import RunLog
from kilonet_workers.monitoring.timing import Speedometer, Timekeeper
from kilonet_workers.run.claim import ClaimedRun
from kilonet_workers.run.directory import State
from kilonet_workers.run.saving import Saver
from kilonet_workers.train.flags import Flags

# Added to the stall limit for the first step, which compiles the CPU's loops.
COMPILING_S = 60.0
_STOP_REQUEST_POLL_S = 0.2


class StopRequestedError(Exception):
    """Raised on every rank after a signal, `kilonet stop` or a callback's stop, once `step` is saved."""

    def __init__(self, step: int, state: State, reason: str = "") -> None:
        self.step, self.state, self.reason = step, state, reason


class Writers(NamedTuple):
    """What writes to the run directory. Only rank 0 has these."""

    run: ClaimedRun
    log: RunLog
    saver: Saver


@dataclass(kw_only=True)
class Loop:
    """One rank's training loop. The host waits for the device only to log, save or validate."""

    job: Job
    plan: TrainingPlan
    replica: Replica
    loader: Loader
    data: DataSet
    spot_check: SpotCheck
    validator: Validator
    speedometer: Speedometer
    callbacks: Callbacks
    has_own_callbacks: bool  # on rank 0
    writers: Writers | None

    def __post_init__(self) -> None:
        self._recipe, self._comm = self.plan.recipe, self.job.comm
        self._own_micro_batches = len(rank_micro_batches(self._recipe.micro_batches, self._comm.rank, self._comm.size))
        self._timekeeper = Timekeeper(self.replica, self.job.name, self._own_micro_batches)
        self._bad_in_training = BadImages(partial(_warn, self.writers, "another image takes its place"))
        self._stop: State | None = None
        self._looked_for_stop_at = -math.inf

    def train(self, validate_first: bool) -> None:
        """Makes the job's steps, and returns once the last is saved."""
        self.job.stall_limit.beat(COMPILING_S)
        self.speedometer.start()
        try:
            self.raise_callbacks_error()
            if validate_first:
                self._validate(self.plan.steps.start - 1)
                self._heed_callbacks(self.plan.steps.start - 1, is_saved=True, is_validated=True)
            self._make_steps()
        except StopRequestedError:
            self._finish_saving()
            raise
        self._finish_saving()

    def raise_callbacks_error(self, saved: str = "") -> None:
        """Raises on all ranks if one of the user's callbacks has failed."""
        if (verdict := self._verdict()) and verdict.is_error:
            if self.writers:
                self.writers.log.write(verdict.message + saved)
            raise JobInputError(verdict.message + saved)

    def _make_steps(self) -> None:
        recipe, plan, train = self._recipe, self.plan, self.data.train
        sampler = sample_training_batches(recipe, train.labels, plan.steps, self._comm.rank, self._comm.size)
        batches = self.loader.stream(train, recipe.training_crop, sampler)
        for step in plan.steps:
            self.callbacks.notify("on_step_start", step)

            # Batch: forward and backward on this rank's micro-batches.
            data_wait_s = self._accumulate_gradients(step, batches)

            # Step: the allreduce ends, and the optimiser updates the weights.
            lr = recipe.learning_rate(plan.steps_per_epoch, step)
            self.replica.update(lr, recipe.micro_batches, step, recipe.warmup_steps(plan.steps_per_epoch))

            # Sync flags: from here on, all ranks take the same branches.
            flags = self._sync_flags(data_wait_s)
            self.callbacks.notify("on_step_end", step)
            too_many_bad = self._has_too_many_bad_images()
            is_logged = step % recipe.log_every == 0 or step == plan.total_steps
            is_saved = self._stop or too_many_bad or flags.checkpoint_due or self._is_checkpoint_step(step)
            if is_logged or is_saved or flags.restart_checkpoint_due:
                totals = self._finite_totals(step)  # so a run that has diverged is neither logged nor saved
                if is_logged:
                    self._log(step, lr, totals)

            # Save.
            if is_saved or flags.restart_checkpoint_due:
                self._save(step, for_restart=not is_saved)
            if too_many_bad:
                self._refuse_the_data(step)

            # Validate. It comes after the save, so that a kill during it does not cost the epoch.
            if is_validated := recipe.validates_after(step, plan.steps_per_epoch):
                self._validate(step)

            self._heed_callbacks(step, is_saved=bool(is_saved), is_validated=is_validated)
            if self._stop and step != plan.steps[-1]:
                raise StopRequestedError(step, self._stop)

    def _accumulate_gradients(self, step: int, batches: Iterator[Batch]) -> float:
        """Returns the seconds that this rank waited for its loader."""
        waited_before_s = self.loader.waited_s
        for count, batch in enumerate(islice(batches, self._own_micro_batches), start=1):
            self.callbacks.notify("on_batch", step, batch)
            self._bad_in_training.note(batch.bad)
            inputs = batch.images, batch.labels, batch.sampled.dropout_keys
            self.replica.accumulate(*inputs, self._recipe.batch, is_final=count == self._own_micro_batches)
        data_wait_s = self.loader.waited_s - waited_before_s
        self._timekeeper.add_step(data_wait_s)
        return data_wait_s

    def _sync_flags(self, data_wait_s: float = 0) -> Flags:
        """Tells all ranks what any one has seen, and acts on new bad images, a failed save or a request to stop."""
        own = Flags(
            signalled=self.job.watchdog.stop_signal is not None,
            new_bad_images=len(self._bad_in_training.unshared),
            data_wait_us=round(1e6 * data_wait_s),
        )
        if self.writers:
            own.stop_requested = self._finds_stop_request(self.writers.run)
            own.checkpoint_due = self.writers.saver.is_due
            own.restart_checkpoint_due = self.writers.saver.is_restart_save_due
            own.save_failed = self.writers.saver.has_failed
        syncing_at = time.monotonic()
        flags = own.synced(self._comm)
        if self._comm.size > 1:
            self._timekeeper.add_sync(time.monotonic() - syncing_at)
        self.job.stall_limit.beat(0)
        training_ranks = min(self._comm.size, self._recipe.micro_batches)
        self.speedometer.add_data_wait(flags.data_wait_us / 1e6 / training_ranks)
        if flags.new_bad_images:
            self._bad_in_training.share(self._comm)
        if flags.save_failed:
            self._finish_saving()
        if flags.stop_requested:
            self._stop = State.STOPPED
        elif flags.signalled and not self._stop:
            self._stop = State.INTERRUPTED
        return flags

    def _log(self, step: int, lr: float, totals: Totals) -> None:
        rank_times = self._comm.allgather(self._timekeeper.take())
        logged = LoggedStep(
            step=step,
            epoch=self.plan.epoch_of(step),
            loss=totals.loss,
            top1=None if self._recipe.multi_label else 100 * totals.top1,
            top5=None if self._recipe.multi_label else 100 * totals.top5,
            lr=lr,
            speed=self.speedometer.speed(step),
            rank_times=rank_times,
        )
        self.callbacks.notify("on_log", logged)
        self.speedometer.restart_window(step)

    def _save(self, step: int, *, for_restart: bool) -> None:
        """Starts a checkpoint's write, unless the run's data has changed."""
        checking_at = time.monotonic()
        self.job.on_all(self.spot_check.check)
        if self.writers:
            self.writers.saver.save(step, for_restart=for_restart, checked_s=time.monotonic() - checking_at)
            if self.callbacks.wants_saves and not for_restart and self.writers.saver.has_written():
                self.callbacks.notify("on_save", step, checkpoint_path(self.writers.run.shown_path, step))

    def _heed_callbacks(self, step: int, *, is_saved: bool, is_validated: bool) -> None:
        """Ends the job, with this step saved, if one of the user's callbacks has failed or has asked to stop."""
        if not (verdict := self._verdict()):
            return
        if not is_saved:
            self._finite_totals(step)
            self._save(step, for_restart=False)
        if not (is_validated or verdict.is_error):
            self._stop = None  # a signal would cut the validation short, and the run is ending anyway
            self._validate(step)
        self._finish_saving()
        self.raise_callbacks_error(f". The run is saved after step {step}")
        if step < self.plan.total_steps:
            raise StopRequestedError(step, State.ENDED_EARLY, verdict.message)

    def _verdict(self) -> Verdict | None:
        return self._comm.broadcast(self.callbacks.verdict) if self.has_own_callbacks else None

    def _validate(self, step: int) -> None:
        def leave_if_stopped() -> None:
            self._sync_flags()
            if self._stop:
                raise StopRequestedError(step, self._stop)

        with self.speedometer.paused(), self._timekeeper.paused():
            validation = self.validator.validate(step, self.plan.epoch_of(step), leave_if_stopped)
            self.job.on_all(self.spot_check.check)
            if not math.isfinite(validation.accuracy.loss):
                self._raise_divergence_in_validation(step)
            self.callbacks.notify("on_validation", validation)
        if self.writers:
            self.writers.saver.validated(validation.record)

    def _is_checkpoint_step(self, step: int) -> bool:
        every = self._recipe.checkpoint_every
        ends_epoch_or_job = step % self.plan.steps_per_epoch == 0 or step == self.plan.steps[-1]
        return ends_epoch_or_job or (every is not None and step % every == 0)

    def _has_too_many_bad_images(self) -> bool:
        return len(self._bad_in_training.known) > max_tolerated(len(self.data.train), self._recipe.max_bad_share)

    def _finds_stop_request(self, run: ClaimedRun) -> bool:
        if time.monotonic() - self._looked_for_stop_at < _STOP_REQUEST_POLL_S:
            return False
        self._looked_for_stop_at = time.monotonic()
        try:
            run.check_claim()
            return run.is_asked_to_stop()
        except OSError:  # the next save will tell whether the disk is lost
            return False

    def _finite_totals(self, step: int) -> Totals:
        """Waits for the device and returns the step's loss and accuracy, or ends the job if the run has diverged."""
        totals = self.replica.totals()
        self.callbacks.notify("on_device_idle")
        # The loss and the overflow flag have been allreduced, so all ranks agree on this.
        if totals.updates_since_divergence:
            first = step + 1 - totals.updates_since_divergence
            if self.writers:
                # The weights have not changed since, so `replay` can start right before that step.
                self.writers.saver.save(first - 1, self.writers.run.replay_folder)
            self._finish_saving()
            self._raise_divergence(first, f"the loss or a gradient was not finite at step {first}")
        return totals

    def _finish_saving(self) -> None:
        """Waits for rank 0's write, and raises on all ranks if it failed."""
        not_finite_after = self.job.on_first(lambda: self.writers.saver.finish() if self.writers else None)
        if not_finite_after is not None:
            self._raise_divergence(not_finite_after, f"the weights were not finite after step {not_finite_after}")

    def _raise_divergence_in_validation(self, step: int) -> NoReturn:
        self._finish_saving()
        if self.writers:  # the checkpoint of this step is no good one, but `replay` can use it
            run = self.writers.run
            with run.writing(path := run.replay_folder / checkpoint_name(step)):
                (run.checkpoint_folder / path.name).replace(path)
        self._raise_divergence(step, f"the validation loss was not finite after step {step}")

    def _raise_divergence(self, step: int, message: str) -> NoReturn:
        if self.writers:
            run = self.writers.run
            checkpoints = list(map(run.shown, run.checkpoints().values()))
            kept = f"The last good checkpoint is {checkpoints[-1]}" if checkpoints else "No checkpoint was saved"
            replay = f"kilonet replay {shlex.quote(str(run.shown_path))} --step {step}"
            message += f". {kept}. Try a lower optimizer.lr or a longer warm-up, or find the layer with: {replay}"
            self.writers.log.write(message)
            run.set_state(State.DIVERGED)
        raise JobError(message)

    def _refuse_the_data(self, step: int) -> NoReturn:
        self._finish_saving()
        bad, share = self._bad_in_training.known, self._recipe.max_bad_share
        message = (
            f"{self.data.train.source}: {len(bad):,} of its {len(self.data.train):,} images have been bad so far, "
            f"which is past max_bad_share ({share:g}), so the run is saved after step {step}. The first was "
            f"{next(iter(bad.values()))}. `kilonet data check` lists them all"
        )
        if self.writers:
            self.writers.log.write(message)
        raise JobInputError(message)


def _warn(writers: Writers | None, consequence: str, problem: str) -> None:
    # Not a method, whose reference cycle would keep the replica's memory until the garbage collector ran.
    if writers:
        writers.log.warning(f"{problem}; {consequence}")
