"""Measures on one rank what reduce=exact costs against reduce=fp32, and what a checkpoint costs against a step."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from kilonet.backends.selection import open_backend
from kilonet.formats.files import index_names
from kilonet.formats.snapshot import Snapshot
from kilonet.models.lookup import load_blueprint
from kilonet.runtime.replica import Replica
from kilonet_workers.run.claim import ClaimedRun, claim
from kilonet_workers.run.directory import RunInfo
from kilonet_workers.run.saving import Saver

CLASSES = 1000


def warmed_up_replica(options: argparse.Namespace, reduce: str) -> Replica:
    blueprint = load_blueprint(
        options.model, [f"batch={options.batch}", f"micro_batch={options.batch}", f"reduce={reduce}"]
    )
    network = blueprint.network(CLASSES)
    replica = Replica(network, blueprint.recipe, open_backend(options.device))
    replica.load(network.initial_weights(0))
    step_s(replica)  # compiles, and touches the memory
    return replica


def step_s(replica: Replica) -> float:
    """Makes one update on random images, and returns the seconds that it took."""
    batch, size, generator = replica.recipe.batch, replica.recipe.image_size, np.random.default_rng(0)
    images, labels = generator.integers(0, 256, (batch, size, size, 3), np.uint8), generator.integers(0, CLASSES, batch)
    start = time.perf_counter()
    replica.accumulate(images, labels, np.arange(batch, dtype=np.uint64), batch)
    replica.update(1e-4, 1)
    assert not replica.totals().updates_since_divergence
    return time.perf_counter() - start


def summarised(ratios: list[float]) -> str:
    lower, median, upper = statistics.quantiles(ratios)
    return f"{median:.3f} (quartiles {lower:.3f} to {upper:.3f})"


def compare_reductions(exact: Replica, fp32: Replica, rounds: int) -> None:
    # Each goes first as often as the other, so a drift in the machine's speed favours neither.
    times = [[step_s(replica) for replica in (exact, fp32, fp32, exact)] for _ in range(rounds)]
    print(f"exact / fp32: {summarised([(a + d) / (b + c) for a, b, c, d in times])}")
    print(f"a step takes {statistics.median(round_times[0] for round_times in times):.2f} s")


def compare_saving(replica: Replica, run: ClaimedRun, rounds: int) -> None:
    run.begin(replica.recipe, 0, RunInfo())
    waits, delays, intervals_s, percentages = [], [], [], []
    origin = Snapshot(replica.network, replica.recipe, index_names(CLASSES), {})
    with Saver(run, replica, origin, for_restarts=True) as saver:
        for step in range(1, rounds + 1):
            plain_s, start = step_s(replica), time.perf_counter()
            saver.save(step)
            waits.append((time.perf_counter() - start) / plain_s)
            steps = 0
            while saver.is_writing:
                step_s(replica)
                steps += 1
            delays.append((time.perf_counter() - start) / plain_s - steps)
            saver.finish()
            intervals_s.append(saver.restart_interval_s)
            percentages.append(100 * delays[-1] * plain_s / intervals_s[-1])
    print(f"the wait for a checkpoint / a step: {summarised(waits)}")
    print(f"the same, plus the slowdown of the steps during the write: {summarised(delays)}")
    print(f"with --restarts, seconds between restart checkpoints: {summarised(intervals_s)}")
    print(f"and the percentage of the time that they take: {summarised(percentages)}")
    print(f"a checkpoint is {run.checkpoints()[rounds].stat().st_size / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="resnet50")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--folder", default=".", help="on the disk that checkpoints would go to")
    options = parser.parse_args()
    exact = warmed_up_replica(options, "exact")
    gradients = f"{exact.layout.gradient_buffer_size:,} gradients"
    print(f"{options.model}, batch {options.batch}, on {exact.backend.description}; {gradients}")
    compare_reductions(exact, warmed_up_replica(options, "fp32"), options.rounds)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, claim(Path(folder)) as run:
        compare_saving(exact, run, options.rounds)


if __name__ == "__main__":
    main()
