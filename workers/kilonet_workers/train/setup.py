"""Sets a run up, hands it to the loop, and says how it ended. All input is checked before anything is written."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from kilonet.backends.base import Backend
from kilonet.config.recipe import Recipe
from kilonet.formats.records import validations_at
from kilonet.formats.snapshot import Snapshot
from kilonet.models.lookup import load_blueprint
from kilonet.runtime.costs import check_memory
from kilonet.runtime.replica import Replica
from kilonet_workers.cli.terminal import say
from kilonet_workers.data.discovery import DataSet
from kilonet_workers.data.loading.starting import open_loader
from kilonet_workers.data.spot_check import SpotCheck
from kilonet_workers.data.staging import stage
from kilonet_workers.distributed.comm.allreduce import Reducer, open_reducer
from kilonet_workers.distributed.exit_status import INTERRUPTED
from kilonet_workers.distributed.job import Job
from kilonet_workers.distributed.launch import attempt_token, is_restart
from kilonet_workers.distributed.supervision.stalls import Beat
from kilonet_workers.evaluation.metrics import Accuracy
from kilonet_workers.monitoring.reporting import Reporter
from kilonet_workers.monitoring.tensorboard import check_tensorboard
from kilonet_workers.run import same_inputs
from kilonet_workers.run.claim import ClaimedRun, claim
from kilonet_workers.run.differences import environment_of
from kilonet_workers.run.directory import RunDirectory, State
from kilonet_workers.run.saving import Saver, check_room
from kilonet_workers.run.start import Start, take_over
from kilonet_workers.run.starting_point import StartingPoint
from kilonet_workers.train.dry_run import DryRun
from kilonet_workers.train.linear_probe import with_fitted_classifier
from kilonet_workers.train.loop import Loop, StopRequestedError

# Indexing, converting or staging ImageNet on a slow file system.
_SETTING_UP_S = 6 * 3600.0


@dataclass(frozen=True)
class TrainingRequest:
    recipe: str | None  # None for the stored one: the run's own, or its parent's
    data: Path | None  # the same
    out: Path
    overrides: Sequence[str] = ()
    device: str = "auto"
    init: Path | None = None
    stop_after: int | None = None
    workers: int | None = None
    threads: int | None = None
    show_norms: bool = False
    parent: Path | None = None  # the checkpoint to branch from
    has_restarts: bool = False
    stage: str | None = None
    is_dry_run: bool = False
    tensorboard: bool = False
    no_nccl: bool = False
    val: Path | None = None


def train(job: Job, request: TrainingRequest) -> int:
    """Returns the exit status."""
    with ExitStack() as cleanup:
        job.stall_limit.beat(_SETTING_UP_S)
        return _train(job, request, RunDirectory(request.out), job.stall_limit.beat, cleanup)


def _train(job: Job, request: TrainingRequest, run: RunDirectory, beat: Beat, cleanup: ExitStack) -> int:
    job.on_first(lambda: check_tensorboard() if request.tensorboard else None)
    asked = job.on_all(lambda: None if request.recipe is None else load_blueprint(request.recipe, request.overrides))
    same_inputs.check_same_recipe(job, asked, request.stop_after)
    job.on_first(run.check_usable)
    job.on_first(lambda: run.check_free(attempt_token()))
    origins = request.init, request.parent
    start, backend, data = _open(job, request, StartingPoint(run, asked, request.overrides, *origins))
    recipe = start.snapshot.recipe
    total = recipe.total_steps(recipe.steps_per_epoch(len(data.train)))
    steps = updates_to_make(start.snapshot, request.stop_after)
    if not steps and (request.is_dry_run or job.on_first(lambda: _is_settled(run, start))):
        if job.is_first:
            say(_outcome(run, start.snapshot.step, total))
        return 0
    job.on_first(lambda: check_room(run, start.snapshot, len(steps), for_restarts=request.has_restarts))
    spot_check = job.on_all(lambda: SpotCheck((data.train, data.validation) if job.local_rank == 0 else ()))
    # Before the memory is checked, as NCCL takes its share.
    reducer = cleanup.enter_context(open_reducer(job.comm, backend, beat, no_nccl=request.no_nccl))
    beat(_SETTING_UP_S)
    job.on_all(lambda: check_memory(start.snapshot.network, recipe, backend, job.host_ranks))
    if request.stage:
        data, staged = stage(job, data, request.stage, cleanup)
        start = replace(start, notes=(staged, *start.notes))

    loader = cleanup.enter_context(open_loader(job, recipe.micro_batch, recipe.image_bytes, backend, request.workers))
    if start.needs_fitting and not request.is_dry_run:
        fitted, note = with_fitted_classifier(job, start.snapshot, backend, loader, data.train)
        start = replace(start, snapshot=fitted, notes=(*start.notes, note))
    replica = job.on_all(lambda: _prepared_replica(start.snapshot, backend, reducer))
    warnings = [
        *data.warnings,
        *_idle_ranks(replica, job.comm.size),
        *same_inputs.mixed_environments(job, environment_of(backend)),
    ]
    introduction = *_introduction(replica, data, reducer.description, job.comm.size), *start.notes
    if request.is_dry_run:
        said = *introduction, *(f"warning: {warning}" for warning in (*start.warnings, *warnings))
        for line in chain(said, DryRun(job, replica, loader, data, beat).lines(start.snapshot, steps)):
            if job.is_first:
                say(line)
        return 0
    claimed = _take_over(job, run, start, cleanup)
    start = replace(start, snapshot=replace(start.snapshot, weights={}, state={}))  # frees their memory
    reporter = saver = None
    if claimed:
        reporter = Reporter(
            claimed, start, steps, job.comm.size, tensorboard=request.tensorboard, notes_steps=bool(attempt_token())
        )
        for line in introduction:
            reporter.line(line)
        for warning in (*start.warnings, *warnings):
            reporter.warn(warning)
        cleanup.enter_context(reporter.showing())
        saver = cleanup.enter_context(Saver(claimed, replica, start.snapshot, for_restarts=request.has_restarts))

    loop = Loop(job, replica, loader, data, spot_check, claimed, reporter, saver, beat, request.show_norms)
    step = max(steps, default=start.snapshot.step)
    try:
        loop.train(steps, start.needs_validation)
        state, status = State.FINISHED if step == total else State.STOPPED, 0
    except StopRequestedError as stop:
        step, state, status = stop.step, stop.state, INTERRUPTED
    if reporter and claimed:
        reporter.finish()
        claimed.set_state(state)
        ended = RunDirectory(claimed.shown_path)
        reporter.line(_interruption(ended, step, total) if status else _outcome(ended, step, total))
    job.comm.allgather(None)  # some launchers kill the job at the first exit, so all is written before any
    return status


def _take_over(job: Job, run: RunDirectory, start: Start, cleanup: ExitStack) -> ClaimedRun | None:
    """None on all ranks but the first."""
    claimed: ClaimedRun | None = None

    def on_first() -> tuple[Path, str | None]:
        nonlocal claimed
        claimed = cleanup.enter_context(claim(run.path, attempt_token()))
        with claimed.naming():
            take_over(claimed, start)
        return run.path.absolute(), claimed.token

    job.stall_limit.report_to(*job.on_first(on_first))
    return claimed


def _open(job: Job, request: TrainingRequest, point: StartingPoint) -> tuple[Start, Backend[Any], DataSet]:
    early = job.on_first(point.early_recipe)
    root, val = job.on_first(lambda: data_places(point, request))
    root, val = request.data or root, request.val or val  # a rank may have been given its own copy
    backend = job.open_backend(request.device, early.precision, request.threads, request.workers)
    data = same_inputs.open_same_data(job, root, job.on_first(lambda: point.splitting(val))._replace(val=val))
    start = job.on_first(lambda: point.start(data, backend))
    if is_restart() and (resuming := f"resuming after step {start.snapshot.step}") not in start.notes:
        start = replace(start, notes=(*start.notes, resuming))
    marker = start.marker._replace(data=str(root.absolute()), val=str(val.absolute()) if val else None)
    return replace(start, marker=marker), backend, data


def data_places(point: StartingPoint, request: TrainingRequest) -> tuple[Path, Path | None]:
    """Of the data and of --val. Where the command gives none, they are those of the run that it goes on from."""
    run, parent = point.run, request.parent
    if parent and not run.checkpoints():
        run = RunDirectory(parent if parent.is_dir() else parent.resolve().parent.parent)
    root = request.data or run.recorded_data()
    goes_on = request.recipe is None or (run is point.run and run.checkpoints())
    return root, request.val or (run.recorded_val(root) if goes_on and not point.splitting(None).holdout else None)


def updates_to_make(start: Snapshot, stop_after: int | None) -> range:
    assert start.steps_per_epoch
    total = start.recipe.total_steps(start.steps_per_epoch)
    return range(start.step + 1, min(stop_after or total, total) + 1)


def _is_settled(run: RunDirectory, start: Start) -> bool:
    """Whether a job with no update to make has nothing to write either."""
    return bool(start.found) and not (start.needs_validation or start.damaged or run.state() == State.RUNNING)


def _prepared_replica(start: Snapshot, backend: Backend[Any], reducer: Reducer) -> Replica:
    replica = Replica(start.network, start.recipe, backend, reducer.bind_allreduce)
    replica.load(start.weights, start.state)
    # Both now, so that a lack of memory shows before the first epoch and not after it.
    replica.prepare(start.recipe.micro_batch, start.recipe.batch)
    replica.prepare(start.recipe.micro_batch, None)
    return replica


def _introduction(replica: Replica, data: DataSet, route: str, ranks: int) -> list[str]:
    network, recipe = replica.network, replica.recipe
    last = network.layers[(frozen := network.frozen_layers) - 1]
    return [
        f"model   {network.source}, {network.parameter_count:,} parameters, {_sides(recipe)}",
        *([f"frozen  every layer up to {last.name_at(frozen - 1)}"] if frozen else []),
        *data.account(),
        f"device  {replica.backend.description}",
        f"ranks   {ranks}, with {recipe.reduce} sums through {route}" if ranks > 1 else "ranks   1, without MPI",
    ]


def _sides(recipe: Recipe) -> str:
    sizes = " to ".join(map(str, dict.fromkeys((recipe.size_in(0), recipe.image_size))))
    validated = recipe.preprocessing.sides
    return validated if validated.startswith(f"{sizes} ") else f"{sizes} px, validated at {validated}"


def _idle_ranks(replica: Replica, ranks: int) -> list[str]:
    count = replica.recipe.micro_batches
    return [f"a batch is {count} micro-batches, so {ranks - count} of {ranks} ranks only validate"] * (ranks > count)


def _interruption(run: RunDirectory, step: int, total: int) -> str:
    return f"interrupted after step {step} of {total}, saved in {run.path}; run the command again to go on"


def _outcome(run: RunDirectory, step: int, total: int) -> str:
    if step < total:
        return f"stopped after step {step} of {total}, saved in {run.path}; leave out --stop-after to go on"
    with suppress(OSError):  # the run has finished all the same
        if record := validations_at(run.path, [step]).get(step):
            return f"finished {run.path}: {Accuracy(*(record[key] for key in Accuracy._fields))}"
    return f"finished {run.path}"
