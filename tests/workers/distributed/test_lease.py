"""How a lease tells whether its holder is alive, and that two processes never hold it at once."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from kilonet_workers.distributed import lease as leases
from kilonet_workers.distributed.lease import Lease
from tests.support.commands import HANG_S

HOLD = """
import pathlib, socket, sys
if sys.argv[2]:
    socket.gethostname = lambda: sys.argv[2]
from kilonet_workers.distributed.lease import Lease
Lease(pathlib.Path(sys.argv[1])).take(0)
print(flush=True)
sys.stdin.read()
"""
# Each child exits while it holds the lease, so the others always race to remove a dead holder's file.
COUNT = """
import math, os, pathlib, sys, time
from kilonet_workers.distributed.lease import Lease
folder = pathlib.Path(sys.argv[1])
for _ in range(24):
    if not os.fork():
        Lease(folder / "lock").take(math.inf)
        count = int((folder / "count").read_text())
        time.sleep(0.002)
        (folder / "count").write_text(str(count + 1))
        os._exit(0)
for _ in range(24):
    assert os.wait()[1] == 0
"""


@pytest.fixture
def lease(tmp_path):
    lease = Lease(tmp_path / "lock")
    yield lease
    lease.release()


@pytest.fixture
def hold(lease):
    started = []

    def hold(host="", **variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(
            subprocess.Popen([sys.executable, "-c", HOLD, lease.path, host], env=os.environ | variables, **pipes)
        )
        started[-1].stdout.readline()
        return started[-1]

    yield hold
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def never_waits(monkeypatch):
    monkeypatch.setattr(leases.time, "sleep", lambda seconds: pytest.fail("it waited"))


def die(process):
    """Kills the process, and leaves it as a zombie."""
    process.kill()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)


def test_a_holder_on_this_host_is_alive_while_suspended_and_dead_at_once(lease, hold, request):
    process = hold()
    process.send_signal(signal.SIGSTOP)
    os.utime(lease.path, (0, 0))
    assert lease.take(0).name.startswith(f"process {process.pid} on")
    die(process)
    request.getfixturevalue("never_waits")
    assert lease.holder() is None and lease.take(0) is None and lease.read().token == lease.token


def test_a_process_id_that_was_used_again_is_not_the_holder(lease, hold, never_waits):
    hold()
    name, details = lease.path.read_text().splitlines()
    lease.path.write_text(f"{name}\n{json.dumps(json.loads(details) | {'started': 1})}\n")
    assert lease.holder() is None


def test_a_requeued_job_does_not_wait_for_itself_but_respects_its_own_other_steps(
    lease, hold, monkeypatch, never_waits
):
    hold("node7", SLURM_JOB_ID="12", SLURM_RESTART_COUNT="1")
    for job, requeues, is_alive in (("13", "5", True), ("12", "1", True), ("12", "2", False)):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", requeues)
        assert bool(lease.holder()) == is_alive


@pytest.mark.slow
@pytest.mark.parametrize("skew_s", [0, 7200, -7200])
def test_a_holder_on_another_host_is_known_by_its_heartbeat_whatever_the_clocks_say(lease, hold, monkeypatch, skew_s):
    process, now = hold("node7"), time.time
    monkeypatch.setattr(leases.time, "time", lambda: now() + skew_s)
    assert lease.take(0).name == f"process {process.pid} on node7"
    die(process)
    monkeypatch.setattr(leases, "SILENCE_S", 1)
    assert lease.take(0) is None


@pytest.mark.slow
def test_a_copy_of_a_live_holders_file_is_not_held(lease, hold, tmp_path, monkeypatch):
    hold()
    monkeypatch.setattr(leases, "SILENCE_S", 1)
    assert Lease(shutil.copy(lease.path, tmp_path / "copy")).wait(0) is None and lease.holder()


def test_of_many_that_find_a_holder_dead_one_takes_over(tmp_path):
    (tmp_path / "count").write_text("0")
    subprocess.run([sys.executable, "-c", COUNT, tmp_path], check=True, timeout=HANG_S)
    assert (tmp_path / "count").read_text() == "24"


def test_a_holder_that_was_taken_over_leaves_its_successors_file(lease):
    lease.take(0)
    lease.path.unlink()
    (successor := Lease(lease.path)).take(0)
    lease.release()
    assert lease.holder().token == successor.token
    successor.release()
    assert not lease.path.exists()
