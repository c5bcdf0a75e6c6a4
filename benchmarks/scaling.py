"""Trains ResNet-18 at 224 px on one rank and on two, with a core each, and on two across a slow link, in turns.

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

from links import OVER_TCP, in_namespaces, linked_namespaces
from turns import KILONET, MPIRUN, records, run, run_json, spread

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
    """Medians of the logged times."""
    run(*command, variables=variables)
    warm = [record | {"step_ms": 1e3 * batch / record["images_per_s"]} for record in records(out, "train")]
    keys = "step_ms", "data_ms", "compute_ms", "communication_ms"
    return {key: statistics.median(record[key] for record in warm[WARM_UP_STEPS:]) for key in keys}


def timed_apart(data: Path, out: Path) -> dict[str, float]:
    """The slower job's."""

    def job(rank: int) -> dict[str, float]:
        own, batch = out / str(rank), BATCH // 2
        return timed([*pinned(rank), *training(data, own, batch)], own, batch=batch)

    with ThreadPoolExecutor(2) as threads:
        return max(threads.map(job, (0, 1)), key=lambda times: times["step_ms"])


def backward_ms() -> float:
    kernels = run_json(*pinned(0), *KILONET, "bench", "step", MODEL, "--device", "cpu", "--profile", "--json")[
        "kernels"
    ]
    first = [kernel["kernel"] for kernel in kernels].index("AccumulateMetrics") + 1
    return sum(kernel["ms"] for kernel in kernels[first:] if kernel["layer"] != "update")


def report_link(names: Sequence[str], rounds: list[dict[str, dict[str, float]]], classes: int, scratch: Path) -> None:
    measured = scratch / "allreduce.json"
    measured.write_text(
        run(*in_namespaces(names, *KILONET, "bench", "allreduce", "--device", "cpu", "--json"), variables=OVER_TCP)[0]
    )
    alone_ms = statistics.median(one["two"]["data_ms"] + one["two"]["compute_ms"] for one in rounds)
    summary = *KILONET, "summary", MODEL, "--device", "cpu", "--classes", classes, "--json"
    predicted = run_json(*summary, "--allreduce", measured, "--step-ms", alone_ms)["prediction"][0]
    allreduce_ms, added = predicted["allreduce_ms"], [one["link"]["step_ms"] - one["two"]["step_ms"] for one in rounds]
    print(f"the allreduce alone takes {allreduce_ms:,.0f} ms on the link")
    print(f"hidden, by the step's growth: {spread(1 - ms / allreduce_ms for ms in added)}")
    print(f"hidden, by the logged wait: {spread(1 - one['link']['communication_ms'] / allreduce_ms for one in rounds)}")
    print(f"predicted step over measured: {spread(predicted['step_ms'] / one['link']['step_ms'] for one in rounds)}")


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
            print(
                f"{case}: " + ", ".join(f"{key} {spread((r[case][key] for r in rounds), 0)}" for key in rounds[0][case])
            )
        for case, name in ("two", "two ranks"), ("apart", "two separate jobs"):
            print(f"{name} over one rank: {spread(r['one']['step_ms'] / r[case]['step_ms'] for r in rounds)}")
        if names:
            report_link(names, rounds, classes, Path(scratch))


if __name__ == "__main__":
    main()
