"""The only module that uses mpi4py. Importing it does not initialise MPI; creating a communicator does."""

import os
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from kilonet.backends.base import Pause
from kilonet.errors import InputError
from kilonet.graph.tensor import HostArray, ceil_div
from kilonet_workers.distributed.comm.base import Value
from kilonet_workers.distributed.supervision import shared_memory

INSTALL_HINT = (
    "Install kilonet with the mpi extra (pip install '.[mpi]'), or load your cluster's MPI module, which on a Cray is "
    "cray-mpich-abi"
)

# MPICH and Open MPI both reduce a large buffer nearly three times as fast in pieces of this size as whole.
_PIECE_BYTES = 4 << 20
_TESTS_A_PAUSE = 4
# A launcher that hears of an abort drops any output that it has not yet forwarded.
_OUTPUT_GRACE_S = 0.3


def _load() -> Any:
    import mpi4py

    # As it loads, UCX would take SIGHUP for its debugging, from kilonet and from nohup alike.
    os.environ.setdefault("UCX_DEBUG_SIGNO", "0")
    # After five collectives MPICH would make more shared memory, which a kill at that moment leaves behind. It serves
    # only the blocking ones, and gradients do not use those.
    os.environ.setdefault("MPIR_CVAR_POSIX_NUM_COLLS_THRESHOLD", str(2**31 - 1))
    mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        raise InputError(f"no MPI library was found. {INSTALL_HINT}") from None
    return MPI


def library_description() -> str:
    """What the library says of its name, version and build. Loads it without starting it."""
    description: str = _load().Get_library_version()
    return description


def library_version() -> str | None:
    try:
        return " ".join(library_description().splitlines()[0].split(",")[0].split())
    except InputError:
        return None


def _complete(request: Any, pause: Pause) -> None:
    """Waits for a request. Each Test advances the transfer only a little, so there are several between pauses."""
    while not any(request.Test() for _ in range(_TESTS_A_PAUSE)):
        if not pause():
            request.Wait()


def _avoid_ucx_under_srun() -> None:
    """MPICH 5.0 sends Slurm 4 kB of memory from its much shorter UCX address onwards.

    Unless the rest happens to be zeros, that is more than Slurm's PMI takes, and the job hangs as it starts.
    """
    is_chosen = any(f"{prefix}_CH4_NETMOD" in os.environ for prefix in ("MPICH", "MPIR_CVAR", "MPIR_PARAM"))
    has_choice = re.match(r"MPICH Version:\s*5\.0.*Device:\s*ch4:[^\n]*ofi", library_description(), re.DOTALL)
    if has_choice and not is_chosen and os.environ.get("SLURM_STEP_NUM_NODES", "1") != "1":
        os.environ["MPIR_CVAR_CH4_NETMOD"] = "ofi"


class MpiCommunicator:
    """A Communicator over MPI. Creating it initialises MPI, which a process can do only once."""

    def __init__(self) -> None:
        self._mpi = _load()
        from mpi4py.util import pkl5

        _avoid_ucx_under_srun()
        with shared_memory.unlinked_if_killed():
            # For THREAD_MULTIPLE, Open MPI would drop a UCX that was built without threads.
            self._mpi.Init_thread(self._mpi.THREAD_SERIALIZED)
            # A duplicate, so that no other library's collectives can be taken for kilonet's.
            self._world = self._mpi.COMM_WORLD.Dup()
            self._world.Barrier()
            # Open MPI complains at the end if a name is missing, but its launcher clears up after a killed rank.
            shared_memory.unlink(shared_memory.segments(os.getpid(), shared_memory.MPICH))
        if self._mpi.Query_thread() < self._mpi.THREAD_SERIALIZED:
            raise InputError(f"{library_version()} was built without support for threads. {INSTALL_HINT}")
        self._broadcast = pkl5.Intracomm(self._world).bcast  # sends arrays uncopied, and past 2 GB
        self._stages: list[Callable[[HostArray], Any]] = [partial(self._world.Iallreduce, self._mpi.IN_PLACE)]
        self.rank: int = self._world.rank
        self.size: int = self._world.size

    def allreduce(self, values: HostArray) -> None:
        self._world.Allreduce(self._mpi.IN_PLACE, values)

    def use_hierarchical_allreduce(self, hosts: Sequence[str]) -> None:
        node = self._world.Split(hosts.index(hosts[self.rank]))
        leaders, in_place = self._world.Split(int(node.rank > 0)), self._mpi.IN_PLACE
        if node.rank == 0:
            self._stages = [partial(node.Ireduce, in_place), partial(leaders.Iallreduce, in_place), node.Ibcast]
        else:
            self._stages = [lambda piece: node.Ireduce(piece, None), lambda piece: self._mpi.Request(), node.Ibcast]

    def allreduce_bucket(self, values: HostArray, pause: Pause) -> None:
        """Uses non-blocking collectives, because Allreduce spins while it waits and would take a core from backward."""
        length = _PIECE_BYTES // values.itemsize
        pieces = [values[start : start + length] for start in range(0, len(values), length)]
        if values.dtype.name == "bfloat16":
            for piece in pieces:
                self._allreduce_bf16(piece, pause)
            return
        # Each piece is a stage behind the one before it, so the link has one to carry while another is being added.
        requests: dict[int, Any] = {}
        for tick in range(len(pieces) + len(self._stages)):
            for index, stage in zip(count(tick, -1), [*self._stages, None]):
                if index in requests:
                    _complete(requests.pop(index), pause)
                if stage and 0 <= index < len(pieces):
                    requests[index] = stage(pieces[index])

    def _allreduce_bf16(self, values: HostArray, pause: Pause) -> None:
        """MPI cannot add bf16. Each rank gathers one share from all, adds it in float32, and hands it round."""
        shares = np.zeros((self.size, ceil_div(len(values), self.size)), values.dtype)
        shares.reshape(-1)[: len(values)] = values
        received = np.empty_like(shares)
        _complete(self._world.Ialltoall(shares.view(np.uint16), received.view(np.uint16)), pause)
        with np.errstate(all="ignore"):
            total = received.astype(np.float32).sum(axis=0).astype(values.dtype)
        _complete(self._world.Iallgather(total.view(np.uint16), shares.view(np.uint16)), pause)
        values[:] = shares.reshape(-1)[: len(values)]

    def allgather(self, value: Value) -> list[Value]:
        values: list[Value] = self._world.allgather(value)
        return values

    def broadcast(self, value: Value) -> Value:
        received: Value = self._broadcast(value)
        return received

    def abort(self, status: int) -> None:
        time.sleep(_OUTPUT_GRACE_S)
        self._mpi.COMM_WORLD.Abort(status)
