"""The calls of NCCL that CuPy makes for kilonet. Ranks send their values to rank 0 over Unix sockets, and not by MPI.

As in NCCL, a rank waits for one that never comes, until its communicator is aborted.
"""

import ctypes
import secrets
import socket
import time
from contextlib import suppress
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Listener

import ml_dtypes
import numpy as np

from tests.simulated_gpu.errors import SimulationError
from tests.simulated_gpu.machine import current_machine
from tests.simulated_gpu.runtime import Out, Resource, visible_gpus

# From nccl.h.
UNHANDLED_CUDA_ERROR, SYSTEM_ERROR, INTERNAL_ERROR, INVALID_USAGE = 1, 2, 3, 5
_DATA_TYPES = {4: np.int64, 7: np.float32, 9: ml_dtypes.bfloat16}
_SUM = 0
_ID_BYTES = 128
_VERSION = 22700

_POLL_S = 0.02


@dataclass
class Communicator(Resource):
    rank: int
    peers: list = field(default_factory=list)  # rank 0 has the others in order, and they have rank 0
    buffers: int | None = None
    is_aborted: bool = False

    def wait_for(self, is_ready):
        while not is_ready():
            if self.is_aborted:
                raise SimulationError("the communicator was aborted", INTERNAL_ERROR)
            time.sleep(_POLL_S)

    def receive(self, peer):
        self.wait_for(lambda: peer.poll(_POLL_S))
        with suppress(EOFError, OSError):
            return peer.recv_bytes()
        return self.wait_for(lambda: False)


class Nccl:
    def __init__(self, runtime):
        self._runtime = runtime

    def ncclGetVersion(self, version: POINTER(c_int)):
        version[0] = _VERSION

    def ncclGetUniqueId(self, target: c_void_p):
        _misbehave("ncclGetUniqueId", Communicator(self._runtime.device, 0))
        ctypes.memmove(target, secrets.token_hex(16).encode().ljust(_ID_BYTES, b"\0"), _ID_BYTES)

    def ncclCommInitRankConfig(self, handle: Out, size: c_int, group_id: c_char_p, rank: c_int):
        own, address = Communicator(self._runtime.device, rank), f"\0simulated-nccl-{group_id.decode()}"
        seat = socket.gethostname(), visible_gpus()[own.device]
        _misbehave("ncclCommInitRank", own)
        if rank == 0:
            with Listener(address, backlog=size) as listener:
                arrivals = sorted((peer.recv(), peer) for peer in (listener.accept() for _ in range(size - 1)))
            own.peers = [peer for _, peer in arrivals]
            if len({seat, *(other for (_, other), _ in arrivals)}) < size:
                raise SimulationError("two ranks have the same GPU", INVALID_USAGE)
        else:
            own.wait_for(lambda: _connect(own, address))
            own.peers[0].send((rank, seat))
        current_machine().note("ncclCommInitRank", rank=rank, gpu=seat[1])
        handle[0] = self._runtime.new(own)

    def ncclAllReduce(
        self,
        source: c_void_p,
        target: c_void_p,
        count: c_size_t,
        data_type: c_int,
        operation: c_int,
        handle: c_void_p,
        stream: c_void_p,
    ):
        own, dtype = self._runtime.get(handle, Communicator), np.dtype(_DATA_TYPES[data_type])
        if source != target or operation != _SUM:
            raise SimulationError("the simulated NCCL only sums in place", INVALID_USAGE)
        self._runtime.uncaptured(stream)
        self._runtime.memories[own.device].check(source, count * dtype.itemsize, "the communicator's GPU")
        current_machine().note("ncclAllReduce", rank=own.rank, dtype=dtype.name, count=count)
        own.buffers = own.buffers or self._runtime.allocate(round(current_machine().nccl_gib * 2**30))
        is_wrong = _misbehave("ncclAllReduce", own)
        values = np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(source), dtype)
        values[:] = _sum(own, values)
        values[-1] += is_wrong

    def ncclCommGetAsyncError(self, handle: c_void_p, error: POINTER(c_int)):
        rank = self._runtime.get(handle, Communicator).rank
        error[0] = SYSTEM_ERROR if current_machine().nccl_faults.get("ncclCommGetAsyncError") == ["error", rank] else 0

    def ncclCommDestroy(self, handle: c_void_p):
        self._end(handle, "ncclCommDestroy")

    def ncclCommAbort(self, handle: c_void_p):
        self._end(handle, "ncclCommAbort")

    def _end(self, handle, event):
        own = self._runtime.get(handle, Communicator, on_current_device=False)
        current_machine().note(event, rank=own.rank)
        own.is_aborted = True
        if own.buffers:
            self._runtime.cudaFree(own.buffers)
        self._runtime.destroy(handle)


def _connect(communicator, address):
    with suppress(ConnectionRefusedError):
        communicator.peers.append(Client(address))
    return bool(communicator.peers)


def _sum(communicator, values):
    """Returns the sum of the values over all ranks, added in rank order."""
    if communicator.rank:
        with suppress(OSError):
            communicator.peers[0].send_bytes(values.view(np.uint8))
        return np.frombuffer(communicator.receive(communicator.peers[0]), values.dtype)
    total = values.copy()
    with np.errstate(all="ignore"):
        for peer in communicator.peers:
            total += np.frombuffer(communicator.receive(peer), values.dtype)
    for peer in communicator.peers:
        peer.send_bytes(total.view(np.uint8))
    return total


def _misbehave(call, communicator):
    """Fails or hangs if the machine says so. Returns whether the result is to be wrong."""
    fault, rank = current_machine().nccl_faults.get(call, (None, None))
    if rank != communicator.rank:
        return False
    if fault == "error":
        raise SimulationError("unhandled cuda error", UNHANDLED_CUDA_ERROR)
    communicator.wait_for(lambda: fault != "hang")
    return fault == "wrong"
