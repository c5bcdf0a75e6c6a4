"""--restarts and --hostfile: starts the ranks again after a failure, on the hosts that still answer.

The relay holds the run's lease all the while, so the run is never free between two attempts, and is free soon after the
relay's own host has died.
"""

import logging
import math
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path

from kilonet.errors import InputError
from kilonet.host.formatting import counted
from kilonet.host.storage_faults import StorageError, retrying
from kilonet_workers.distributed.exit_status import (
    BAD_INPUT,
    FAILED,
    INTERRUPTED,
    INTERRUPTED_UNSAVED,
)
from kilonet_workers.distributed.supervision import agent
from kilonet_workers.distributed.supervision.hostfile import placed
from kilonet_workers.distributed.supervision.hosts import Host, Hosts
from kilonet_workers.distributed.supervision.processes import ATTEMPT_VARIABLE, AttemptProcesses
from kilonet_workers.distributed.supervision.relay import (
    RESTART_VARIABLE,
    SUBMISSION_VARIABLE,
    TICK_S,
    Ending,
    Plan,
    Relay,
)
from kilonet_workers.run.claim import ClaimedRun, claim
from kilonet_workers.run.directory import Failure, RunDirectory, State

logger = logging.getLogger(__name__)

_LONGEST_PAUSE_S = 30
# Added to the stall limit, so that a rank's sentinel, which can give its stack, reports a stall first.
_SENTINEL_S = 5.0
_STATUS_OF_STATE: dict[str, int] = {
    State.FINISHED: 0,
    State.ENDED_EARLY: 0,
    State.INTERRUPTED: INTERRUPTED,
    State.DIVERGED: FAILED,
}


def supervise(plan: Plan, relay: Relay) -> int:
    """Runs the job, again after each failure up to `plan.restarts` times, and returns its exit status."""
    if plan.run is None:  # a dry run
        return _Attempts(plan, relay, None).make(secrets.token_hex(8), is_restart=False).status
    directory = RunDirectory(Path(plan.run))
    retrying(directory.check_usable)
    directory.check_free()
    with claim(directory.path) as run:
        return _restarting(plan, relay, run)


def _restarting(plan: Plan, relay: Relay, run: ClaimedRun) -> int:
    attempts, restarts, false_starts = _Attempts(plan, relay, run), 0, 0
    while True:
        assert run.token
        token, ending = run.token, attempts.make(run.token, is_restart=restarts > 0)
        if (status := retrying(partial(_final_status, run, ending))) is not None:
            return status
        retrying(run.check_claim)
        run.take_lease()  # from here on, no rank that was cut off can write
        has_begun = retrying(run.info).job == token
        obstacle = retrying(partial(_obstacle, plan, relay, run, restarts))
        failure = retrying(partial(_failure, run, token, ending.cause, has_begun, not obstacle))
        _report(run, failure, obstacle or f"restart {restarts + 1} of {plan.restarts}")
        if obstacle:
            return ending.status or FAILED
        restarts, false_starts = restarts + 1, 0 if has_begun else false_starts + 1
        # A fault that lets no attempt begin may need time to pass.
        resume_at = time.monotonic() + min(2**false_starts - 1, _LONGEST_PAUSE_S)
        while time.monotonic() < resume_at and not relay.was_signalled:
            time.sleep(TICK_S)


def _final_status(run: ClaimedRun, ending: Ending) -> int | None:
    """The command's exit status, or None if the attempt failed. The run's own state overrules the launcher's status."""
    if run.info().job != run.token:
        return ending.status if ending.status in (0, BAD_INPUT, INTERRUPTED_UNSAVED) else None
    if (state := run.state()) == State.STOPPED:
        return INTERRUPTED if ending.status and run.is_asked_to_stop() else 0
    # A host that is cut off or shut down signals its ranks, and that is no request of the user's.
    if state in _STATUS_OF_STATE and not (state == State.INTERRUPTED and ending.has_lost_host):
        return _STATUS_OF_STATE[state]
    return ending.status if ending.status in (BAD_INPUT, INTERRUPTED_UNSAVED) else None


def _failure(run: ClaimedRun, token: str, cause: str, has_begun: bool, is_restarted: bool) -> Failure:
    step = max(run.checkpoints(), default=0)
    lost = max(run.reached_step() - step, 0) if has_begun else 0
    return Failure(datetime.now().astimezone().isoformat(timespec="seconds"), token, cause, step, lost, is_restarted)


