"""Strikes a training job again and again, and compares its end with an undisturbed run's. Run it with `make soak`.

Most jobs have --restarts, and must go on by themselves. The others run under mpirun, and their command is run again.
"""

import argparse
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from kilonet.formats.records import latest_record
from kilonet.formats.runs import list_checkpoints
from kilonet_workers.run.directory import RunDirectory
from tests.support.commands import assert_same_run, command, kilonet, success
from tests.support.datasets import TINY_RECIPE, write_folders
from tests.support.disks import fill, small_disk
from tests.support.jobs import RunningJob, kill, wait_until

# For a job under mpirun to be gone after a kill.
LIMIT_S = 5
# A wide layer, so that a save takes long enough to be hit.
RECIPE = TINY_RECIPE.replace("  - {type: avgpool}\n", "  - {type: connected, outputs: 2048, activation: relu}\n")
MOMENTS = ("start-up", "training", "saving", "restart")
# By whether the job has --restarts. Under mpirun, nothing of kilonet's watches the launcher or carries its output.
FAULTS = {
    False: ("kill rank", "kill loader", "kill launcher", "request stop", "fill disk"),
    True: (
        *("kill rank", "kill rank", "kill loader", "kill launcher", "kill relay", "freeze"),
        *("signal", "request stop", "close pipe", "fill disk"),
    ),
}
ANY_STATUS = set(range(-64, 256))
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


class Fault(NamedTuple):
    kind: str
    moment: str
    ranks: int
    restarts: bool
    cut_a_save: bool
    ended_after_s: float | None  # None if the job went on
    left_behind: list[Path]


def soak(folder, faults, seed=0, report=lambda fault: None):
    """Returns the faults, and how many runs it took to place them: one, unless a run ended before its next fault."""
    chance = random.Random(seed)
    (folder / "recipe.yaml").write_text(RECIPE)
    train = "train", folder / "recipe.yaml", "--data", write_folders(folder / "data"), "--device", "cpu"
    train += f"epochs={8 * faults}", "optimizer.lr=0.002", "checkpoint_every=3"
    kilonet(*train, "--out", undisturbed := folder / "undisturbed")
    planned, done, runs = list(islice(_deal(chance), faults)), [], 0
    with small_disk(folder, "200m") as (disk, _):
        while len(done) < faults:
            runs += 1
            run = disk / f"run-{runs}"
            with closing(Victim((*train, "--out", run), run, chance)) as victim:
                while len(done) < faults and (fault := victim.strike(*planned[len(done)])):
                    done.append(fault)
                    report(fault)
                victim.finish()
            assert_same_run(run, undisturbed)
            assert list_checkpoints(run)[-1].read_bytes() == list_checkpoints(undisturbed)[-1].read_bytes()
            assert not list(run.rglob("*.partial")) and not list(run.rglob("*.damaged"))
    return done, runs


def _deal(chance):
    """Like cards, so that even a short soak has every kind and every moment."""
    while True:
        cards = []
        for restarts, kinds in FAULTS.items():
            moments = cycle(MOMENTS if restarts else MOMENTS[:-1])
            cards += [(kind, next(moments), restarts) for kind in chance.sample(kinds, len(kinds))]
        yield from chance.sample(cards, len(cards))


