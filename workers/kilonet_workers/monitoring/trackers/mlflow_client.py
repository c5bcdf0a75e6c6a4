"""MLflow."""

import json
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

import mlflow
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from kilonet.formats.records import Record
from kilonet_workers.monitoring.trackers.client import Bookmark, Client, Description, Ending, metrics_in
from kilonet_workers.run.provenance import without_credentials

_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_MAX_VALUE_LENGTH = 6000
_SQLITE = "sqlite:///"


class MlflowClient(Client):
    def __init__(self, description: Description, bookmark: Bookmark) -> None:
        store = os.environ.get("MLFLOW_TRACKING_URI") or bookmark.get("store") or mlflow.get_tracking_uri()
        self._store = _absolute(store)
        self._client = client = mlflow.MlflowClient(self._store)
        run = self._stored_run(bookmark.get("id")) or client.create_run(self._experiment(), run_name=description.name)
        self._id = run.info.run_id
        self.location = f"run {self._id} in {self._store}"
        self.reached = {kind: int(run.data.metrics.get(f"{kind}/step", -1)) for kind in ("train", "val")}
        # MLflow refuses to change a parameter, as a resume may do with log_every.
        given = {_key(key): _text(value) for key, value in description.hyperparameters.items()}
        self._params = [Param(key, value) for key, value in given.items() if key not in run.data.params]
        self._tags = [RunTag(f"job.{key}", _text(value)) for key, value in description.provenance.items()]

    def bookmark(self) -> Bookmark:
        return {"id": self._id, "store": without_credentials(self._store)}

    def log(self, records: Sequence[Record]) -> None:
        if self._params or self._tags:
            self._client.update_run(self._id, status="RUNNING")
        now_ms = round(time.time() * 1000)
        metrics = [
            Metric(_key(key), value, now_ms, record["step"])
            for record in records
            for key, value in metrics_in(record).items()
        ]
        self._client.log_batch(self._id, metrics, self._params, self._tags, synchronous=True)
        self._params, self._tags = [], []

    def finish(self, ending: Ending) -> None:
        self._client.set_terminated(self._id, _STATUSES[ending])

    def _stored_run(self, run_id: str | None) -> "mlflow.entities.Run | None":
        """None if the run was deleted or is in another store. A new one then gets the whole history."""
        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _experiment(self) -> str:
        if not (name := os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            return os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))


def _absolute(store: str) -> str:
    """Lets a resume from another working directory find a local store, such as the default sqlite:///mlflow.db."""
    return f"{_SQLITE}{Path(store.removeprefix(_SQLITE)).absolute()}" if store.startswith(_SQLITE) else store


def _key(name: str) -> str:
    return re.sub(r"[^\w.\- /]", "_", name)


def _text(value: object) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:_MAX_VALUE_LENGTH]
