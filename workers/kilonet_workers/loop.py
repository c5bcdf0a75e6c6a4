"""The training loop, which is the same on one process and on many ranks."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import NoReturn

import numpy as np

from kilonet.backends.base import Call
from kilonet.formats.runs import list_checkpoints
from kilonet.formats.snapshot import Snapshot
from kilonet.graph.parameters import Role
from kilonet.graph.tensor import HostArray
from kilonet.images.transforms import RandomCrop
from kilonet.optim.schedule import learning_rate
from kilonet.replica import Replica, Totals
from kilonet_workers.data.discovery import DataSet
from kilonet_workers.data.loader import Batch, Loader
from kilonet_workers.data.sampling import own_micro_batches, training_draws
from kilonet_workers.evaluate import evaluate
from kilonet_workers.job import FAILED, Job, JobError
from kilonet_workers.reporting import Reporter
from kilonet_workers.run_directory import RunDirectory


@dataclass(frozen=True)
class Loop:
    job: Job
    replica: Replica
    reduction: list[Call]
    loader: Loader
    data: DataSet
    run: RunDirectory
    reporter: Reporter | None  # rank 0's
    origin: Snapshot  # what every checkpoint of this run has in common
    steps_per_epoch: int
    show_norms: bool

    def train(self, steps: range) -> None:
        """Makes those updates, and saves after the last. The host waits for the device only to log or save."""
        recipe, comm, reporter = self.origin.recipe, self.job.comm, self.reporter
        augment = recipe.augment
        crop = RandomCrop(recipe.image_size, augment.crop_scale, augment.crop_ratio, augment.flip)
        draws = training_draws(recipe, len(self.data.train), steps, comm.rank, comm.size)
        batches = self.loader.stream(self.data.train, crop, draws)
        for step in steps:
            is_logged = step % recipe.log_every == 0 or step == recipe.epochs * self.steps_per_epoch
            ends_epoch = step % self.steps_per_epoch == 0
            is_saved = step % (recipe.checkpoint_every or self.steps_per_epoch) == 0 or step == steps[-1]
            shows_norms = reporter and self.show_norms and (is_logged or step in (steps[0], steps[-1]))
            weights_before = self._layer_weights() if shows_norms else None
            lr = learning_rate(recipe, self.steps_per_epoch, step)
            self._update(batches, lr)
            if reporter:
                reporter.advance(step)
                if weights_before is not None:
                    reporter.norms(step, weights_before, self._layer_weights())
            if is_logged or ends_epoch or is_saved:
                totals = self._finite_totals(step)
                if reporter and is_logged:
                    reporter.trained(step, totals, lr)
            with reporter.outside_the_rate() if reporter else nullcontext():
                # Validation comes first, so that a checkpoint is never ahead of its epoch's record.
                if ends_epoch:
                    self._validate(step)
                if is_saved:
                    self._save(step)

    def _update(self, batches: Iterator[Batch], lr: float) -> None:
        recipe, comm = self.origin.recipe, self.job.comm
        for batch in islice(batches, len(own_micro_batches(recipe.micro_batches, comm.rank, comm.size))):
            self.replica.accumulate(batch.images, batch.labels, batch.draw.dropout_keys, recipe.batch)
        for call in self.reduction:
            call()
        self.replica.update(lr, recipe.micro_batches)

    def _finite_totals(self, step: int) -> Totals:
        # The loss has been allreduced, so all ranks come to the same verdict.
        totals = self.replica.totals()
        if totals.updates_since_divergence:
            self._diverged(f"the loss was not finite at step {step + 1 - totals.updates_since_divergence}")
        return totals

    def _validate(self, step: int) -> None:
        accuracy = evaluate(self.job.comm, self.replica, self.loader, self.data.validation)
        if not math.isfinite(accuracy.loss):
            self._diverged(f"the validation loss was not finite after step {step}")
        if self.reporter:
            self.reporter.validated(step, accuracy)

    def _save(self, step: int) -> None:
        def save_if_finite() -> bool:
            # A finite loss can still give a gradient that is not.
            snapshot = replace(self.origin, weights=self.replica.weights(), velocity=self.replica.velocity(), step=step)
            if is_finite := all(np.isfinite(values).all() for values in snapshot.weights.values()):
                self.run.save(snapshot)
            return is_finite

        if not self.job.on_first(save_if_finite):
            self._diverged(f"the weights were not finite after step {step}")

    def _diverged(self, what: str) -> NoReturn:
        checkpoints = list_checkpoints(self.run.path)
        kept = f"The last good checkpoint is {checkpoints[-1]}" if checkpoints else "No checkpoint was saved"
        message = f"{what}. {kept}. Try a lower optimizer.lr or a longer warm-up"
        if self.reporter:
            self.reporter.line(message, show=False)
        raise JobError(message, FAILED)

    def _layer_weights(self) -> dict[str, HostArray]:
        parameters = self.origin.network.parameters
        return {
            name: values for name, values in self.replica.weights().items() if parameters[name].role is Role.DECAYED
        }
