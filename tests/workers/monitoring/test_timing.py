"""Where a step's time goes, who is slow, the cores that a rank takes, and the prediction of scaling."""

import json

import pytest

from kilonet.backends.target import cpu_target
from kilonet.models.lookup import load_blueprint
from kilonet.runtime.costs import StepCosts
from kilonet_workers.bench.allreduce import AllreduceTimes, Sample
from kilonet_workers.bench.scaling import predict
from kilonet_workers.distributed.job import default_workers
from kilonet_workers.monitoring.timing import RankTimes, SlowRanks, TimeSplit, mean_split
from tests.support.commands import kilonet, kilonet_json, records, refusal


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda-emu"])
def test_each_logged_step_splits_its_time(train, run, device):
    output = kilonet(*train, "--device", device, "--stop-after", 3, mpirun=2).stdout
    assert output.count(" compute, ") == 3
    for record in records(run, "train"):
        assert record["data_ms"] >= 0 and record["compute_ms"] > 0 and record["communication_ms"] > 0


def test_one_process_spends_nothing_on_communication(finished_run):
    assert {record["communication_ms"] for record in records(finished_run, "train")} == {0}


def times(name, data_ms, compute_ms, micro_batches=1):
    return RankTimes(name, micro_batches, 20, TimeSplit(data_ms, compute_ms, 0))


def warnings_of(logs):
    slow = SlowRanks()
    return [list(slow.warnings(ranks)) for ranks in logs]


def test_a_rank_that_stays_slow_is_named_once_with_the_cause():
    usual, starved, busy = times("a", 5, 200), times("b", 105, 200), times("b", 5, 300)
    named = warnings_of([[usual, starved]] * 5 + [[usual, times("b", 5, 200)]] + [[usual, busy]] * 3)
    assert [len(found) for found in named] == [0, 0, 1, 0, 0, 0, 0, 0, 1]
    assert named[2] == [
        "b has been slower than the others for 18 s, mostly in waiting for data: 305 ms a micro-batch, against 205 ms"
    ]
    assert "in computing" in named[-1][0]


def test_a_larger_share_a_short_spell_or_an_idle_rank_is_no_slowness():
    uneven = [times("a", 10, 400, micro_batches=2), times("b", 5, 200), times("c", 0, 1, micro_batches=0)]
    brief = [times("a", 0, 2), times("b", 0, 9)]
    assert not any(warnings_of([uneven] * 9)) and not any(warnings_of([brief] * 9))
    assert mean_split(uneven) == (7.5, 300, 0)


def test_threads_and_loaders_share_a_ranks_cores(train):
    assert [default_workers(cores, True) for cores in (1, 3, 4, 16, 1024)] == [0, 0, 1, 2, 32]
    assert [default_workers(cores, False) for cores in (1, 2, 16)] == [0, 1, 15]
    assert " 1 thread)" in kilonet(*train, "--stop-after", 1, "--workers", 64).stdout


def link(latency_ms, gb_per_s, ranks=2):
    samples = [Sample(bytes=size, ms=latency_ms + size / gb_per_s / 1e6, gb_per_s=0) for size in (1, 1 << 26)]
    return AllreduceTimes(ranks=ranks, hosts=2, device="cpu", route="MPI", modes={"exact": samples})


def test_the_prediction_at_its_two_extremes():
    blueprint = load_blueprint("resnet18")
    step_costs = StepCosts(blueprint.network(1000), blueprint.recipe, cpu_target())
    wire_ms = 8 * step_costs.layout.gradient_buffer_size / 1e6
    # A slow step hides all but the last bucket of 2 MB, and an instant one nothing.
    slow, instant = (predict(step_costs, "exact", step_ms, link(1e-9, 1), 2) for step_ms in (1e5, 1e-6))
    assert slow.exposed_ms == pytest.approx(2.1, abs=0.01) and instant.exposed_ms == pytest.approx(wire_ms)
    assert predict(step_costs, "exact", 1, link(1e-9, 1), 512).allreduce_ms == pytest.approx(2 * wire_ms * 511 / 512)
    hops = [predict(step_costs, "exact", 1, link(1, 1e9), ranks).allreduce_ms for ranks in (2, 64)]
    assert hops[1] == pytest.approx(6 * hops[0])


@pytest.mark.slow
def test_summary_predicts_from_what_bench_allreduce_prints(tmp_path):
    measured, file = kilonet_json("bench", "allreduce", "-n", 2, "--device", "cpu", "--max-mb", 1), tmp_path / "times"
    assert list(measured["modes"]) == ["exact", "fp32", "bf16"] and measured["modes"]["bf16"][-1]["bytes"] == 1 << 20
    file.write_text(json.dumps(measured, indent=1), "utf-8-sig", newline="\r\n")
    summary = "summary", "resnet18", "--allreduce", file, "--step-ms", 30
    rows = kilonet_json(*summary)["prediction"]
    assert [row["ranks"] for row in rows] == [2, 8, 64, 512] and 0 < rows[3]["efficiency"] < rows[0]["efficiency"] < 1
    assert "a prediction" in kilonet(*summary).stdout
    file.write_text(json.dumps(measured | {"ranks": 1}))
    assert f"{file}: is not what `kilonet bench allreduce --json` prints (ranks: " in refusal(*summary)
    assert "--step-ms" in refusal(*summary[:-2]) and "two ranks" in refusal("bench", "allreduce")