class Victim:
    """A run, and the job that is training it."""

    def __init__(self, train, run, chance):
        self._train, self._run, self._chance = train, run, chance
        self._job, self._restarts, self._ranks, self._is_heard = None, False, 0, False

    def strike(self, kind, moment, restarts):
        """None if the run finished first."""
        verb, _, role = kind.partition(" ")
        self._reach(moment, restarts, least_ranks=1 + (kind == "kill launcher"))
        job, saves = self._job, self._unfinished_saves()
        if verb == "kill":
            # MPICH's mpirun hangs if its proxy dies before any rank exists, and only the relay can mend that.
            self._wait_for(lambda: job.pids(role) and (restarts or job.pids("rank")))
        memory, pids = job.shared_memory(), [job.process.pid] if role == "relay" else job.pids(role)
        if moment == "saving":
            self._wait_for(lambda: self._unfinished_saves() - saves)
        statuses = getattr(self, f"_{verb}")(moment, role, pids)
        struck_at, ended_after_s = time.monotonic(), None
        if statuses:
            job.end()
            ended_after_s = time.monotonic() - struck_at
        else:
            self._wait_for_training()
        (self._run.parent / "filler").unlink(missing_ok=True)
        if RunDirectory(self._run).state() == "finished":
            return None
        assert job.process.poll() in (statuses or [None]), (kind, moment, job.process.returncode, job.output())
        assert "damaged" not in job.output() and "locked" not in job.output(), job.output()
        if verb == "fill":
            assert re.search(rf"kilonet: .*{self._run}.*(No space left|of space free)", job.output()), job.output()
        left_behind = list(filter(Path.exists, memory)) if statuses or verb == "kill" else []
        cut_a_save = bool(statuses and self._unfinished_saves() - saves)
        return Fault(kind, moment, self._ranks, restarts, cut_a_save, ended_after_s, left_behind)

    def finish(self):
        if self._job.end() != 0:
            kilonet(*self._train, mpirun=2)

    def close(self):
        if self._job:
            self._job.__exit__()

    # Each of these returns the exit statuses that the job may end with, or none if it must go on.

    def _kill(self, moment, role, pids):
        if pids:
            kill(self._chance.choice(pids))
        return () if self._restarts and role != "relay" else ANY_STATUS - {0, 75}

    def _freeze(self, *_):
        self._wait_for(lambda: self._job.pids("rank"))
        if pids := [pid for role in ("rank", "loader", "launcher") for pid in self._job.pids(role)]:
            kill(pid := self._chance.choice(pids), signal.SIGSTOP)
            self._wait_for(lambda: pid not in self._job.roles())
        return ()

    def _signal(self, moment, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._job.process.pid, self._chance.choice(STOP_SIGNALS))  # which ends the pipe's reader too
        return {75} if moment in ("training", "saving") else ANY_STATUS - {0, 2}

    def _request(self, moment, *_):
        if moment == "start-up":  # a job drops a request that is older than its claim
            self._wait_for(lambda: "\nranks " in self._job.output())
        success("stop", self._run)
        return {75} if moment != "restart" else ANY_STATUS - {0, 2}

    def _close(self, *_):
        for pid in self._job.pids("reader"):
            kill(pid)
        self._is_heard = False
        return ()

    def _fill(self, *_):
        self._wait_for(lambda: fill(self._run.parent))  # again and again, as pruning makes room
        return {2}

    def _reach(self, moment, restarts, least_ranks):
        goes_on = restarts and self._is_heard and self._job.process.poll() is None and self._ranks >= least_ranks
        if moment == "start-up" or not goes_on:
            self._start(restarts, least_ranks)
        if moment != "start-up":
            self._wait_for_training()
        if moment == "restart":
            self._kill(moment, "rank", ranks := self._job.pids("rank"))
            self._wait_for(lambda: not set(ranks) & set(self._job.roles()))
        time.sleep(self._chance.uniform(0, 1 + self._ranks / 2 if moment in ("start-up", "restart") else 0.1))

    def _start(self, restarts, least_ranks):
        self.close()
        self._restarts, self._ranks, self._is_heard = restarts, self._chance.randint(least_ranks, 4), True
        train = *self._train, "--workers", self._chance.randint(1, 2)
        if restarts:
            supervised = "-n", self._ranks, "--restarts", 1000, "--stall-limit", 6
            self._job = RunningJob(command(*train, *supervised), piped=True)
            self._wait_for(lambda: self._job.pids("relay"))
        else:
            self._job = RunningJob(command(*train, mpirun=self._ranks))

    def _wait_for_training(self):
        """For more updates than dying ranks could still make, or than their loaders had ready."""
        for _ in range(6):
            self._wait_for(partial(self._has_left, self._logged_step()))

    def _has_left(self, step):
        return self._logged_step() != step

    def _logged_step(self):
        return (latest_record(self._run, "train") or {"step": 0})["step"]

    def _wait_for(self, condition):
        wait_until(lambda: condition() or self._job.process.poll() is not None, pause_s=0.002)

    def _unfinished_saves(self):
        return set(self._run.glob("checkpoints/.step-*.partial"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    signal.signal(signal.SIGHUP, lambda *_: None)  # under nohup, the jobs would ignore it too
    memory_before = set(Path("/dev/shm").iterdir())
    with tempfile.TemporaryDirectory() as folder:
        faults, runs = soak(Path(folder), options.faults, options.seed, lambda fault: print(fault, flush=True))
    kills = [fault for fault in faults if fault.kind.startswith("kill ") and fault.ended_after_s is not None]
    slowest_s, leaked = max(fault.ended_after_s for fault in kills), set(Path("/dev/shm").iterdir()) - memory_before
    print(f"{len(faults)} faults over {runs} run(s) changed no byte")
    for field in ("kind", "moment", "restarts"):
        print(f"by {field}: {dict(Counter(getattr(fault, field) for fault in faults))}")
    print(f"{sum(fault.cut_a_save for fault in faults)} left half a save")
    print(f"{sum(fault.ended_after_s is None for fault in faults)} did not end the job")
    print(f"after a kill that ended the job, every process was gone within {slowest_s:.1f} s")
    print(f"new in /dev/shm: {sorted(map(str, leaked)) or 'nothing'}")
    sys.exit(slowest_s > LIMIT_S or bool(leaked))


if __name__ == "__main__":
    main()
