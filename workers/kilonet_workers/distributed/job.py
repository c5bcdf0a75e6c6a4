"""A rank's place in its job, and how failures end the job: once, with one message, and never by hanging."""

import bdb
import socket
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from kilonet.backends.base import Backend
from kilonet.backends.selection import open_backend
from kilonet.config.recipe import Precision
from kilonet.errors import InputError
from kilonet.host.cores import core_count, usable_cores
from kilonet.runtime import self_test
from kilonet_workers.cli.terminal import complain
from kilonet_workers.distributed.comm.base import Communicator
from kilonet_workers.distributed.exit_status import BAD_INPUT, FAILED, INTERRUPTED_UNSAVED, lines_for, status_for
from kilonet_workers.distributed.launch import Launch, attempt_token, connect, has_launcher, start_ranks
from kilonet_workers.distributed.supervision.stalls import StallLimit
from kilonet_workers.distributed.supervision.watchdog import Watchdog

_MAX_DEFAULT_WORKERS = 32

Result = TypeVar("Result")


class _Problem(NamedTuple):
    status: int
    lines: tuple[str, ...]


class JobError(Exception):
    """Raised on every rank at the same point, so the job can end in good order."""

    def __init__(self, message: str, status: int, notes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.status, self.notes = status, notes


class Job:
    def __init__(self, comm: Communicator, watchdog: Watchdog, stall_limit: StallLimit) -> None:
        self.comm, self.watchdog, self.stall_limit = comm, watchdog, stall_limit
        self.is_first = comm.rank == 0
        # Host names, because COMM_TYPE_SHARED finds no neighbours under some launchers.
        host, cores = socket.gethostname(), usable_cores()
        self.host, self.name = host, f"rank {comm.rank} on {host}"
        watchdog.introduce(self.name, self.is_first)
        stall_limit.introduce(self.name)
        everyone = comm.allgather((host, cores))
        self.local_rank = sum(other == host for other, _ in everyone[: comm.rank])
        self.host_ranks = sum(other == host for other, _ in everyone)
        sharing = sum(other == host and bool(their_cores & cores) for other, their_cores in everyone)
        self.cores = max(core_count() // sharing, 1)

    def on_all(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, which must not communicate, on every rank. Bad input on any ends the job with one message."""
        result, problem = _attempt(work)
        problems = self.comm.allgather(problem)
        for rank, (status, (first, *notes)) in ((rank, own) for rank, own in enumerate(problems) if own):
            raise JobError(first if len(set(problems)) == 1 else f"rank {rank}: {first}", status, notes)
        return result[0]

    def on_first(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on rank 0, and gives every rank its result."""
        result, problem = self.comm.broadcast(_attempt(work) if self.is_first else ([], None))
        if problem:
            raise JobError(problem.lines[0], problem.status, problem.lines[1:])
        return result[0]

    def open_backend(
        self, device: str, precision: Precision, threads: int | None = None, workers: int | None = None
    ) -> Backend[Any]:
        """By default the CPU's threads get the cores that the loader's `workers` leave."""
        threads = threads or max(self.cores - (default_workers(self.cores, True) if workers is None else workers), 1)
        backend = self.on_all(lambda: open_backend(device, precision, local_rank=self.local_rank, threads=threads))
        # Replicas that store their buffers differently cannot add them up.
        everyone = self.comm.allgather((backend.storage, backend.description))
        for rank, (storage, description) in enumerate(everyone):
            if storage != everyone[0][0]:
                message = f"rank 0 runs on {everyone[0][1]}, but rank {rank} on {description}"
                raise JobError(f"{message}; give all one --device and precision", BAD_INPUT)
        self.on_all(lambda: self_test.pass_once(backend))
        return backend


def default_workers(cores: int, on_host: bool) -> int:
    """A GPU leaves the cores to the loader. On the CPU the step needs most of them, and of a few it can spare none."""
    return min((cores + 4) // 8 if on_host else cores - 1, _MAX_DEFAULT_WORKERS)


def _attempt(work: Callable[[], Result]) -> tuple[list[Result], _Problem | None]:
    try:
        return [work()], None
    except (InputError, OSError) as error:
        return [], _Problem(status_for(error), lines_for(error))


@contextmanager
def join_job(ranks: int | None, *, stops_on_signals: bool = False, stall_limit_s: float = 0) -> Iterator[Job]:
    start_ranks(Launch(ranks), stops_on_signals=stops_on_signals)
    with (
        Watchdog(has_launcher(), stops_on_signals) as watchdog,
        StallLimit(stall_limit_s, watchdog) as stall_limit,
        _ending_together(connect()) as comm,
    ):
        yield Job(comm, watchdog, stall_limit)


@contextmanager
def _ending_together(comm: Communicator) -> Iterator[Communicator]:
    try:
        yield comm
    except JobError as error:
        if comm.rank == 0:
            complain(str(error), *error.notes)
        comm.allgather(None)  # some launchers kill the job at the first exit, so the message goes out before any
        raise SystemExit(error.status) from None
    except BaseException as error:
        # Alone, the exception goes on its way, to a debugger if there is one.
        if comm.size == 1 and not attempt_token():
            raise
        # The other ranks are waiting in a collective that this one will never join.
        comm.abort(_report_own_failure(error, f"rank {comm.rank} on {socket.gethostname()}"))


def _report_own_failure(error: BaseException, who: str) -> int:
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
