"""What a user asks of a training job, and what follows from that before the job starts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from kilonet.formats.snapshot import Snapshot
from kilonet.models.handed import HandedObjects
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.run.starting_point import StartingPoint


@dataclass(frozen=True, kw_only=True)
class TrainingRequest:
    """The arguments of `kilonet train` and `kilonet resume`, apart from those that start the ranks."""

    recipe: str | None  # None for the stored one: the run's own, or its parent's
    data: Path | None  # None for the stored path
    out: Path
    overrides: Sequence[str] = ()  # each is KEY=VALUE
    val: Path | None = None
    device: str = "auto"
    init: Path | None = None
    parent: Path | None = None  # the run or checkpoint to branch from
    stop_after: int | None = None
    workers: int | None = None
    threads: int | None = None
    stage: str | None = None
    show_norms: bool = False
    tensorboard: bool = False
    no_nccl: bool = False
    gpu_transforms: bool = True
    has_restarts: bool = False
    is_dry_run: bool = False
    is_requeued: bool = False  # see `as_requeued`
    command: Sequence[str] = ()  # the words that started the job, which the run records
    handed: HandedObjects = field(default_factory=HandedObjects)  # their labels are in `recipe` and `overrides`

    def as_requeued(self) -> Self:
        """The request that continues this one from a checkpoint that it has saved, after a requeue or a restart.

        The checkpoint has all that was asked for, whereas the user may have edited the files for another run since.
        """
        return replace(self, recipe=None, overrides=(), init=None, parent=None, is_requeued=True)


def data_paths(point: StartingPoint, request: TrainingRequest) -> tuple[Path, Path | None]:
    """The paths of the data set and of --val. One that the request lacks comes from the run that it continues."""
    run, parent = point.run, request.parent
    if parent and not run.checkpoints():
        run = RunDirectory(parent if parent.is_dir() else parent.resolve().parent.parent)
    root = request.data or run.recorded_data()
    continues = request.recipe is None or (run is point.run and run.checkpoints())
    return root, request.val or (
        run.recorded_val(root) if continues and not point.validation_options(None).holdout else None
    )


def users_files(request: TrainingRequest, start: Snapshot) -> list[Path]:
    """The files that the user wrote for the run, whose git commit it records."""
    script = next((word for word in request.command[:3] if word.endswith(".py")), None)
    named = request.recipe, start.recipe.model, script, *(function.path for function in start.code.values())
    names = (name for name in named if isinstance(name, str | Path))
    return [Path(name) for name in names if os.path.isfile(name)]  # noqa: PTH113  (pathlib's raises on a long name)


def steps_to_make(start: Snapshot, stop_after: int | None) -> range:
    """The steps, counted from 1, between the snapshot and the end of the recipe or `stop_after`."""
    assert start.steps_per_epoch
    total = start.recipe.total_steps(start.steps_per_epoch)
    return range(start.step + 1, min(stop_after or total, total) + 1)