def _obstacle(plan: Plan, relay: Relay, run: ClaimedRun, restarts_made: int) -> str | None:
    """Why the job is not to be restarted, or None if it is."""
    if relay.was_signalled or run.is_asked_to_stop():
        return "not restarting, as the run was asked to stop"
    if run.has_moved:
        return f"not restarting, as the run has moved; go on with `kilonet resume` on {run.shown_path}"
    if restarts_made == plan.restarts:
        return f"not restarting, as --restarts is {plan.restarts}; run the command again to go on"
    return None


def _report(run: ClaimedRun, failure: Failure, next_step: str) -> None:
    lost = counted(failure.updates_lost, "update")
    line = f"{failure.cause}; {lost} after step {failure.step} will be made again; {next_step}"
    logger.error(line)
    with suppress(InputError, OSError):
        run.note_failure(failure)
    with suppress(InputError, OSError):
        run.log(line)


class _Attempts:
    """Makes attempts at a job, and remembers which hosts have been lost."""

    def __init__(self, plan: Plan, relay: Relay, run: ClaimedRun | None) -> None:
        self._plan, self._relay, self._run = plan, relay, run
        self._limit_s = plan.stall_limit_s + _SENTINEL_S if plan.stall_limit_s else math.inf
        self._lost: set[str] = set()
        self._submission = secrets.token_hex(8)

    def make(self, token: str, *, is_restart: bool) -> Ending:
        """Runs the ranks once, and leaves none of their processes behind."""
        variables = {ATTEMPT_VARIABLE: token, SUBMISSION_VARIABLE: self._submission}
        variables |= {RESTART_VARIABLE: "1"} if is_restart else {}
        processes, used = AttemptProcesses(token), list[Host]()
        with ExitStack() as cleanup:
            placement = None
            if self._plan.slots:
                placement, used = cleanup.enter_context(self._on_hosts(token, is_restart))
            cleanup.callback(processes.end)
            if self._relay.was_signalled:
                return Ending(INTERRUPTED_UNSAVED, "")

            def find_trouble() -> str | None:
                troubles = (host.loss if host.is_lost else host.facts.get("stall") for host in used)
                return next(filter(None, troubles), None) or processes.stopped_for(self._limit_s, agent.TICK_S)

            ranks = sum(placement.values()) if placement else self._plan.ranks
            ending = self._relay.run(ranks, placement, variables, _throttled(find_trouble))
        # Whatever the ranks made of it, a lost host is the cause.
        lost = [host for host in used if host.is_lost]
        self._lost |= {host.name for host in lost}
        return Ending(FAILED, ", and ".join(host.loss for host in lost), has_lost_host=True) if lost else ending

    @contextmanager
    def _on_hosts(self, token: str, is_restart: bool) -> Iterator[tuple[dict[str, int], list[Host]]]:
        plan, run = self._plan, self._run
        assert plan.mpiexec
        lease = str(run.shown_path.absolute() / run.lease.path.name) if run else ""
        with Hosts(plan.slots, plan.mpiexec, token, lease, self._limit_s) as hosts:
            found = hosts.answering(self._lost, bool(run), lambda: self._relay.was_signalled)
            found.sort(key=lambda host: not host.facts.get("sees_run"))  # rank 0 must
            placement = placed({host.name: plan.slots[host.name] for host in found}, plan.ranks)
            if not self._relay.was_signalled:
                self._check(hosts, found, is_restart)
                self._lost = {host.name for host in hosts.all if host not in found}
                ranks = counted(sum(placement.values()), "rank")
                for host in hosts.all:
                    if host not in found:
                        self._warn(f"{host.loss}, so the job has {ranks} on {', '.join(placement)}")
            yield placement, [host for host in found if host.name in placement]

    def _check(self, hosts: Hosts, found: list[Host], is_restart: bool) -> None:
        if not found:
            raise ConnectionError(f"--hostfile: no host is left, as {hosts.all[0].loss}")
        if self._run and not found[0].facts.get("sees_run"):
            raise (StorageError if is_restart else InputError)(
                f"{self._run.shown_path}: no host that answers sees this folder, and rank 0 must. Put it on a file "
                "system that they share, or name this machine in the host file"
            )

    def _warn(self, text: str) -> None:
        logger.warning(text)
        if self._run and self._run.is_run():
            with suppress(InputError, OSError):
                self._run.log(f"warning: {text}")


def _throttled(look: Callable[[], str | None]) -> Callable[[], str | None]:
    """Wraps `look` so that it runs at most once in an agent's tick, and gives None at other calls."""
    looked_at = time.monotonic()

    def throttled() -> str | None:
        nonlocal looked_at
        if time.monotonic() - looked_at < agent.TICK_S:
            return None
        looked_at = time.monotonic()
        return look()

    return throttled
