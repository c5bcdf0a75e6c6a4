"""Makes this process a rank: starts the job if need be, supervises the rank, and ends all ranks on an error."""

import bdb
import json
import os
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType

from kilonet.errors import InputError
from kilonet_workers.cli import relay
from kilonet_workers.cli.terminal import COLUMNS_VARIABLE, complain, exit_at_once, terminal_columns
from kilonet_workers.distributed.comm.base import Communicator
from kilonet_workers.distributed.exit_status import FAILED, INTERRUPTED_UNSAVED, lines_for, status_for
from kilonet_workers.distributed.job import Job, JobError
from kilonet_workers.distributed.launch import Launch, attempt_token, connect, has_launcher, launcher_environment
from kilonet_workers.distributed.supervision.stalls import StallLimit
from kilonet_workers.distributed.supervision.watchdog import Watchdog


def start_ranks(launch: Launch, run: Path | None = None, *, stops_on_signals: bool) -> None:
    """If the options ask for ranks that nobody has started, replaces this process with their launcher.

    The launcher runs this same command on each rank, where this function returns.
    """
    plan = launch.plan(run)
    if plan is None:
        return
    environment = launcher_environment(plan.ranks)
    if columns := terminal_columns():
        environment[COLUMNS_VARIABLE] = str(columns)
    python = sys.executable, "-P", "-m"
    if plan.mpiexec and not (stops_on_signals or plan.slots):
        launcher = plan.mpiexec.words(plan.ranks, environment)
    else:
        launcher = [*python, relay.__name__, json.dumps(plan)]
    command = [*launcher, *python, "kilonet_workers", *sys.argv[1:]]
    sys.stdout.flush()
    # Replacing this process frees its memory, and leaves nothing else for signals and the exit status to pass through.
    os.execve(command[0], command, environment)


@contextmanager
def join_job(ranks: int | None, *, stops_on_signals: bool = False, stall_limit_s: float = 0) -> Iterator[Job]:
    """Runs the block as one rank of a job. An error in it ends every rank, with one message and without a hang."""
    start_ranks(Launch(ranks), stops_on_signals=stops_on_signals)
    watchdog = Watchdog(has_launcher(), stops_on_signals)
    with (
        watchdog.running(exit_at_once),
        StallLimit(stall_limit_s, watchdog) as stall_limit,
        _ending_together(connect()) as comm,
    ):
        yield Job(comm, watchdog, stall_limit)


@contextmanager
def _ending_together(comm: Communicator) -> Iterator[Communicator]:
    try:
        with aborting_on_lone_errors(comm):
            yield comm
    except JobError as error:
        if comm.rank == 0:
            complain(*lines_for(error))
        comm.allgather(None)  # some launchers kill the job at the first exit, so the message goes out before any
        raise SystemExit(status_for(error)) from None


@contextmanager
def aborting_on_lone_errors(comm: Communicator) -> Iterator[None]:
    """Ends the job on an error that only this rank has met. All ranks raise a JobError together, so that passes."""
    try:
        yield
    except JobError:
        raise
    except BaseException as error:
        # In a lone process the exception propagates, to a debugger if there is one.
        if comm.size == 1 and not attempt_token():
            raise
        # The other ranks are waiting in a collective that this one will never join.
        status = _report_failure(error, f"rank {comm.rank} on {socket.gethostname()}")
        comm.abort(status)
        sys.exit(status)


def abort_on_uncaught_errors(comm: Communicator) -> None:
    """For a user's script, whose other ranks would wait for one that has failed between two runs."""
    print_error = sys.excepthook

    def abort(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if comm.rank == 0 or not isinstance(error, JobError):
            print_error(kind, error, trace)
        if isinstance(error, JobError):
            comm.allgather(None)  # some launchers kill the job at the first exit, so the message goes out before any
        elif comm.size > 1:
            sys.stdout.flush()
            comm.abort(FAILED)

    sys.excepthook = abort


def _report_failure(error: BaseException, who: str) -> int:
    """Prints an error that only this rank has met, and returns the exit status for it."""
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED_UNSAVED
    if isinstance(error, InputError | OSError):
        complain(f"{who}: {lines_for(error)[0]}")
        return status_for(error)
    if isinstance(error, bdb.BdbQuit):
        complain(f"{who} met a breakpoint(); debug in one process, without mpirun or -n")
    else:
        sys.stderr.write("".join(traceback.format_exception(error)))
        complain(f"{who} failed: {type(error).__name__}: {error}")
    return FAILED
