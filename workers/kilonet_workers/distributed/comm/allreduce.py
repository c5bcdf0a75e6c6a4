"""The allreduce of the gradient buffer: chooses NCCL or MPI, and binds each bucket to it."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from kilonet.backends.base import Backend
from kilonet.backends.cuda.backend import CudaBackend
from kilonet.runtime.reduction import BindAllreduce
from kilonet_workers.distributed.comm.base import Communicator
from kilonet_workers.distributed.comm.nccl_start import start_nccl
from kilonet_workers.distributed.supervision.stalls import Beat


@dataclass(frozen=True)
class Reducer:
    """How a job allreduces: a description for the log, and the binder of buckets, which one rank does not need."""

    description: str
    bind_allreduce: BindAllreduce | None


class RankGpu(NamedTuple):
    """A rank's GPU, and whether it can use NCCL. The bus id is the same under any CUDA_VISIBLE_DEVICES."""

    host: str
    bus_id: str
    has_nccl: bool
    declines_nccl: bool = False


def obstacle_to_nccl(gpus: Sequence[RankGpu]) -> str | None:
    """Why the ranks cannot use NCCL, or None if they can."""
    if any(gpu.declines_nccl for gpu in gpus):
        return "--no-nccl was given"
    if len({(gpu.host, gpu.bus_id) for gpu in gpus}) < len(gpus):
        return "ranks share a GPU"
    if not all(gpu.has_nccl for gpu in gpus):
        return "NCCL is not installed"
    return None


def gains_from_hierarchical_allreduce(hosts: Sequence[str]) -> bool:
    """Whether a hierarchical allreduce beats MPI's own, given each rank's host.

    MPI pairs ranks by the bits of their numbers. That already sums within hosts first if each host has an equal run of
    consecutive ranks, and the total is a power of two.
    """
    runs = [len(list(run)) for _, run in groupby(hosts)]
    is_aligned = len(runs) == len(set(hosts)) and len(set(runs)) == 1 and len(hosts).bit_count() == 1
    return 1 < len(set(hosts)) < len(hosts) and not is_aligned


@contextmanager
def open_reducer(comm: Communicator, backend: Backend[Any], beat: Beat, *, no_nccl: bool = False) -> Iterator[Reducer]:
    """Starts NCCL if the ranks can use it, and otherwise uses MPI. All ranks enter this, with backends of one kind.

    NCCL gets the plain stall limit to start in, so a caller with slow work ahead must `beat` again.
    """
    if comm.size == 1:
        yield Reducer("", None)
        return
    hosts = comm.allgather(socket.gethostname())
    reducer = _through_mpi(comm, backend, hosts)
    if not isinstance(backend, CudaBackend) or backend.device.is_emulated:
        yield reducer
        return

    from kilonet.backends.cuda.gpu import nccl
    from kilonet.backends.cuda.gpu.device import CupyDevice

    assert isinstance(backend.device, CupyDevice)
    gpu = RankGpu(hosts[comm.rank], backend.device.gpu.bus_id, not no_nccl and nccl.nccl_version() is not None, no_nccl)
    obstacle = obstacle_to_nccl(comm.allgather(gpu))
    if not obstacle:
        group = nccl.NcclGroup(backend.device, comm.rank, comm.size)
        beat(0)
        obstacle = start_nccl(comm, group)
    if obstacle:
        yield replace(reducer, description=f"{reducer.description}, as {obstacle}")
        return
    try:
        yield Reducer("NCCL", group.bind_allreduce)
    except BaseException:
        group.abort()
        raise
    group.destroy()


def _through_mpi(comm: Communicator, backend: Backend[Any], hosts: Sequence[str]) -> Reducer:
    route = "MPI"
    if gains_from_hierarchical_allreduce(hosts):
        comm.use_hierarchical_allreduce(hosts)
        route += " (within each node first)"
    if isinstance(backend, CudaBackend):
        route += " by way of pinned host memory"
    return Reducer(route, partial(backend.host_callback, edit=comm.allreduce_bucket))
