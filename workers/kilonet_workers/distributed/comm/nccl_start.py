"""Starts NCCL on all ranks, or on none.

When it fails on one rank, the others wait inside it for ever. So it starts on a thread, while the ranks allgather
whether it has failed.
"""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from kilonet.backends.base import Call
from kilonet_workers.distributed.comm.base import Communicator

if TYPE_CHECKING:  # it imports CuPy
    from kilonet.backends.cuda.gpu.nccl import NcclGroup

_POLL_S = 0.1
# A second thread asks the communicator for errors only once the first seems to be stuck in it.
_PATIENCE_S = 5.0
# For the thread to notice an abort and free its buffers. One that is still inside NCCL's initialisation never does.
_AFTER_ABORT_S = 2.0
_ADVICE = (
    "It may where Slurm binds a GPU to each task, which --gpu-bind=none undoes, and under MIG; "
    "NCCL_DEBUG=INFO gives its own account"
)


def start_nccl(comm: Communicator, group: "NcclGroup") -> str | None:
    """Returns why NCCL cannot be used, or None once a test allreduce was right. All ranks get the same answer."""
    group_ids: list[bytes] = []
    problem = _problem_of(lambda: group_ids.append(group.new_id())) if comm.rank == 0 else None
    group_ids, problem = comm.broadcast((group_ids, problem))
    if problem:
        return _described(0, problem)
    # A barrier: MPI may move a broadcast on only while its sender is calling MPI, and not once that waits in NCCL.
    comm.allgather(None)
    return _try_on_all(comm, group, partial(group.join, group_ids[0])) or _try_on_all(
        comm, group, group.check_allreduce, look_for_errors=group.raise_any_error
    )


def _try_on_all(comm: Communicator, group: "NcclGroup", work: Call, look_for_errors: Call = lambda: None) -> str | None:
    """Waits until the work has ended on all ranks, or has failed on one. In that case all abort the group."""
    outcome: list[str | None] = []
    thread = threading.Thread(target=lambda: outcome.append(_problem_of(work)), name="kilonet-nccl", daemon=True)
    thread.start()
    stuck_at = time.monotonic() + _PATIENCE_S
    while True:
        thread.join(_POLL_S)
        if outcome:
            everyone = comm.allgather((True, outcome[0]))
        else:
            everyone = comm.allgather((False, _problem_of(look_for_errors) if time.monotonic() > stuck_at else None))
        if failures := [_described(rank, problem) for rank, (_, problem) in enumerate(everyone) if problem]:
            group.abort()
            thread.join(_AFTER_ABORT_S)
            group.abort()  # the thread may have joined only now
            return failures[0]
        if all(has_ended for has_ended, _ in everyone):
            return None


def _problem_of(work: Callable[[], object]) -> str | None:
    try:
        work()
    except Exception as error:  # CuPy has several kinds, and each leaves MPI as the way to go
        return str(error) or type(error).__name__
    return None


def _described(rank: int, problem: str) -> str:
    return f"NCCL failed on rank {rank} ({problem}). {_ADVICE}"
