"""tracking.json, in which a run remembers its tracked runs, so that each job continues them."""

import hashlib
import json
import threading
from typing import Any

from kilonet.errors import InputError
from kilonet.formats.migrations import VERSION_KEY, NewerFormatError, known_version
from kilonet.formats.runs import checkpoint_name
from kilonet.formats.snapshot import read_metadata
from kilonet_workers.monitoring.trackers.client import Bookmark
from kilonet_workers.run.claim import ClaimedRun
from kilonet_workers.run.directory import RunDirectory

_FILE_NAME = "tracking.json"
_VERSION = 1


class TrackedRuns:
    """What the file holds for each tracker. A job's trackers share this object, each from its own thread."""

    def __init__(self, run: RunDirectory) -> None:
        self._path, self._lock = run.path / _FILE_NAME, threading.Lock()
        self._start = _digest_of_start(run)
        self._trackers: dict[str, dict[str, Any]] = {}
        if not self._path.exists():
            return
        content = self._path.read_bytes()
        try:
            stored = json.loads(content)
            known_version(stored[VERSION_KEY], _VERSION, str(self._path))
            # Until its first checkpoint, a folder may be taken over by another recipe, which is another run.
            if run.checkpoints() or stored["start"] == self._start:
                self._trackers = {name: dict(entry) for name, entry in stored["trackers"].items()}
        except NewerFormatError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{self._path}: is damaged; remove it to start a new tracked run") from None

    def bookmark(self, tracker: str) -> Bookmark:
        return dict(self._trackers.get(tracker, {}).get("bookmark", {}))

    def is_up_to_date(self, tracker: str) -> bool:
        """Whether the tracker took all records of the last job that used it."""
        return bool(self._trackers.get(tracker, {}).get("up_to_date"))

    def update(self, run: ClaimedRun, tracker: str, **entry: object) -> None:
        with self._lock:
            self._trackers.setdefault(tracker, {}).update(entry)
            stored = {VERSION_KEY: _VERSION, "start": self._start, "trackers": self._trackers}
            run.publish(self._path, json.dumps(stored).encode() + b"\n")


def _digest_of_start(run: RunDirectory) -> str:
    """Of the header of the run's initial state, which covers its recipe and data."""
    path = run.replay_folder / checkpoint_name(run.info().first_step)
    return hashlib.sha256(json.dumps(read_metadata(path), sort_keys=True).encode()).hexdigest()[:16]
