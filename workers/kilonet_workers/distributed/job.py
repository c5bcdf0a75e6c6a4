"""One rank's view of its job, and the errors that all ranks raise together."""

import socket
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from kilonet.backends.base import Backend
from kilonet.backends.selection import open_backend
from kilonet.config.recipe import Precision
from kilonet.errors import InputError
from kilonet.host.resources import core_count, usable_cores
from kilonet.runtime import self_test
from kilonet_workers.distributed.comm.base import Communicator
from kilonet_workers.distributed.exit_status import BAD_INPUT, lines_for, status_for
from kilonet_workers.distributed.supervision.stalls import StallLimit
from kilonet_workers.distributed.supervision.watchdog import Watchdog

_MAX_DEFAULT_WORKERS = 32

Result = TypeVar("Result")


class JobError(Exception):
    """A failure that every rank raises at the same point, so that none is left waiting in a collective."""


class JobInputError(JobError, InputError):
    """A JobError whose cause is bad input."""


class _Problem(NamedTuple):
    """An error of one rank, in a form that can be sent to the others."""

    status: int
    lines: tuple[str, ...]

    def as_error(self, prefix: str = "") -> JobError:
        message, *notes = self.lines
        error = (JobInputError if self.status == BAD_INPUT else JobError)(prefix + message)
        for note in notes:
            error.add_note(note)
        return error


class Job:
    """This rank's communicator, its share of its host, and collective ways to run set-up code that may fail.

    All ranks create it together, as in `Job(connect())`. After any error but a JobError the other ranks are still
    waiting, so whoever catches it must call `comm.abort`. The command line does that, and also passes a watchdog and a
    stall limit that are running. Without those, a job installs no signal handler and never ends the process.
    """

    def __init__(
        self, comm: Communicator, watchdog: Watchdog | None = None, stall_limit: StallLimit | None = None
    ) -> None:
        self.comm = comm
        self.watchdog = watchdog or Watchdog()
        self.stall_limit = stall_limit or StallLimit(0, self.watchdog)
        self.is_first = comm.rank == 0
        # Host names, because COMM_TYPE_SHARED finds no neighbours under some launchers.
        host, cores = socket.gethostname(), usable_cores()
        self.host, self.name = host, f"rank {comm.rank} on {host}"
        self.watchdog.set_rank(self.name, self.is_first)
        self.stall_limit.set_rank(self.name)
        everyone = comm.allgather((host, cores))
        self.local_rank = sum(other == host for other, _ in everyone[: comm.rank])
        self.host_ranks = sum(other == host for other, _ in everyone)
        sharing_cores = sum(other == host and bool(their_cores & cores) for other, their_cores in everyone)
        self.cores = max(core_count() // sharing_cores, 1)

    def on_all(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, which must not communicate, on every rank.

        If it raises an InputError or OSError on any rank, all raise the same JobError.
        """
        result, problem = _attempt(work)
        problems = self.comm.allgather(problem)
        failures = [(rank, problem) for rank, problem in enumerate(problems) if problem]
        if failures:
            rank, first = failures[0]
            is_same_everywhere = len(set(problems)) == 1
            raise first.as_error("" if is_same_everywhere else f"rank {rank}: ")
        return result[0]

    def on_first(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on rank 0 and broadcasts its result. Errors are handled as in `on_all`."""
        result, problem = self.comm.broadcast(_attempt(work) if self.is_first else ([], None))
        if problem:
            raise problem.as_error()
        return result[0]

    def open_backend(
        self, device: str, precision: Precision, threads: int | None = None, workers: int | None = None
    ) -> Backend[Any]:
        """Opens each rank's device. By default the CPU's threads get the cores that the loader's `workers` leave."""
        if workers is None:
            workers = default_workers(self.cores, on_host=True)
        threads = threads or max(self.cores - workers, 1)
        backend = self.on_all(lambda: open_backend(device, precision, local_rank=self.local_rank, threads=threads))
        # Replicas that store their gradients in different formats cannot allreduce them.
        everyone = self.comm.allgather((backend.storage, backend.description))
        first_storage, first_description = everyone[0]
        for rank, (storage, description) in enumerate(everyone):
            if storage != first_storage:
                message = f"rank 0 runs on {first_description}, but rank {rank} on {description}"
                raise JobInputError(f"{message}; give all one --device and precision")
        self.on_all(lambda: self_test.run_once(backend))
        return backend


def default_workers(cores: int, on_host: bool) -> int:
    """The number of loader processes for a rank with that many cores.

    With a GPU the loader gets all cores but one. On the CPU it gets about one in eight, as the step needs the rest.
    """
    return min((cores + 4) // 8 if on_host else cores - 1, _MAX_DEFAULT_WORKERS)


def _attempt(work: Callable[[], Result]) -> tuple[list[Result], _Problem | None]:
    """The result in a list of one, or else the problem."""
    try:
        return [work()], None
    except (InputError, OSError) as error:
        return [], _Problem(status_for(error), lines_for(error))
