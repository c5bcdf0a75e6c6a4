"""Makes those of `train`'s checks that need neither ranks nor a device, for jobs that will start later."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kilonet.config.extensions import Distill
from kilonet.config.recipe import Precision, Recipe
from kilonet.errors import InputError, RecipeUse
from kilonet.formats.files import index_names
from kilonet.formats.hub import repository_in
from kilonet.formats.snapshot import Snapshot
from kilonet.images.custom import CustomAugmentation
from kilonet.models.lookup import load_blueprint
from kilonet_workers.data.discovery import DataSet, ValidationOptions, open_data_set
from kilonet_workers.data.forms.patterns import may_exist
from kilonet_workers.data.loading.custom import custom_function
from kilonet_workers.data.staging import check_stageable
from kilonet_workers.evaluation.validation import open_val_set
from kilonet_workers.monitoring.own_callbacks import load_callbacks
from kilonet_workers.monitoring.tensorboard import check_tensorboard
from kilonet_workers.monitoring.trackers import check_trackers, has_unsent_records
from kilonet_workers.run.directory import RunDirectory, State
from kilonet_workers.run.saving import check_disk_space
from kilonet_workers.run.start import Start
from kilonet_workers.run.starting_point import StartingPoint
from kilonet_workers.train.request import TrainingRequest, data_paths, steps_to_make

logger = logging.getLogger(__name__)


class CheckedJob(NamedTuple):
    recipe: Recipe  # completed for the data and the initial weights, if those can be seen
    has_work: bool  # false if it is known to leave its run as it is


class Preflight:
    """Checks jobs on one data set. With `sees_inputs` false, it does not look at the data or the weights."""

    hint_for_missing = ""

    def __init__(self, *, sees_inputs: bool = True) -> None:
        self._sees_inputs = sees_inputs
        self._opened_data: list[tuple[ValidationOptions, DataSet]] = []  # the runs of a sweep mostly share one
        self._warned: set[str] = set()

    def check(self, request: TrainingRequest) -> CheckedJob:
        """Raises InputError if the job could not run."""
        assert request.recipe
        if request.tensorboard:
            check_tensorboard()
        run, requested = RunDirectory(request.out), load_blueprint(request.recipe, request.overrides)
        run.check_usable()
        point = StartingPoint(run, requested, request.overrides, request.init, request.parent)
        recipe = point.early_recipe()
        self.check_recipe(recipe, run)
        if self._sees_inputs:
            start, data = self._start(point, request)
            self.check_start(request, start.snapshot, point.precision, data)
            return CheckedJob(start.snapshot.recipe, _has_work(run, start, request))
        network = requested.network(None)
        if not run.checkpoints():
            requested.check(RecipeUse.RUN, network)
        # The teacher may be out of sight too, and the loss may need the data's number of classes.
        plain = recipe.model_copy(update={"loss": "model", "class_weights": None, "distill": Distill()})
        self.check_start(request, Snapshot(network, plain, index_names(network.classes), {}), point.precision, None)
        return CheckedJob(recipe, has_work=True)

    def check_recipe(self, recipe: Recipe, run: RunDirectory) -> None:
        """The checks that come before the data is opened, which may take long."""
        check_trackers(recipe.track, run)

    def check_start(
        self, request: TrainingRequest, start: Snapshot, precision: Precision, data: DataSet | None
    ) -> None:
        """A subclass's checks of what the job starts from."""

    def warn(self, warnings: Iterable[str | None]) -> None:
        """Logs each warning once, however many of a sweep's runs give it."""
        for warning in warnings:
            if warning and warning not in self._warned:
                self._warned.add(warning)
                logger.warning(warning)

    def _start(self, point: StartingPoint, request: TrainingRequest) -> tuple[Start, DataSet]:
        root, val = data_paths(point, request)
        self._refuse_missing([root, val])
        if not point.run.checkpoints():  # after that, the run no longer needs the weights that it started from
            self._refuse_missing([request.init, request.parent])
        options = point.validation_options(val)._replace(val=val)
        data = next((data for known, data in self._opened_data if known == options), None)
        if data is None:
            data = open_data_set(root, options)
            self._opened_data.append((options, data))
        start = point.start(data, None)
        load_callbacks(start.snapshot)
        if custom := custom_function(start.snapshot.recipe.augment.custom, start.snapshot.code):
            CustomAugmentation(custom)
        if steps := steps_to_make(start.snapshot, request.stop_after):
            check_disk_space(point.run, start.snapshot, len(steps), for_restarts=request.has_restarts)
        if request.stage:
            check_stageable(data)
        self.warn(data.warnings)
        for name in start.snapshot.recipe.val_sets:
            self.warn(open_val_set(start.snapshot, name).warnings)
        return start, data

    def _refuse_missing(self, paths: Iterable[Path | None]) -> None:
        for path in paths:
            if path and not may_exist(path) and not repository_in(path):
                raise InputError(f"{path}: no such file or folder{self.hint_for_missing}")


def _has_work(run: RunDirectory, start: Start, request: TrainingRequest) -> bool:
    state = run.state()
    if state not in (State.FINISHED, State.ENDED_EARLY, State.STOPPED) or not start.found or start.damaged:
        return True
    has_ended = state == State.ENDED_EARLY and start.snapshot.recipe.callbacks
    has_steps = not has_ended and bool(steps_to_make(start.snapshot, request.stop_after))
    return has_steps or start.needs_validation or has_unsent_records(start.snapshot.recipe.track, run)
