"""Checks every point of a sweep before any starts, and finds the runs that its folder already has for them."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.host.progress import progress
from kilonet.host.storage_faults import is_transient
from kilonet_workers.monitoring.ranking import deciding_keys
from kilonet_workers.monitoring.status import read_run_header
from kilonet_workers.run.directory import RunDirectory, runs_in
from kilonet_workers.run.resuming import absolute_name
from kilonet_workers.sweep.grid import Point, parse_grid
from kilonet_workers.train.preflight import CheckedJob, Preflight
from kilonet_workers.train.request import TrainingRequest


class SweptRun(NamedTuple):
    point: Point
    path: Path
    has_work: bool


def plan_sweep(request: TrainingRequest, sweeps: Sequence[str], preflight: Preflight) -> list[SweptRun]:
    """The runs of the grid, in folders under `request.out`. Raises InputError if any of them could not start.

    A point without a folder takes over a run of the same recipe that has another name. So nothing is trained twice
    when the grid gains a key, or when a value is spelled another way.
    """
    grid, folder = parse_grid(sweeps, request.overrides), request.out
    if RunDirectory(folder).is_run() or folder.is_file():
        what = "a file" if folder.is_file() else "a run"
        raise InputError(f"{folder}: is {what}, and a sweep needs a folder for its runs; choose another --out")
    planner = _Planner(request, preflight, [path for path in runs_in(folder) if path.name not in grid])
    (name, point), *others = grid.items()
    planned = [planner.plan(point, folder / name)]  # it meets the faults that all share, such as missing data
    with progress("checking the sweep", len(others)) as advance:
        for name, point in others:
            try:
                planned.append(planner.plan(point, folder / name))
            except InputError as error:
                error.args = (f"with {' '.join(point)}: {error}",)
                raise
            advance(1)
    return planned


class _Planner:
    def __init__(self, request: TrainingRequest, preflight: Preflight, spare: Sequence[Path]) -> None:
        """`spare` are the runs in the folder that no point is named after."""
        self._request, self._preflight = request, preflight
        self._spare = defaultdict[str, list[Path]](list)
        origin = absolute_name(request.init), absolute_name(request.parent)
        for run in map(RunDirectory, spare):
            began, recipe = run.info().began, read_run_header(run).recipe
            if recipe and began and (began.init, began.parent) == origin:
                self._spare[_signature(recipe)].append(run.path)

    def plan(self, point: Point, path: Path) -> SweptRun:
        own = self._check(point, path)
        candidates = [] if RunDirectory(path).is_run() else self._spare[_signature(own.recipe)]
        for candidate in candidates:
            try:
                found = self._check(point, candidate)
            except InputError as error:  # it has other data or other code
                if is_transient(error):
                    raise
                continue
            candidates.remove(candidate)
            return SweptRun(point, candidate, found.has_work)
        return SweptRun(point, path, own.has_work)

    def _check(self, point: Point, path: Path) -> CheckedJob:
        return self._preflight.check(replace(self._request, out=path, overrides=[*self._request.overrides, *point]))


def _signature(recipe: Recipe) -> str:
    """Equal for two recipes that train alike."""
    return json.dumps(deciding_keys(recipe), sort_keys=True)
