"""Checks a job on the login node, so that a bad one never waits in the queue."""

from kilonet.config.recipe import Precision, Recipe
from kilonet.formats.snapshot import Snapshot
from kilonet_workers.data.discovery import DataSet
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.slurm.resources import Allocation
from kilonet_workers.train.preflight import Preflight
from kilonet_workers.train.request import TrainingRequest


class LoginPreflight(Preflight):
    """Also checks that the recipe uses the GPUs that the job asks for, and estimates its memory."""

    hint_for_missing = ". If only the nodes see it, give --inputs-on-nodes"

    def __init__(self, allocation: Allocation, *, sees_inputs: bool) -> None:
        super().__init__(sees_inputs=sees_inputs)
        self._allocation = allocation
        self.memory_mb = 0  # that a node needs for the largest job so far

    def check_recipe(self, recipe: Recipe, run: RunDirectory) -> None:
        super().check_recipe(recipe, run)
        self._allocation.check_gpus_are_used(recipe, may_change_recipe=not run.checkpoints())
        self.warn([self._allocation.uneven_load_warning(recipe)])

    def check_start(
        self, request: TrainingRequest, start: Snapshot, precision: Precision, data: DataSet | None
    ) -> None:
        needed_mb = self._allocation.memory_mb(start, precision, data, request.workers, request.stage)
        self.memory_mb = max(self.memory_mb, needed_mb)
