"""Times a bucket's allreduce with and without summing within each node first, over a slowed link."""

import argparse
import os
import statistics
import sys
import time

import numpy as np
from harness import run
from links import OVER_TCP, in_namespaces, linked_namespaces

from kilonet_workers.distributed.comm.mpi import MpiCommunicator

BUCKET_VALUES, ROUNDS = 1 << 22, 5
LINK_BYTES_PER_S = 60e6
PLACEMENTS = "aabb", "abab", "aaabbb", "aaaabbbb"


def pause() -> bool:
    time.sleep(2e-4)  # there are more ranks than cores
    return True


def one_rank(placement: str) -> None:
    """Runs in each rank. `placement` has a letter for each rank's node, such as "aabb"."""
    comm, values, times = MpiCommunicator(), np.zeros(BUCKET_VALUES, np.int64), []
    for is_flat in (True, False):
        if not is_flat:
            comm.use_hierarchical_allreduce(placement)
        seconds = []
        for _ in range(ROUNDS):
            values[:] = comm.rank
            comm.allreduce_bucket(np.zeros(1, np.int64), pause)  # a barrier
            start = time.perf_counter()
            comm.allreduce_bucket(values, pause)
            comm.allreduce_bucket(np.zeros(1, np.int64), pause)
            seconds.append(time.perf_counter() - start)
            assert (values == sum(range(comm.size))).all()
        times.append(1e3 * statistics.median(seconds))
    if comm.rank == 0:
        print("{}: flat {:.0f} ms, within each node first {:.0f} ms".format(placement, *times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("placements", nargs="*", default=PLACEMENTS, help="each rank's node, a or b")
    placements = parser.parse_args().placements
    if "PMI_RANK" in os.environ:
        return one_rank(*placements)
    with linked_namespaces(LINK_BYTES_PER_S) as names:
        for placement in placements:
            ranks = [names["ab".index(letter)] for letter in placement]
            print(run(*in_namespaces(ranks, sys.executable, __file__, placement), variables=OVER_TCP)[0], end="")
    return None


if __name__ == "__main__":
    main()
