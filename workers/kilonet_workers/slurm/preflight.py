"""Runs on the login node those of `train`'s checks that can run there, so that a bad job never waits in the queue."""

import logging
from collections.abc import Iterable
from pathlib import Path

from kilonet.errors import InputError, RecipeUse
from kilonet.formats.files import index_names
from kilonet.formats.hub import repository_in
from kilonet.formats.snapshot import Snapshot
from kilonet.models.lookup import load_blueprint
from kilonet_workers.data.discovery import DataSet, ValidationOptions, open_data_set
from kilonet_workers.data.forms.patterns import may_exist
from kilonet_workers.data.staging import check_stageable
from kilonet_workers.evaluation.validation import open_val_set
from kilonet_workers.monitoring.tensorboard import check_tensorboard
from kilonet_workers.monitoring.trackers import check_trackers
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.run.saving import check_disk_space
from kilonet_workers.run.starting_point import StartingPoint
from kilonet_workers.slurm.resources import Allocation
from kilonet_workers.train.request import TrainingRequest, data_paths, steps_to_make

logger = logging.getLogger(__name__)


class Preflight:
    """Checks the runs of one submission. With `sees_inputs` false, it does not look at the data or the weights."""

    def __init__(self, allocation: Allocation, *, sees_inputs: bool) -> None:
        self._allocation, self._sees_inputs = allocation, sees_inputs
        self._opened_data: tuple[ValidationOptions, DataSet] | None = None  # the runs of a sweep mostly share it
        self._warned: set[str] = set()

    def check(self, request: TrainingRequest) -> int:
        """Raises InputError if the job could not run, and otherwise returns the memory that a node needs, in MiB."""
        assert request.recipe
        if request.tensorboard:
            check_tensorboard()
        run, requested = RunDirectory(request.out), load_blueprint(request.recipe, request.overrides)
        run.check_usable()
        point = StartingPoint(run, requested, request.overrides, request.init, request.parent)
        recipe = point.early_recipe()
        check_trackers(recipe.track, run)
        self._allocation.check_gpus_are_used(recipe, may_change_recipe=not run.checkpoints())
        self.warn([self._allocation.uneven_load_warning(recipe)])
        if self._sees_inputs:
            start, data = self._start(point, request)
        else:
            network = requested.network(None)
            if not run.checkpoints():
                requested.check(RecipeUse.RUN, network)
            start, data = Snapshot(network, recipe, index_names(network.classes), {}), None
        return self._allocation.memory_mb(start, point.precision, data, request.workers, request.stage)

    def warn(self, warnings: Iterable[str | None]) -> None:
        """Logs each warning once, however many of a sweep's runs give it."""
        for warning in warnings:
            if warning and warning not in self._warned:
                self._warned.add(warning)
                logger.warning(warning)

    def _start(self, point: StartingPoint, request: TrainingRequest) -> tuple[Snapshot, DataSet]:
        root, val = data_paths(point, request)
        _refuse_missing([root, val])
        if not point.run.checkpoints():  # after that, the run no longer needs the weights that it started from
            _refuse_missing([request.init, request.parent])
        options = point.validation_options(val)._replace(val=val)
        if not self._opened_data or self._opened_data[0] != options:
            self._opened_data = options, open_data_set(root, options)
        data = self._opened_data[1]
        start = point.start(data, None)
        if steps := steps_to_make(start.snapshot, request.stop_after):
            check_disk_space(point.run, start.snapshot, len(steps))
        if request.stage:
            check_stageable(data)
        self.warn(data.warnings)
        for name in start.snapshot.recipe.val_sets:
            self.warn(open_val_set(start.snapshot, name).warnings)
        return start.snapshot, data


def _refuse_missing(paths: Iterable[Path | None]) -> None:
    for path in paths:
        if path and not may_exist(path) and not repository_in(path):
            raise InputError(f"{path}: no such file or folder. If only the nodes see it, give --inputs-on-nodes")
