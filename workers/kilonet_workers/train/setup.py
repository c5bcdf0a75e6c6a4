"""Sets a run up, hands it to the loop, and says how it ended. All input is checked before anything is written."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kilonet.backends.base import Backend
from kilonet.backends.target import Target
from kilonet.config.recipe import Recipe
from kilonet.formats.records import validations_at
from kilonet.formats.snapshot import Snapshot
from kilonet.models.lookup import load_blueprint
from kilonet.network.network import Network
from kilonet.runtime.costs import check_memory, micro_batch_advice
from kilonet.runtime.replica import Replica
from kilonet_workers.data.discovery import DataSet
from kilonet_workers.data.loading.custom import custom_function
from kilonet_workers.data.loading.loader import Loader, open_loader
from kilonet_workers.data.spot_check import SpotCheck
from kilonet_workers.data.staging import stage
from kilonet_workers.distributed.comm.allreduce import Reducer, open_reducer
from kilonet_workers.distributed.job import Job
from kilonet_workers.distributed.launch import attempt_token, is_restart
from kilonet_workers.evaluation.metrics import Accuracy
from kilonet_workers.evaluation.scores import prepare_scoring
from kilonet_workers.evaluation.validation import Validator, describe_val_sets, open_same_val_sets
from kilonet_workers.monitoring.callbacks import Callback, TrainingPlan
from kilonet_workers.monitoring.dispatch import Callbacks
from kilonet_workers.monitoring.insights import InsightWriter
from kilonet_workers.monitoring.loggers import MetricsLogger, ProgressBar, StepCounter, TextLogger
from kilonet_workers.monitoring.own_callbacks import load_callbacks
from kilonet_workers.monitoring.run_log import RunLog, logger
from kilonet_workers.monitoring.tensorboard import TensorBoardLogger, check_tensorboard
from kilonet_workers.monitoring.timing import Speedometer
from kilonet_workers.monitoring.trackers import check_trackers, has_unsent_records, tracker_callbacks
from kilonet_workers.monitoring.trackers.callback import CLOSING_S
from kilonet_workers.monitoring.update_norms import UpdateNorms
from kilonet_workers.run import same_inputs
from kilonet_workers.run.claim import ClaimedRun, claim
from kilonet_workers.run.differences import environment_of
from kilonet_workers.run.directory import RunDirectory, State
from kilonet_workers.run.provenance import record_job
from kilonet_workers.run.result import Run
from kilonet_workers.run.saving import Saver, check_disk_space
from kilonet_workers.run.start import Start, prepare_run_directory
from kilonet_workers.run.starting_point import StartingPoint
from kilonet_workers.train.dry_run import DryRun
from kilonet_workers.train.linear_probe import with_fitted_classifier
from kilonet_workers.train.loop import Loop, StopRequestedError, Writers
from kilonet_workers.train.request import TrainingRequest, data_paths, steps_to_make, users_files

# Added to the stall limit for set-up, which may index, convert or stage ImageNet on a slow file system.
_SETTING_UP_S = 6 * 3600.0


class Outcome(NamedTuple):
    """How far a run has come when its job ends."""

    step: int
    total_steps: int
    was_interrupted: bool = False  # by a signal or by `kilonet stop`
    ended_by: str | None = None  # the callback that has ended it early, with its reason


def train(job: Job, request: TrainingRequest, callbacks: Sequence[object] = ()) -> Outcome:
    """Trains, resumes or branches a run, or makes a dry run of it. All ranks call this together.

    Bad input raises an InputError, and a divergence a JobError. `callbacks` run on rank 0, after the recipe's.
    """
    job.stall_limit.beat(_SETTING_UP_S)
    run = RunDirectory(request.out)
    start, backend, data = _open_inputs(job, request, run)
    steps = steps_to_make(start.snapshot, request.stop_after)
    recipe = start.snapshot.recipe
    own_callbacks = job.on_all(lambda: load_callbacks(start.snapshot, callbacks) if job.is_first else [])
    has_own_callbacks = job.comm.broadcast(bool(own_callbacks))
    # The command that a callback has ended stays done, as a finished run's does. `resume` goes on.
    stays_done = request.recipe is not None or request.is_requeued
    has_ended = has_own_callbacks and stays_done and job.on_first(run.state) == State.ENDED_EARLY
    steps = steps[:0] if has_ended else steps
    plan = TrainingPlan(run.path, recipe, start.snapshot.shown_names, steps, recipe.steps_per_epoch(len(data.train)))
    untrained = Outcome(start.snapshot.step, plan.total_steps, ended_by="a callback" if has_ended else None)
    if not steps and (request.is_dry_run or job.on_first(lambda: _has_nothing_to_write(run, start))):
        if job.is_first:
            logger.info(_closing_line(run.path, untrained))
        return untrained
    job.on_first(lambda: check_trackers(recipe.track, run))
    job.on_first(lambda: check_disk_space(run, start.snapshot, len(steps), for_restarts=request.has_restarts))
    val_sets = open_same_val_sets(job, start.snapshot)
    spot_check = job.on_all(lambda: SpotCheck((data.train, data.validation) if job.local_rank == 0 else ()))

    with ExitStack() as cleanup:
        # Before the memory is checked, because NCCL takes some.
        reducer = cleanup.enter_context(open_reducer(job.comm, backend, job.stall_limit.beat, no_nccl=request.no_nccl))
        job.stall_limit.beat(_SETTING_UP_S)
        target = backend.target if request.gpu_transforms else backend.target.without_image_pipeline()
        job.on_all(lambda: check_memory(start.snapshot.network, recipe, backend, target, job.host_ranks))
        advice = _speed_advice(job, start.snapshot, backend, target)
        if request.stage:
            data, staged = stage(job, data, request.stage, cleanup)
            start = replace(start, notes=(staged, *start.notes))
        loader = cleanup.enter_context(
            open_loader(job, recipe.micro_batch, recipe.crops, backend, request.workers, request.gpu_transforms)
        )
        custom = job.on_first(lambda: custom_function(recipe.augment.custom, start.snapshot.code))
        custom_warnings = job.on_all(lambda: loader.use_custom(custom, data.train, recipe.training_crop))
        if start.needs_fitting and not request.is_dry_run:
            fitted, note = with_fitted_classifier(job, start.snapshot, backend, loader, data.train)
            start = replace(start, snapshot=fitted, notes=(*start.notes, note))
            del fitted  # or its weights would outlive those of `start`
        replica = job.on_all(lambda: _prepared_replica(start.snapshot, backend, reducer))
        opening = _Opening(
            lines=[
                *_description(replica, loader, data, reducer.description, job.comm.size),
                *describe_val_sets(val_sets),
                *advice,
                *start.notes,
            ],
            warnings=[
                *start.warnings,
                *data.warnings,
                *custom_warnings,
                *(warning for split in val_sets.values() for warning in split.warnings),
                *_idle_ranks(recipe, job.comm.size),
                *same_inputs.mixed_environments(job, environment_of(backend)),
            ],
        )
        if request.is_dry_run:
            _dry_run(job, DryRun(job, replica, loader, data, val_sets).lines(start.snapshot, steps), opening)
            return untrained

        claimed = _claim_run(job, run, start, cleanup)
        start = replace(start, snapshot=replace(start.snapshot, weights={}, state={}))  # frees their memory
        speedometer = Speedometer(recipe, steps.start, plan.steps_per_epoch)
        writers, observers = None, Callbacks()
        if claimed:
            saver = cleanup.enter_context(Saver(claimed, replica, start.snapshot, for_restarts=request.has_restarts))
            writers = Writers(claimed, RunLog(claimed), saver)
            opening.write_to(writers.log)
            writers.log.info(
                record_job(claimed, request.command, users_files(request, start.snapshot), start.snapshot.step)
            )
            observers = Callbacks(_built_in_callbacks(request, writers, replica, speedometer), writers.log)
            observers.add_own(own_callbacks, Run(run.path, request.device), replica.weights)
        cleanup.callback(observers.notify, "close")
        cleanup.callback(job.stall_limit.beat, CLOSING_S * len(recipe.track))
        observers.notify("on_start", plan)
        job.comm.allgather(None)  # rewriting TensorBoard's history may be slow, so all wait under set-up's stall limit
        validator = Validator(
            comm=job.comm,
            replica=replica,
            loader=loader,
            split=data.validation,
            val_sets=val_sets,
            validation_set=start.validation_set,
            warn=writers.log.warning if writers else lambda _: None,
        )
        loop = Loop(
            job=job,
            plan=plan,
            replica=replica,
            loader=loader,
            data=data,
            spot_check=spot_check,
            validator=validator,
            speedometer=speedometer,
            callbacks=observers,
            has_own_callbacks=has_own_callbacks,
            writers=writers,
        )
        outcome = _run_loop(loop, untrained, validate_first=start.needs_validation)
    job.comm.allgather(None)  # some launchers kill the job at the first exit, so all is written before any
    return outcome


class _Opening(NamedTuple):
    """What a job logs before its first step."""

    lines: list[str]
    warnings: list[str]

    def write_to(self, log: RunLog | logging.Logger) -> None:
        for line in self.lines:
            log.info(line)
        for warning in self.warnings:
            log.warning(warning)


def _open_inputs(job: Job, request: TrainingRequest, run: RunDirectory) -> tuple[Start, Backend[Any], DataSet]:
    """Checks the recipe and the run directory, opens the device and the data, and finds the state to start from."""
    if request.tensorboard:
        job.on_first(check_tensorboard)
    name, handed = request.recipe, request.handed
    asked = job.on_all(lambda: None if name is None else load_blueprint(name, request.overrides, handed.models))
    same_inputs.check_same_recipe(job, asked, request.stop_after)
    job.on_first(run.check_usable)
    job.on_first(lambda: run.check_free(attempt_token()))
    point = StartingPoint(run, asked, request.overrides, request.init, request.parent, handed.functions)
    job.on_first(point.early_recipe)
    precision = job.on_first(lambda: point.precision)
    root, val = job.on_first(lambda: data_paths(point, request))
    root, val = request.data or root, request.val or val  # a rank may have been given its own copy
    backend = job.open_backend(request.device, precision, request.threads, request.workers)
    options = job.on_first(lambda: point.validation_options(val))._replace(val=val)
    data = same_inputs.open_same_data(job, root, options)
    start = job.on_first(lambda: point.start(data, backend))
    if request.is_requeued:
        start = replace(start, notes=("recipe  the run's stored one, as after every requeue or restart", *start.notes))
    if is_restart() and (resuming := f"resuming after step {start.snapshot.step}") not in start.notes:
        start = replace(start, notes=(*start.notes, resuming))
    info = start.info._replace(data=str(root.absolute()), val=str(val.absolute()) if val else None)
    return replace(start, info=info), backend, data


def _has_nothing_to_write(run: RunDirectory, start: Start) -> bool:
    """Whether a job with no step to make can leave the run directory as it is."""
    if not start.found or start.needs_validation or start.damaged or run.state() == State.RUNNING:
        return False
    return not has_unsent_records(start.snapshot.recipe.track, run)


def _prepared_replica(start: Snapshot, backend: Backend[Any], reducer: Reducer) -> Replica:
    replica = Replica(start.network, start.recipe, backend, reducer.bind_allreduce)
    replica.load(start.weights, start.state)
    # Validation's program is built now too, so that a lack of memory shows before the first epoch and not after it.
    replica.prepare(start.recipe.micro_batch, start.recipe.batch)
    prepare_scoring(replica, start.recipe.micro_batch)
    return replica


def _dry_run(job: Job, lines: Iterator[str], opening: _Opening) -> None:
    if job.is_first:
        opening.write_to(logger)
    for line in lines:
        if job.is_first:
            logger.info(line)


def _claim_run(job: Job, run: RunDirectory, start: Start, cleanup: ExitStack) -> ClaimedRun | None:
    """Rank 0 takes the run directory for this job, and gets it. The other ranks get None."""
    claimed: ClaimedRun | None = None

    def on_first() -> tuple[Path, str | None]:
        nonlocal claimed
        claimed = cleanup.enter_context(claim(run.path, attempt_token()))
        with claimed.naming():
            prepare_run_directory(claimed, start)
        return run.path.absolute(), claimed.token

    job.stall_limit.report_to(*job.on_first(on_first))
    return claimed


def _built_in_callbacks(
    request: TrainingRequest, writers: Writers, replica: Replica, speedometer: Speedometer
) -> list[Callback]:
    run, log = writers.run, writers.log
    insights = InsightWriter(run)
    callbacks = [insights, UpdateNorms(replica, insights, log, show=request.show_norms), MetricsLogger(run, log)]
    if request.tensorboard:
        callbacks.append(TensorBoardLogger(run))
    if attempt_token():
        callbacks.append(StepCounter(run))
    return [*callbacks, *tracker_callbacks(replica.recipe.track, run), TextLogger(log), ProgressBar(speedometer)]


def _run_loop(loop: Loop, untrained: Outcome, *, validate_first: bool) -> Outcome:
    """Trains, and records in the run directory how that ended."""
    try:
        loop.train(validate_first)
        outcome = untrained._replace(step=untrained.step + len(loop.plan.steps))
        state = State.FINISHED if outcome.step == outcome.total_steps else State.STOPPED
    except StopRequestedError as stop:
        outcome, state = Outcome(stop.step, loop.plan.total_steps, not stop.reason, stop.reason or None), stop.state
    if outcome.ended_by:
        state = State.ENDED_EARLY
    loop.callbacks.notify("on_end")
    if loop.writers:
        loop.writers.run.set_state(state)
        loop.writers.log.info(_closing_line(loop.writers.run.shown_path, outcome))
    loop.raise_callbacks_error()
    return outcome


def _description(replica: Replica, loader: Loader, data: DataSet, route: str, ranks: int) -> Iterator[str]:
    network, recipe = replica.network, replica.recipe
    yield f"model   {network.source}, {network.parameter_count:,} parameters, {_image_sizes(recipe)}"
    if frozen := network.last_frozen_module:
        yield f"frozen  every layer up to {frozen}"
    yield from _criterion_lines(network, recipe)
    yield from data.summary_lines()
    yield f"device  {replica.backend.description}"
    if not replica.backend.uses_host_memory:
        training, validation = ("on the GPU" if loader.defers(crop) else "in Pillow" for crop in recipe.crops)
        yield f"images  transformed {training}" + (f", and {validation} for validation" * (training != validation))
    yield f"ranks   {ranks}, with {recipe.reduce} allreduce through {route}" if ranks > 1 else "ranks   1, without MPI"


def _criterion_lines(network: Network, recipe: Recipe) -> Iterator[str]:
    criterion = network.criterion
    if recipe.has_own_loss:
        yield f"loss    {recipe.loss}"
    if weights := criterion.class_weights:
        yield f"loss    with class weights from {min(weights):.3g} to {max(weights):.3g}"
    if teacher := criterion.teacher:
        size = f"{teacher.network.parameter_count:,} parameters"
        yield f"teacher {recipe.distill.teacher}, {size}, checksum {criterion.teacher_checksum}"


def _image_sizes(recipe: Recipe) -> str:
    sizes = " to ".join(map(str, dict.fromkeys((recipe.size_in(0), recipe.image_size))))
    validated = recipe.preprocessing.sides
    return validated if validated.startswith(f"{sizes} ") else f"{sizes} px, validated at {validated}"


def _speed_advice(job: Job, start: Snapshot, backend: Backend[Any], target: Target) -> list[str]:
    """All ranks call this together, before they allocate. The GPU with the least free memory decides."""
    free = job.comm.allgather(None if backend.on_host else backend.free_bytes())
    if None in free:
        return []
    arguments = start.network, start.recipe, target, job.comm.size, min(each or 0 for each in free)
    advice = job.on_first(lambda: micro_batch_advice(*arguments))
    return [f"speed   {advice}"] if advice else []


def _idle_ranks(recipe: Recipe, ranks: int) -> Iterator[str]:
    count = recipe.micro_batches
    if ranks > count:
        yield f"a batch is {count} micro-batches, so {ranks - count} of {ranks} ranks only validate"


def _closing_line(run: Path, outcome: Outcome) -> str:
    position = f"after step {outcome.step} of {outcome.total_steps}, saved in {run}"
    if outcome.ended_by:
        return f"ended early by {outcome.ended_by}, {position}; `kilonet resume` goes on"
    if outcome.was_interrupted:
        return f"interrupted {position}; run the command again to go on"
    if outcome.step < outcome.total_steps:
        return f"stopped {position}; leave out --stop-after to go on"
    with suppress(OSError):  # the run has finished all the same
        if record := validations_at(run, [outcome.step]).get(outcome.step):
            return f"finished {run}: {Accuracy.in_record(record)}"
    return f"finished {run}"
