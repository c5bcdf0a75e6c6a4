"""Chooses how the replicas' sums travel."""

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
    description: str
    bind_allreduce: BindAllreduce | None


class Seat(NamedTuple):
    """A rank's GPU. The bus id names it whatever CUDA_VISIBLE_DEVICES each rank has."""

    host: str
    bus_id: str
    has_nccl: bool
    declines_nccl: bool = False


def obstacle_to_nccl(seats: Sequence[Seat]) -> str | None:
    if any(seat.declines_nccl for seat in seats):
        return "--no-nccl was given"
    if len({(seat.host, seat.bus_id) for seat in seats}) < len(seats):
        return "ranks share a GPU"
    if not all(seat.has_nccl for seat in seats):
        return "NCCL is not installed"
    return None


def gains_by_summing_within_hosts(hosts: Sequence[str]) -> bool:
    """MPI pairs ranks by the bits of their numbers, which already does so where hosts have aligned runs of them."""
    runs = [len(list(run)) for _, run in groupby(hosts)]
    is_aligned = len(runs) == len(set(hosts)) and len(set(runs)) == 1 and len(hosts).bit_count() == 1
    return 1 < len(set(hosts)) < len(hosts) and not is_aligned


@contextmanager
def open_reducer(comm: Communicator, backend: Backend[Any], beat: Beat, *, no_nccl: bool = False) -> Iterator[Reducer]:
    """All ranks enter this, with backends of one kind.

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
    seat = Seat(hosts[comm.rank], backend.device.gpu.bus_id, not no_nccl and nccl.nccl_version() is not None, no_nccl)
    obstacle = obstacle_to_nccl(comm.allgather(seat))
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
    if gains_by_summing_within_hosts(hosts):
        comm.sum_within_hosts_first(hosts)
        route += " (within each node first)"
    if isinstance(backend, CudaBackend):
        route += " by way of pinned host memory"
    return Reducer(route, partial(backend.host_editor, edit=comm.allreduce_bucket))
