"""Sets a run up, hands it to the loop, and says how it ended. All input is checked before anything is written."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from kilonet.formats.snapshot import Snapshot
from kilonet.models.lookup import load_blueprint
from kilonet.replica import Replica
from kilonet_workers.comm.gradients import Reducer, open_reducer
from kilonet_workers.data.discovery import DataSet, open_data_set
from kilonet_workers.data.loader import Loader
from kilonet_workers.evaluate import Accuracy
from kilonet_workers.job import Job
from kilonet_workers.loop import Loop
from kilonet_workers.reporting import Reporter
from kilonet_workers.run_directory import RunDirectory
from kilonet_workers.starting_point import starting_point
from kilonet_workers.terminal import say


@dataclass(frozen=True)
class TrainingRequest:
    recipe: str
    data: Path
    out: Path
    overrides: Sequence[str] = ()
    device: str = "auto"
    init: Path | None = None
    stop_after: int | None = None
    workers: int | None = None
    threads: int | None = None
    show_norms: bool = False


def train(job: Job, request: TrainingRequest) -> None:
    blueprint = job.on_all(lambda: load_blueprint(request.recipe, request.overrides))
    recipe, run = blueprint.recipe, RunDirectory(request.out)
    checkpoint = job.on_first(run.latest_checkpoint)
    backend = job.open_backend(request.device, recipe.precision, request.threads)
    data = job.on_first(lambda: open_data_set(request.data))
    start = job.on_all(lambda: starting_point(blueprint, data, checkpoint, request.init))
    steps_per_epoch = recipe.steps_per_epoch(len(data.train))
    total = recipe.epochs * steps_per_epoch
    steps = range(start.step + 1, min(request.stop_after or total, total) + 1)
    if not steps:
        if job.is_first:
            say(_outcome(run, start.step, total))
        return

    def build_replica() -> Replica:
        replica = Replica(start.network, recipe, backend)
        replica.load(start.weights, start.velocity)
        # Both now, so that a lack of memory shows before the first epoch and not after it.
        replica.prepare(recipe.micro_batch, recipe.batch)
        replica.prepare(recipe.micro_batch, None)
        return replica

    workers = job.loader_workers(backend, request.workers)
    with Loader(recipe.micro_batch, recipe.image_size, workers) as loader:
        replica = job.on_all(build_replica)
        start = replace(start, weights={}, velocity={})
        reducer = open_reducer(job.comm, backend)
        job.on_first(lambda: run.begin(recipe, start.step))
        reporter = None
        if job.is_first:
            reporter = Reporter(run, steps, steps_per_epoch, recipe.epochs, recipe.batch, job.comm.size)
            for line in _introduction(start, data, backend.description, reducer, job.comm.size):
                reporter.line(line)
        with reporter.showing() if reporter else nullcontext():
            reduction = replica.bind_reduction(reducer.allreduce) if job.comm.size > 1 else []
            Loop(
                job, replica, reduction, loader, data, run, reporter, start, steps_per_epoch, request.show_norms
            ).train(steps)
            if reporter:
                reporter.line(_outcome(run, steps[-1], total))


def _introduction(start: Snapshot, data: DataSet, device: str, reducer: Reducer, ranks: int) -> list[str]:
    network, recipe = start.network, start.recipe
    lines = [
        f"model   {network.source}, {network.parameter_count:,} parameters, {recipe.image_size} px",
        f"data    {network.classes} classes, {len(data.train):,} images to train, {len(data.validation):,} to validate",
        f"device  {device}",
        f"ranks   {ranks}, with gradients through {reducer.description}" if ranks > 1 else "ranks   1, without MPI",
    ]
    if ranks > recipe.micro_batches:
        idle = ranks - recipe.micro_batches
        lines.append(
            f"warning: a batch is {recipe.micro_batches} micro-batches, so {idle} of {ranks} ranks only validate"
        )
    if start.step:
        lines.append(f"resuming after step {start.step}")
    return lines


def _outcome(run: RunDirectory, step: int, total: int) -> str:
    if step < total:
        return f"stopped after step {step} of {total}, saved in {run.path}; leave out --stop-after to go on"
    record = run.last_validation()
    return f"finished {run.path}" + (f": {Accuracy(*(record[key] for key in Accuracy._fields))}" if record else "")
