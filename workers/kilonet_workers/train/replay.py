"""Redoes one update of a run in one process, and looks inside it. Writes nothing."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from kilonet.backends.base import Backend
from kilonet.config.recipe import Precision
from kilonet.errors import InputError, RecipeUse, raise_problems
from kilonet.formats.criteria import with_criterion
from kilonet.formats.records import records_of, validations_at
from kilonet.formats.runs import checkpoints_in, first_intact
from kilonet.formats.snapshot import Snapshot
from kilonet.graph.tensor import HostArray
from kilonet.host.formatting import counted
from kilonet.runtime.inspection import Fault, Inspection, LayerNorms
from kilonet.runtime.replica import Replica
from kilonet_workers.data.discovery import DataSet, ValidationOptions, open_data_set
from kilonet_workers.data.holdout import PriorRun
from kilonet_workers.data.loading.custom import custom_function
from kilonet_workers.data.loading.loader import Batch, Loader, open_loader
from kilonet_workers.data.sampling import sample_training_batches
from kilonet_workers.distributed.job import Job
from kilonet_workers.evaluation.batches import validation_batches
from kilonet_workers.run import differences
from kilonet_workers.run.differences import LabelledData
from kilonet_workers.run.directory import RunDirectory, State

logger = logging.getLogger(__name__)

_PRECISIONS: dict[str | None, Precision] = {"bf16": "bf16", "fp32": "fp32"}
# Where bitwise identical results are not promised, losses this close count as agreeing.
_ROUNDING = 1e-3

Agreement = Literal["identical", "to rounding", "different"]


@dataclass(frozen=True)
class Comparison:
    """The replayed loss beside the logged one, at the last logged step up to the replayed one."""

    step: int
    loss: float
    logged_loss: float
    agreement: Agreement


@dataclass(frozen=True)
class Replay:
    """What replaying one step has found."""

    step: int  # earlier than asked for if the run diverged before
    loss: float
    lr: float
    comparison: Comparison | None
    files: list[tuple[str, str]]  # with their classes, in the order of the batch
    layers: list[LayerNorms]
    fault: Fault | None


def replay(
    job: Job,
    run: RunDirectory,
    step: int,
    data_root: Path | None,
    device: str | None,
    workers: int | None,
    threads: int | None,
    gpu_transforms: bool,
) -> Replay:
    """Trains from the last checkpoint before `step` up to it, and then runs that step again op by op."""
    run.check_is_run()
    logged = {record["step"]: record["loss"] for record in records_of(run.path, "train")}
    start, source = _state_before(run, step, max(logged, default=0))
    raise_problems(start.problems, RecipeUse.STEP)
    start, recipe = with_criterion(start), start.recipe
    precision = _PRECISIONS.get(start.environment.get("precision"), start.precision)
    backend = job.open_backend(device or start.environment.get("device", "auto"), precision, threads, workers)
    changes = differences.over_time(differences.in_keys(start.environment, differences.environment_of(backend)))
    if changes:
        logger.warning(f"the results may differ from the run's, because {changes}")
    data = _same_data(run, start, data_root)
    updates = step - start.step
    logger.info(f"redoing {counted(updates, 'update')} from {source}, on {backend.description}")
    with open_loader(job, recipe.micro_batch, recipe.crops, backend, workers, gpu_transforms) as loader:
        custom = custom_function(recipe.augment.custom, start.code)
        for warning in loader.use_custom(custom, data.train, recipe.training_crop):
            logger.warning(warning)
        replayer = _Replayer(start, backend, loader, data)
        losses, before, after = replayer.redo(step)
        step = max(losses)
        inspection = Inspection(start.network, recipe, backend, before)
        files = []
        for batch in replayer.batches(range(step, step + 1)):
            inspection.follow(batch.images, batch.labels, batch.sampled.dropout_keys, recipe.batch)
            files += [
                (str(data.train.location(i)), ", ".join(data.class_names[label] for label in data.train.labels_of(i)))
                for i in batch.sampled.indices
            ]
        fault = inspection.first_fault or (inspection.fault_in_update(after) if after else None)
        if after and not fault and _diverged_in_validation(run, start, step):
            fault = replayer.fault_in_validation(job, after)
    comparison = _compare(losses, logged, expects_identical=recipe.reduce == "exact" and not changes)
    return Replay(step, losses[step], replayer.lr(step), comparison, files, inspection.norms(after), fault)


@dataclass(frozen=True)
class _Replayer:
    start: Snapshot
    backend: Backend[Any]
    loader: Loader
    data: DataSet

    def batches(self, steps: range) -> Iterator[Batch]:
        recipe, split = self.start.recipe, self.data.train
        return self.loader.stream(
            split, recipe.training_crop, sample_training_batches(recipe, split.labels, steps, 0, 1)
        )

    def lr(self, step: int) -> float:
        return self.start.recipe.learning_rate(self.start.recipe.steps_per_epoch(len(self.data.train)), step)

    def redo(self, last: int) -> tuple[dict[int, float], dict[str, HostArray], dict[str, HostArray] | None]:
        """Returns each step's loss, and the weights before and after the last step.

        A step that diverges is the last, and has None for the weights after it.
        """
        recipe, losses = self.start.recipe, {}
        replica = Replica(self.start.network, recipe, self.backend)
        replica.load(self.start.weights, self.start.state)
        steps = range(self.start.step + 1, last + 1)
        batches = self.batches(steps)
        for step in steps:
            if step == last:
                before = replica.weights()
            for batch in islice(batches, recipe.micro_batches):
                replica.accumulate(batch.images, batch.labels, batch.sampled.dropout_keys, recipe.batch)
            replica.update(self.lr(step), recipe.micro_batches, step)
            losses[step] = replica.totals().loss
            if not math.isfinite(losses[step]):
                return losses, replica.weights(), None
        return losses, before, replica.weights()

    def fault_in_validation(self, job: Job, weights: dict[str, HostArray]) -> Fault | None:
        replica = Replica(self.start.network, self.start.recipe, self.backend)
        replica.load(weights)
        for batch in validation_batches(job.comm, replica, self.loader, self.data.validation):
            if not np.isfinite(replica.infer(batch.images, batch.labels).losses[: len(batch.sampled.indices)]).all():
                inspection = Inspection(self.start.network, self.start.recipe, self.backend, weights)
                inspection.follow(batch.images, batch.labels, None, None)
                fault = inspection.first_fault
                return fault and fault._replace(what=f"{fault.what} during the validation after this update")
        return None


def _state_before(run: RunDirectory, step: int, last_logged: int) -> tuple[Snapshot, Path]:
    saved = checkpoints_in(run.replay_folder) | run.checkpoints()
    earlier = [saved[number] for number in sorted(saved, reverse=True) if number < step]
    if not earlier:
        hint = f"; the first that can be replayed is {min(saved) + 1}" if saved else ""
        raise InputError(f"--step {step}: {run.path} has no checkpoint before it{hint}")
    path, start = first_intact(earlier, lambda error: logger.warning(f"skipping a damaged checkpoint, {error}"))
    total, reached = start.recipe.total_steps(start.steps_per_epoch or 0), max(last_logged, *saved)
    # A job that died may have got as far as the next update that it would have logged.
    if step > min(total, reached + start.recipe.log_every):
        raise InputError(f"--step {step}: {run.path} has reached step {reached} of {total}")
    return start, path


def _diverged_in_validation(run: RunDirectory, start: Snapshot, step: int) -> bool:
    ends_epoch = start.recipe.validates_after(step, start.steps_per_epoch or 1)
    return ends_epoch and run.state() == State.DIVERGED and not validations_at(run.path, [step])


def _same_data(run: RunDirectory, start: Snapshot, root: Path | None) -> DataSet:
    root = root or run.recorded_data()
    val, earlier = run.recorded_val(root), PriorRun.of(start)
    data = open_data_set(root, ValidationOptions(val, start.recipe.holdout, earlier=earlier, is_same_run=True))
    then, now = LabelledData(start.class_names, start.data), LabelledData(data.class_names, data.fingerprint())
    if changes := differences.over_time(differences.in_training_data(then, now)):
        raise InputError(f"{root}: is not the data that {run.path} was trained on ({changes})")
    return data


def _compare(losses: dict[int, float], logged: dict[int, float], expects_identical: bool) -> Comparison | None:
    if not (shared := losses.keys() & logged.keys()):
        return None
    step = max(shared)
    comparison = Comparison(step, losses[step], logged[step], "identical")
    if losses[step] == logged[step]:
        return comparison
    is_rounding = not expects_identical and math.isclose(losses[step], logged[step], rel_tol=_ROUNDING)
    return replace(comparison, agreement="to rounding" if is_rounding else "different")
