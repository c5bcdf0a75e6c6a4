"""Chooses how the replicas' sums travel."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from kilonet.backends.base import Backend, Call
from kilonet.backends.cuda.backend import CudaBackend
from kilonet.reduction import BindAllreduce
from kilonet_workers.comm.base import Communicator


@dataclass(frozen=True)
class Reducer:
    description: str
    bind_allreduce: BindAllreduce | None


class Seat(NamedTuple):
    """A rank's GPU. The bus id names it whatever CUDA_VISIBLE_DEVICES each rank has."""

    host: str
    bus_id: str
    has_nccl: bool


def obstacle_to_nccl(seats: Sequence[Seat]) -> str | None:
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


def open_reducer(comm: Communicator, backend: Backend[Any]) -> Reducer:
    """All ranks call this, with backends of one kind."""

    def through_host(sums: Any) -> Call:
        return backend.host_editor(sums, comm.allreduce_bucket)

    if comm.size == 1:
        return Reducer("", None)
    route, hosts = "MPI", comm.allgather(socket.gethostname())
    if gains_by_summing_within_hosts(hosts):
        comm.sum_within_hosts_first(hosts)
        route += " (within each node first)"
    if not isinstance(backend, CudaBackend):
        return Reducer(route, through_host)
    staged = f"{route} by way of pinned host memory"
    if backend.device.is_emulated:
        return Reducer(staged, through_host)

    from kilonet.backends.cuda.gpu import nccl
    from kilonet.backends.cuda.gpu.device import CupyDevice

    assert isinstance(backend.device, CupyDevice)
    seat = Seat(hosts[comm.rank], backend.device.gpu.bus_id, nccl.nccl_version() is not None)
    if obstacle := obstacle_to_nccl(comm.allgather(seat)):
        return Reducer(f"{staged}, as {obstacle}", through_host)
    group_id = comm.broadcast(nccl.new_group_id() if comm.rank == 0 else b"")
    return Reducer("NCCL", nccl.NcclGroup(backend.device, group_id, comm.rank, comm.size).bind_allreduce)
