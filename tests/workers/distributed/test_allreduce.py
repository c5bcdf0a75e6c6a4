"""How sums travel."""

import subprocess
import sys
import threading
from functools import partial

import pytest

from kilonet.backends.cpu.backend import CpuBackend
from kilonet.graph.passes import buckets
from kilonet_workers.distributed.comm.allreduce import RankGpu, gains_from_hierarchical_allreduce, obstacle_to_nccl
from tests.support.commands import HANG_S, launcher
from tests.support.networks import EVERY_FUSION, random_batch, replica_of


def test_nccl_is_used_when_each_rank_has_its_own_gpu():
    first, second, remote = RankGpu("a", "0000:01", True), RankGpu("a", "0000:02", True), RankGpu("b", "0000:01", True)
    assert obstacle_to_nccl([first, second, remote]) is None
    assert "share" in obstacle_to_nccl([first, second, first])
    assert "not installed" in obstacle_to_nccl([first, remote._replace(has_nccl=False)])


@pytest.mark.parametrize(
    ("hosts", "gains"),
    [
        ("aaaa", False),
        ("abc", False),
        ("aabb", False),
        ("abab", True),
        ("aaabbb", True),
        ("aaab", True),
        ("aabbcc", True),
    ],
)
def test_ranks_sum_within_a_node_first_where_mpi_would_not(hosts, gains):
    assert gains_from_hierarchical_allreduce(hosts) == gains


BUCKETS = """
import ml_dtypes, numpy as np, time
from kilonet_workers.distributed.comm.mpi import MpiCommunicator

comm = MpiCommunicator()
for hosts in None, "aab", "aba":
    if hosts:
        comm.use_hierarchical_allreduce(hosts)
    for dtype in np.int64, np.float32, ml_dtypes.bfloat16:
        for size in 1, 2_400_001:
            pattern = np.arange(size) % 37
            values = (pattern + comm.rank).astype(dtype)
            comm.allreduce_bucket(values, lambda: comm.rank == 1 and time.sleep(0.001) is None)
            assert (values == 3 * pattern + 3).all(), (hosts, dtype, size)
"""


@pytest.mark.slow
def test_a_bucket_of_any_length_adds_up_by_either_route(mpi):
    subprocess.run([launcher(), "-n", "3", sys.executable, "-c", BUCKETS], check=True, timeout=HANG_S)


def test_on_the_cpu_a_bucket_travels_while_backward_goes_on(monkeypatch):
    monkeypatch.setattr(buckets, "LAST_BUCKET_ELEMENTS", 256)
    backend, threads, has_begun, was_awaited = CpuBackend(), set(), threading.Event(), []

    def double(values, pause):
        threads.add(threading.current_thread())
        was_awaited.append(not pause())
        has_begun.set()
        values *= 2

    alone, twin = (
        replica_of(EVERY_FUSION, backend, size=16, bind_allreduce=allreduce)
        for allreduce in (None, partial(backend.host_callback, edit=double))
    )
    first, last = random_batch(4, 16), random_batch(4, 16, seed=1)
    twin.accumulate(*first, 16)
    backend.synchronize()
    assert not has_begun.is_set()
    twin.accumulate(*last, 16, is_final=True)
    assert has_begun.wait(HANG_S) and not was_awaited[0]
    twin.update(0.1, 4)
    for batch in (first, last, first, last):
        alone.accumulate(*batch, 16)
    alone.update(0.1, 4)
    assert all(twin.weights()[name].tobytes() == values.tobytes() for name, values in alone.weights().items())
    assert len(threads) == 1 and threading.current_thread() not in threads
