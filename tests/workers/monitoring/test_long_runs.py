"""Reading the records of a run of any length."""

import json
import shutil
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kilonet.formats import records as reading
from kilonet.formats.records import latest_record, validations_at
from kilonet_workers.monitoring.report.charts import Points
from kilonet_workers.monitoring.report.page import report_page
from kilonet_workers.monitoring.status import status_of
from kilonet_workers.run.directory import RunDirectory
from tests.support.commands import records

# For each record: the steps since the previous one, its kind, its length, and any garbage that a crash left after it.
lines = st.tuples(
    st.integers(0, 3),
    st.sampled_from(["train", "val"]),
    st.integers(0, 9000),
    st.sampled_from(["", "", "\n", '{"ki\n', "\0\0\n"]),
)


@given(st.lists(lines, max_size=30), st.sampled_from(["", '{"kind": "val", "st']))
def test_bisection_and_the_tail_find_the_same_records_as_a_full_read(tmp_path_factory, lines, partial_line):
    run, step, written, text = tmp_path_factory.getbasetemp(), 0, [], ""
    for gap, kind, length, garbage in lines:
        written.append({"kind": kind, "step": (step := step + gap), "number": len(written), "note": "x" * length})
        text += json.dumps(written[-1]) + "\n" + garbage
    (run / "metrics.jsonl").write_text(text + partial_line)
    assert validations_at(run, range(step + 2)) == {
        record["step"]: record for record in written if record["kind"] == "val"
    }
    assert latest_record(run, "train") == next(
        (record for record in reversed(written) if record["kind"] == "train"), None
    )


def lengthened(run, finished_run, count):
    """A copy of the run with records up to step `count`, but with only its early checkpoints."""
    shutil.copytree(finished_run, run)
    last = records(run, "train")[-1]
    with (run / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps(last | {"step": step}) + "\n" for step in range(13, count))
    return RunDirectory(run)


def test_status_parses_few_records_of_many(run, finished_run, monkeypatch):
    directory, parsed, parse = lengthened(run, finished_run, 50_000), [], reading._parsed
    monkeypatch.setattr(reading, "_parsed", lambda line: parsed.append(line) or parse(line))
    status = status_of(directory)
    assert (status.step, status.best_top1) == (49_999, 100) and len(parsed) < 300


def test_status_gives_the_top_5_of_the_best_top_1s_validation(run, finished_run):
    shutil.copytree(finished_run, run)
    scores = {4: (50, 99), 8: (70, 80), 12: (60, 90)}
    edited = (
        record | dict(zip(("top1", "top5"), scores[record["step"]], strict=True)) for record in records(run, "val")
    )
    (run / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in edited))
    assert (status := status_of(RunDirectory(run))).best_top1 == 70 and status.best_top5 == 80


@pytest.mark.slow
def test_the_report_does_not_keep_the_records(tmp_path, finished_run):
    report_page([RunDirectory(finished_run)])  # for its imports
    directory = lengthened(tmp_path / "long", finished_run, 30_000)
    tracemalloc.start()
    try:
        report_page([directory])
        assert tracemalloc.get_traced_memory()[1] < (directory.path / "metrics.jsonl").stat().st_size / 4
    finally:
        tracemalloc.stop()


@given(st.integers(0, 3000))
def test_a_curve_is_downsampled_to_the_means_of_neighbours(count):
    points = Points()
    for x in range(count):
        points.add(x, 2 * x + 1)
        points.add(x, float("nan"))
    xs, ys = points.means().T
    assert min(count, 201) <= len(xs) <= 400 and ys == pytest.approx(2 * xs + 1) and sorted(xs) == list(xs)
    assert not count or (xs[0] < 8 and xs[-1] > count - 9)
