"""The home of mpi4py. Importing this module starts no MPI; making a communicator does."""

import os
import sys
import time
from typing import Any, NoReturn

import numpy as np

from kilonet.errors import InputError
from kilonet.graph.tensor import HostArray, ceil_div
from kilonet_workers.comm.base import Value
from kilonet_workers.supervision import shared_memory

INSTALL_HINT = "Install kilonet with the mpi extra (pip install '.[mpi]'), or load your cluster's MPI module"

# MPICH and Open MPI both reduce a large buffer nearly three times as fast in pieces of this size as whole.
_PIECE_BYTES = 4 << 20
# A launcher that hears of an abort drops any output that it has not yet forwarded.
_OUTPUT_GRACE_S = 0.3


def _load() -> Any:
    import mpi4py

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


class MpiCommunicator:
    def __init__(self) -> None:
        self._mpi = _load()
        from mpi4py.util import pkl5

        self._world = self._mpi.COMM_WORLD
        with shared_memory.unlinked_if_killed():
            self._mpi.Init_thread()
            self._world.Barrier()
            # Open MPI complains at the end if a name is missing, but its launcher clears up after a killed rank.
            shared_memory.unlink(shared_memory.segments(os.getpid(), shared_memory.MPICH))
        self._broadcast = pkl5.Intracomm(self._world).bcast  # sends arrays uncopied, and past 2 GB
        self.rank: int = self._world.rank
        self.size: int = self._world.size

    def allreduce(self, values: HostArray) -> None:
        piece = _PIECE_BYTES // values.itemsize
        for start in range(0, len(values), piece):
            if values.dtype.name == "bfloat16":
                self._allreduce_bf16(values[start : start + piece])
            else:
                self._world.Allreduce(self._mpi.IN_PLACE, values[start : start + piece])

    def _allreduce_bf16(self, values: HostArray) -> None:
        """MPI cannot add bf16. Each rank gathers one share from all, adds it in float32, and hands it round."""
        shares = np.zeros((self.size, ceil_div(len(values), self.size)), values.dtype)
        shares.reshape(-1)[: len(values)] = values
        received = np.empty_like(shares)
        self._world.Alltoall(shares.view(np.uint16), received.view(np.uint16))
        with np.errstate(all="ignore"):
            total = received.astype(np.float32).sum(axis=0).astype(values.dtype)
        self._world.Allgather(total.view(np.uint16), shares.view(np.uint16))
        values[:] = shares.reshape(-1)[: len(values)]

    def allgather(self, value: Value) -> list[Value]:
        values: list[Value] = self._world.allgather(value)
        return values

    def broadcast(self, value: Value) -> Value:
        received: Value = self._broadcast(value)
        return received

    def abort(self, status: int) -> NoReturn:
        sys.stderr.flush()
        time.sleep(_OUTPUT_GRACE_S)
        self._world.Abort(status)
        raise SystemExit(status)
