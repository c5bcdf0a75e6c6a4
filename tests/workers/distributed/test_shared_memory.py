"""A killed job leaves none of MPI's segments in /dev/shm."""

import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.support.commands import HANG_S, launcher
from tests.support.jobs import RunningJob, kill

pytestmark = pytest.mark.slow

COLLECTIVES = """
import pathlib, re
import numpy as np
from kilonet_workers.distributed.launch import connect

def mapped():
    return set(re.findall(r"/dev/shm/\\S+", pathlib.Path("/proc/self/maps").read_text()))

comm = connect()
at_start = mapped()
comm.use_hierarchical_allreduce(["here"] * comm.size)
for _ in range(20):
    comm.allreduce(np.ones(3))
    comm.allreduce_bucket(np.ones(100_000, np.float32), lambda: False)
    comm.allgather(comm.broadcast("words"))
assert at_start and mapped() == at_start, mapped() - at_start
"""
KILLED_BEFORE_MAPPING = """
import os, signal, sys
from kilonet_workers.distributed.supervision.shared_memory import unlinked_if_killed

with unlinked_if_killed():
    print("watched", flush=True)
    sys.stdin.read()
    os.open(sys.argv[1], os.O_CREAT | os.O_RDWR)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_kill_while_mpi_starts_leaves_no_segment():
    # The second rank never reaches the barrier, so the first cannot yet take the segment's name away.
    programs = (
        "from kilonet_workers.distributed.launch import connect; connect()",
        "import mpi4py.MPI, time; time.sleep(999)",
    )
    first, second = (["-n", "1", sys.executable, "-c", program] for program in programs)
    with RunningJob([launcher(), *first, ":", *second]) as job:
        job.wait_until(lambda: job.pids("helper"))
        rank = job.pids("rank")[0]
        job.wait_until(lambda: "mpich_shm" in Path(f"/proc/{rank}/maps").read_text())
        memory = [path for path in job.shared_memory() if "mpich_shm" in path.name]
        assert any(map(Path.exists, memory))
        kill(rank)
        job.end()
        assert not any(map(Path.exists, memory))


@pytest.mark.parametrize("prefix", ["mpich_shm_", "mpich_shar_tmp", "ucx_shm_posix_"])
def test_a_segment_that_was_not_yet_mapped_goes_too_and_another_jobs_stays(prefix):
    own, others = (Path(f"/dev/shm/{prefix}{uuid.uuid4().hex}") for _ in range(2))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", KILLED_BEFORE_MAPPING, own], **pipes) as rank:
        assert rank.stdout.readline() == b"watched\n"
        with others.open("wb"):
            rank.communicate(timeout=HANG_S)  # the helper holds standard error until it ends
            left = [path for path in (own, others) if path.exists()]
            for path in left:
                path.unlink()
    assert rank.returncode == -9 and left == [others]


def test_mpich_makes_no_segment_once_it_has_started():
    command = [launcher(), "-n", "2", sys.executable, "-c", COLLECTIVES]
    done = subprocess.run(command, capture_output=True, text=True, timeout=HANG_S)
    assert done.returncode == 0, done.stderr
