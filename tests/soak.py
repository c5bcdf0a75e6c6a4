"""Kills a training job again and again, reruns its command, and compares the end with an undisturbed run's.

Run it with `make soak`. It fails if a job outlives a kill by five seconds.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from kilonet.formats.runs import list_checkpoints
from tests.support.commands import assert_same_run, command, kilonet
from tests.support.datasets import TINY_RECIPE, write_folders
from tests.support.jobs import RunningJob, kill, wait_until

LIMIT_S = 5
# A wide layer, so that a save takes long enough to be hit.
RECIPE = TINY_RECIPE.replace("  - {type: avgpool}\n", "  - {type: connected, outputs: 2048, activation: relu}\n")
MOMENTS = ("start-up", "training", "training", "saving")
VICTIMS = ("rank", "rank", "loader", "launcher")


class Kill(NamedTuple):
    victim: str
    moment: str
    ranks: int
    cut_a_save: bool
    ended_after_s: float
    left_behind: list[Path]


def soak(folder, kills, seed=0, report=lambda kill: None):
    """Returns the kills, and how many runs it took to place them: one, unless a run ended before its next kill."""
    chance = random.Random(seed)
    (folder / "recipe.yaml").write_text(RECIPE)
    train = "train", folder / "recipe.yaml", "--data", write_folders(folder / "data"), "--device", "cpu"
    train += f"epochs={4 * kills}", "optimizer.lr=0.002", "checkpoint_every=3"
    kilonet(*train, "--out", folder / "undisturbed")
    done, runs = [], 0
    while len(done) < kills:
        runs += 1
        run = folder / f"run-{runs}"
        while len(done) < kills and (outcome := _kill_once((*train, "--out", run), run, chance)):
            done.append(outcome)
            report(outcome)
        kilonet(*train, "--out", run, mpirun=2)
        assert_same_run(run, folder / "undisturbed")
        assert list_checkpoints(run)[-1].read_bytes() == list_checkpoints(folder / "undisturbed")[-1].read_bytes()
        assert not list(run.rglob("*.partial")) and not list(run.rglob("*.damaged"))
    return done, runs


def _kill_once(train, run, chance):
    """None if the run finished first."""
    moment, victim, ranks = chance.choice(MOMENTS), chance.choice(VICTIMS), chance.randint(1, 4)

    def unfinished_saves():
        return set(run.glob("checkpoints/.step-*.partial")) - left_by_earlier_kills

    left_by_earlier_kills = set(run.glob("checkpoints/.step-*.partial"))

    with RunningJob(command(*train, "--workers", chance.randint(1, 2), mpirun=ranks)) as job:

        def wait_for(condition):
            wait_until(lambda: condition() or job.process.poll() is not None, pause_s=0.001)

        if moment == "start-up":
            time.sleep(chance.uniform(0, 1 + ranks / 2))
        else:
            wait_for(lambda: " step " in job.output().partition("\nepoch ")[2])
        wait_for(lambda: job.pids(victim))
        memory, pids = job.shared_memory(), job.pids(victim)
        time.sleep(chance.uniform(0, 0.1))
        if moment == "saving":
            wait_for(unfinished_saves)
        if pids:
            kill(chance.choice(pids))
        killed_at = time.monotonic()
        status = job.end()
        if "\nfinished " in f"\n{job.output()}":
            return None
        assert status != 0 and "damaged" not in job.output() and "locked" not in job.output(), job.output()
        left_behind = list(filter(Path.exists, memory))
        return Kill(victim, moment, ranks, bool(unfinished_saves()), time.monotonic() - killed_at, left_behind)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    memory_before = set(Path("/dev/shm").iterdir())
    with tempfile.TemporaryDirectory() as folder:
        kills, runs = soak(Path(folder), options.kills, options.seed, lambda kill: print(kill, flush=True))
    slowest_s, leaked = max(kill.ended_after_s for kill in kills), set(Path("/dev/shm").iterdir()) - memory_before
    print(f"{len(kills)} kills {dict(Counter(kill.victim for kill in kills))} over {runs} run(s) changed no byte")
    print(f"{sum(kill.cut_a_save for kill in kills)} cut a save short; every process was gone within {slowest_s:.1f} s")
    print(f"new in /dev/shm: {sorted(map(str, leaked)) or 'nothing'}")
    sys.exit(slowest_s > LIMIT_S or bool(leaked))


if __name__ == "__main__":
    main()
