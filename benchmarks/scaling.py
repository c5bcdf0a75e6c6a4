"""Times ResNet-18 at 224 px on one rank, on two, and on two across a slow link. Each rank has one core.

The cases alternate, so that a drift in the machine's speed affects them all.

The link is slowed until the allreduce takes about half as long as backward. It needs root, so --no-link leaves it out.
Two separate jobs with half the batch each, side by side, show what the machine allows with no communication at all.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from harness import KILONET, MPIRUN, records, run, run_json, spread
from links import OVER_TCP, in_namespaces, linked_namespaces

MODEL, BATCH, MICRO_BATCH = "resnet18", 64, 32
STEPS, WARM_UP_STEPS = 6, 1
CORES = sorted(os.sched_getaffinity(0))


def pinned(rank: int) -> tuple[object, ...]:
    return "taskset", "-c", CORES[rank]


def training(data: Path, out: Path, batch: int = BATCH) -> tuple[object, ...]:
    recipe = f"batch={batch}", f"micro_batch={MICRO_BATCH}", "log_every=1", "optimizer.lr=0.01"
    return *KILONET, "train", MODEL, *recipe, "--data", data, "--out", out, "--device", "cpu", "--stop-after", STEPS


def timed(
    command: Sequence[object], out: Path, variables: Mapping[str, str] | None = None, batch: int = BATCH
) -> dict[str, float]:
    """Runs the training command, and returns the medians of the times that it logged after warming up."""
    run(*command, variables=variables)
    warm = [record | {"step_ms": 1e3 * batch / record["images_per_s"]} for record in records(out, "train")]
    keys = "step_ms", "data_ms", "compute_ms", "communication_ms"
    return {key: statistics.median(record[key] for record in warm[WARM_UP_STEPS:]) for key in keys}


def timed_apart(data: Path, out: Path) -> dict[str, float]:
    """Runs two independent jobs at once, with half the batch each, and returns the slower one's times."""

    def job(rank: int) -> dict[str, float]:
        job_out, batch = out / str(rank), BATCH // 2
        return timed([*pinned(rank), *training(data, job_out, batch)], job_out, batch=batch)

    with ThreadPoolExecutor(2) as threads:
        return max(threads.map(job, (0, 1)), key=lambda times: times["step_ms"])


def backward_ms() -> float:
    """The time of one micro-batch's backward pass, from the kernels that follow the loss and its metrics."""
    profile = run_json(*pinned(0), *KILONET, "bench", "step", MODEL, "--device", "cpu", "--profile", "--json")
    kernels = profile["kernels"]
    first = [kernel["kernel"] for kernel in kernels].index("AccumulateMetrics") + 1
    return sum(kernel["ms"] for kernel in kernels[first:] if kernel["layer"] != "update")


def report_link(names: Sequence[str], rounds: list[dict[str, dict[str, float]]], classes: int, scratch: Path) -> None:
    """Prints how much of the allreduce overlapped with backward, and how well `summary` predicts the step's time."""
    bench = in_namespaces(names, *KILONET, "bench", "allreduce", "--device", "cpu", "--json")
    measured = scratch / "allreduce.json"
    measured.write_text(run(*bench, variables=OVER_TCP)[0])
    alone_ms = statistics.median(times["two"]["data_ms"] + times["two"]["compute_ms"] for times in rounds)
    summary = *KILONET, "summary", MODEL, "--device", "cpu", "--classes", classes, "--json"
    predicted = run_json(*summary, "--allreduce", measured, "--step-ms", alone_ms)["prediction"][0]
    allreduce_ms = predicted["allreduce_ms"]
    added_ms = [times["link"]["step_ms"] - times["two"]["step_ms"] for times in rounds]
    waited_ms = [times["link"]["communication_ms"] for times in rounds]
    print(f"the allreduce alone takes {allreduce_ms:,.0f} ms on the link")
    print(f"share that overlapped, from the step's time: {spread(1 - ms / allreduce_ms for ms in added_ms)}")
    print(f"share that overlapped, from the logged wait: {spread(1 - ms / allreduce_ms for ms in waited_ms)}")
    print(f"predicted step / measured: {spread(predicted['step_ms'] / times['link']['step_ms'] for times in rounds)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="any data set of at least 384 training images")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-link", action="store_true")
    options = parser.parse_args()
    classes = len(json.loads(run(*KILONET, "data", "check", options.data, "--json")[0])["classes"])
    nbytes = 8 * run_json(*KILONET, "summary", MODEL, "--classes", classes, "--json")["parameters"]
    backward_s = backward_ms() / 1e3
    print(f"backward takes {1e3 * backward_s:,.0f} ms, so the link has {16 * nbytes / backward_s / 1e6:,.0f} Mbit/s")
    link = nullcontext(()) if options.no_link else linked_namespaces(2 * nbytes / backward_s)
    with link as names, tempfile.TemporaryDirectory() as scratch:
        rounds = []
        for number in range(options.rounds):
            one, two, linked = (Path(scratch, f"{case}-{number}") for case in ("one", "two", "link"))
            both = [part for rank in (0, 1) for part in (":", "-n", 1, *pinned(rank), *training(options.data, two))]
            times = {
                "one": timed([*pinned(0), *training(options.data, one)], one),
                "apart": timed_apart(options.data, Path(scratch, f"apart-{number}")),
                "two": timed([MPIRUN, *both[1:]], two),
            }
            if names:
                times["link"] = timed(in_namespaces(names, *training(options.data, linked)), linked, OVER_TCP)
            rounds.append(times)
        for case in rounds[0]:
            parts = (f"{key} {spread((r[case][key] for r in rounds), 0)}" for key in rounds[0][case])
            print(f"{case}: {', '.join(parts)}")
        for case, name in ("two", "two ranks"), ("apart", "two separate jobs"):
            print(
                f"speed-up of {name} over one rank: {spread(r['one']['step_ms'] / r[case]['step_ms'] for r in rounds)}"
            )
        if names:
            report_link(names, rounds, classes, Path(scratch))


if __name__ == "__main__":
    main()
