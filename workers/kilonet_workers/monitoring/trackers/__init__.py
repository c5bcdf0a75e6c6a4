"""Experiment trackers: Weights & Biases and MLflow.

A tracker's client runs in a process of its own, the sender, which follows metrics.jsonl. So the client cannot raise in
the rank, block it, hold its GIL or delay its exit.
"""

from collections.abc import Sequence
from importlib.util import find_spec

from kilonet.errors import InputError
from kilonet_workers.monitoring.callbacks import Callback
from kilonet_workers.monitoring.trackers.callback import TrackerCallback
from kilonet_workers.monitoring.trackers.tracked_runs import TrackedRuns
from kilonet_workers.run.claim import ClaimedRun
from kilonet_workers.run.directory import RunDirectory


def check_trackers(names: Sequence[str], run: RunDirectory) -> None:
    """Refuses a tracker whose client is not installed. Each name is also that of its package and of its extra."""
    for name in names:
        spec = find_spec(name)
        if not (spec and spec.origin):  # W&B's folder of logs, ./wandb, is found as a package without an origin
            raise InputError(f"track: {name} is not installed; pip install '.[{name}]', or set track=[]")
    if names:
        TrackedRuns(run)  # refuses a damaged file


def has_unsent_records(names: Sequence[str], run: RunDirectory) -> bool:
    """Whether one of the trackers may lack records, which even a job with no step to make would send."""
    return not all(TrackedRuns(run).is_up_to_date(name) for name in names)


def tracker_callbacks(names: Sequence[str], run: ClaimedRun) -> list[Callback]:
    if not names:
        return []
    tracked = TrackedRuns(run)
    return [TrackerCallback(name, run, tracked) for name in names]
