"""The callback that starts a tracker's sender, logs what it reports, and ends it."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from kilonet.formats.records import metrics_path
from kilonet_workers.distributed.supervision import signals
from kilonet_workers.monitoring.callbacks import Callback, TrainingPlan
from kilonet_workers.monitoring.run_log import RunLog
from kilonet_workers.monitoring.trackers import sender
from kilonet_workers.monitoring.trackers.client import Description, Ending
from kilonet_workers.monitoring.trackers.tracked_runs import TrackedRuns
from kilonet_workers.run.claim import ClaimedRun
from kilonet_workers.run.directory import State
from kilonet_workers.run.provenance import read_jobs, without_credentials

# How long a job that has ended waits for each tracker to take the last records.
CLOSING_S = 30.0

_MAX_CAUSE_LENGTH = 300
_ENDINGS: dict[str | None, Ending] = {
    State.FINISHED: "finished",
    State.ENDED_EARLY: "finished",
    State.STOPPED: "interrupted",
    State.INTERRUPTED: "interrupted",
}


class TrackerCallback(Callback):
    """The sender reads the records itself, so no step ever waits for it."""

    def __init__(self, tracker: str, run: ClaimedRun, tracked: TrackedRuns) -> None:
        self._tracker, self._run, self._tracked, self._log = tracker, run, tracked, RunLog(run)
        self._process: subprocess.Popen[bytes] | None = None
        self._listener = threading.Thread(target=self._listen, name=f"kilonet-{tracker}", daemon=True)
        self._location, self._has_warned = "", False

    @property
    def output(self) -> str:
        return f"to {self._tracker}"

    def on_start(self, plan: TrainingPlan) -> None:
        description = Description(str(plan.path), plan.recipe.active_keys(), self._provenance())
        bookmark = self._tracked.bookmark(self._tracker)
        self._tracked.update(self._run, self._tracker, up_to_date=False)
        # In a session of its own and with the stop signals blocked, so that it outlasts them and can report them.
        with metrics_path(self._run.path).open("rb") as metrics, signals.held():
            task = sender.Task(self._tracker, description, bookmark, metrics.fileno(), CLOSING_S)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {sender.__name__} import serve; serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=[metrics.fileno()],
                start_new_session=True,
            )
        self._listener.start()
        self._tell(json.dumps(task))

    def close(self) -> None:
        if not (process := self._process):
            return
        try:
            self._tell(_ENDINGS.get(self._run.state(), "failed"))
            self._listener.join(CLOSING_S)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            self._listener.join(1)
            with suppress(BrokenPipeError), process:  # closes its pipes, and waits for it
                pass
        if not self._tracked.is_up_to_date(self._tracker):
            self._log.warning(f"{self._tracker} may lack the last records; run the command again to send them")

    def _provenance(self) -> dict[str, str]:
        if not (jobs := read_jobs(self._run)):
            return {}
        job = jobs[-1]
        facts = {"command": job.command_line, "first_command": jobs[0].command_line, "kilonet": job.kilonet}
        if job.git:
            facts["git"] = " ".join(checkout.commit + "-dirty" * checkout.dirty for checkout in job.git)
        return facts

    def _tell(self, line: str) -> None:
        assert self._process and self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(line.encode() + b"\n")
            self._process.stdin.flush()

    def _listen(self) -> None:
        assert self._process and self._process.stdout
        for line in self._process.stdout:
            try:
                self._act_on(json.loads(line))
            except Exception as error:
                self._log.warn_of_failure("tracking.json", error)

    def _act_on(self, answer: dict[str, Any]) -> None:
        match answer:
            case {"bookmark": bookmark}:
                self._tracked.update(self._run, self._tracker, bookmark=bookmark)
            case {"location": location} if location != self._location:
                self._location = location
                self._log.info(f"{self._tracker:7} {without_credentials(location)}")
            case {"error": error} if not self._has_warned:
                self._has_warned = True
                cause = without_credentials(" ".join(error.split()))[:_MAX_CAUSE_LENGTH].rstrip(".")
                self._log.warning(f"{self._tracker}: {cause}; training goes on, and the tracker is tried again")
            case {"finished": _}:
                self._tracked.update(self._run, self._tracker, up_to_date=True)
