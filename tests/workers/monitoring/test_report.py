"""The dry run, status, the report, TensorBoard's events and the table of predictions."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import time
from html import escape, unescape
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kilonet as api
from kilonet.config.catalog import shipped_recipes
from kilonet.formats.imagenet import short_name
from kilonet_workers.monitoring.report.page import is_report, report_page
from kilonet_workers.monitoring.status import status_of
from kilonet_workers.run.directory import RunDirectory
from tests.support.commands import (
    HANG_S,
    REPOSITORY,
    command,
    kilonet,
    kilonet_json,
    need,
    records,
    refusal,
    saved_steps,
    success,
)
from tests.support.datasets import jpeg
from tests.support.jobs import Gate, RunningJob, kill

TAG, FORMULA = "<img src=x onerror=\"document.title='ran'\">", "=1+1,[bold]\x1b[31m"

# The page may load nothing, so another one frames it and says what the browser made of it.
PROBE = """<iframe src="report.html" width="1200" onload="
  const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const isLong = line => line.getBBox().width > 50;
  document.body.textContent = JSON.stringify({
    title: page.title, cells: all('td').map(cell => cell.textContent), scripts: page.scripts.length,
    images: all('img').map(image => [image.src.slice(0, 15), image.naturalWidth]),
    curves: all('svg').map(chart => all('polyline').filter(line => chart.contains(line) && isLong(line)).length)})
"></iframe>"""


@pytest.fixture(scope="module")
def odd(tmp_path_factory, recipe, data):
    """Classes named as markup and as a formula, one validation image in the wrong one, and two runs on them."""
    root = tmp_path_factory.mktemp("odd")
    shutil.copytree(data, root / "data")
    (root / "data/val/blue/00.JPEG").rename(root / "data/val/red/blue.JPEG")
    for split in ("train", "val"):
        (root / "data" / split / "red").rename(root / "data" / split / TAG)
        (root / "data" / split / "blue").rename(root / "data" / split / FORMULA)
    train = "train", recipe, "--data", root / "data", "--device", "cpu", "--out"
    kilonet(*train, root / "first", "--stop-after", 5)
    kilonet(*train, root / "first", "--tensorboard", "-n", 2)
    kilonet(*train, root / "<b>second", "optimizer.lr=0.05", "augment.mixup=1", "ema_decay=0.5")
    return root


@pytest.mark.slow
def test_a_browser_shows_two_runs_and_takes_a_class_named_like_a_tag_for_text(odd, tmp_path):
    need(browser := shutil.which("chromium"), "Chromium")
    kilonet("report", odd / "first", odd / "<b>second", "--out", tmp_path / "report.html")
    (tmp_path / "probe.html").write_text(PROBE)
    quiet = "--disable-gpu", "--disable-background-networking", "--disable-component-update", "--no-first-run"
    options = "--headless", "--no-sandbox", "--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"
    dump = subprocess.run(
        [browser, *options, *quiet, "--dump-dom", (tmp_path / "probe.html").as_uri()],
        capture_output=True, text=True, timeout=HANG_S, check=True,
    )  # fmt: skip
    page = json.loads(unescape(re.search("<body>(.*)</body>", dump.stdout, re.DOTALL)[1]))
    assert page["title"].endswith("<b>second") and page["scripts"] == 0 and page["curves"] == [2, 3, 3, 2, 2]
    assert len(page["images"]) >= 8 and all(source == "data:image/jpeg" and width for source, width in page["images"])
    cells = "|".join(page["cells"])
    assert "|optimizer.lr|0.1|0.05|" in cells and "|seed|" not in cells and "|layers.0|" in cells
    assert f"|{TAG}||66.7%|3|" in cells and f"|{TAG}|=1+1,[bold]\\x1b[31m|1|" in cells


def test_the_report_needs_no_data_and_takes_runs_of_every_format_version(odd, tmp_path):
    moved = shutil.copytree(odd / "first", tmp_path / "moved")
    (moved / "run.json").write_text('{"format_version": 2, "data": "/gone"}')
    with (moved / "insights/history.jsonl").open("a") as history:
        history.write('{"step": 13, "rat')
    page = report_page([RunDirectory(path) for path in (moved, *(REPOSITORY / "tests/stored").glob("run-*"))])
    assert (
        "blue.JPEG" in page and "Nothing has been recorded yet" in page and not re.search(r"https?:|<link|url\(", page)
    )


def test_the_report_escapes_users_text_and_spells_out_control_characters(odd):
    page = report_page([RunDirectory(odd / "first"), RunDirectory(odd / "<b>second")])
    assert TAG not in page and "<b>" not in page and "\x1b" not in page
    assert TAG in unescape(page) and "=1+1,[bold]\\x1b[31m" in page


def run_on_classes(count, recipe, root):
    """Trains for one epoch on that many classes."""
    for offset, (split, images) in enumerate({"train": 3, "val": 1}.items()):
        for label in range(count):
            folder = root / "data" / split / f"class-{label}"
            folder.mkdir(parents=True)
            for index in range(images):
                (folder / f"{index}.jpg").write_bytes(jpeg("red", [offset, label, index]))
    options = "--device", "cpu", "--workers", 0, "epochs=1", "schedule.warmup_epochs=0"
    success("train", recipe, "--data", root / "data", "--out", root / "run", *options)
    return RunDirectory(root / "run")


def summary_rows(page):
    """The text of each cell in the page's first table, by row."""
    rows = re.findall(r"<tr>(.*?)</tr>", page.partition("</table>")[0], re.DOTALL)
    return [re.findall(r"<t[hd][^>]*>(.*?)</t[hd]>", row) for row in rows]


def test_the_report_shows_top_5_only_for_runs_with_six_classes_or_more(recipe, tmp_path):
    five, six = (run_on_classes(count, recipe, tmp_path / str(count)) for count in (5, 6))
    alone = report_page([five])
    assert "Validation top-1" in alone and not re.search("top-5", alone.replace(str(tmp_path), ""), re.IGNORECASE)

    both = report_page([five, six])
    chart = re.search(r"Validation top-5.*?</figure>", both, re.DOTALL)[0]
    assert str(six.path) in chart and str(five.path) not in chart
    headings, *rows = summary_rows(both)
    top5 = records(six.path, "val")[-1]["top5"]
    assert [row[headings.index("top-5")] for row in rows] == ["-", f"{top5:.2f}%"]


def test_the_report_names_the_run_and_step_that_a_branch_came_from(finished_run, tmp_path, monkeypatch):
    parent = shutil.copytree(finished_run, tmp_path / "<i>parent")
    branch = RunDirectory(tmp_path / "branch")
    success("resume", parent, "--out", branch.path, "epochs=4", "--device", "cpu", "--workers", 0)
    assert f"branched from {escape(str(parent))} at epoch 3, and continues from step 12." in report_page([branch])
    assert "branched from" not in report_page([RunDirectory(parent)])

    monkeypatch.chdir(tmp_path)
    with_parent = report_page([RunDirectory(Path("<i>parent")), branch])
    assert re.findall("branched from (.*) at epoch", with_parent) == ["&lt;i&gt;parent"]

    (branch.path / "run.json").write_text('{"format_version": 2, "data": "/gone", "first_step": 12}')
    assert "branched from another run at epoch 3, and continues from step 12." in report_page([branch])


def test_reports_of_this_and_earlier_releases_are_recognised(odd, tmp_path):
    page = tmp_path / "report.html"
    page.write_text(report_page([RunDirectory(odd / "first")]))
    assert is_report(page)
    page.write_text('<!doctype html><html lang="en"><head><meta charset="utf-8"><title>kilonet: runs/a</title>')
    assert is_report(page)
    page.write_text("<!doctype html>\n<title>My notes</title>")
    assert not is_report(page)


def test_jinja2_is_not_imported_until_a_report_is_made():
    code = "import sys, kilonet_workers.cli.app, kilonet_workers.monitoring.report.page; print('jinja2' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=HANG_S) == "False\n"


def test_the_report_never_overwrites_another_kind_of_file(odd):
    assert "belongs to a run" in refusal("report", odd / "first", "--out", odd / "first/metrics.jsonl")


def test_tensorboard_reads_each_record_once_even_from_before_it_was_asked_for(odd):
    events = EventAccumulator(str(odd / "first/tensorboard")).Reload()
    for kind, key in (("train", "loss"), ("train", "lr"), ("val", "top1")):
        found = {event.step: event.value for event in events.Scalars(f"{kind}/{key}")}
        assert len(found) == len(events.Scalars(f"{kind}/{key}"))
        assert found == pytest.approx({record["step"]: record[key] for record in records(odd / "first", kind)})


def test_eval_writes_every_prediction_as_text_that_no_spreadsheet_runs(odd, tmp_path):
    split = shutil.copytree(odd / "data/val", tmp_path / "val")
    (split / "green/broken.jpg").write_text("not an image")
    arguments = "eval", odd / "first", "--data", split, "--device", "cpu", "--predictions"
    accuracy = kilonet_json(*arguments, tmp_path / "found.csv", "-n", 2)
    with (tmp_path / "found.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    (broken,), read = [row for row in rows if not row["predicted"]], [row for row in rows if row["predicted"]]
    assert broken["image"].endswith("broken.jpg") and {row["label_name"] for row in rows} == {
        TAG,
        f"'{FORMULA}",
        "green",
    }
    assert 100 * sum(row["label_rank"] == "1" for row in rows) / 8 == accuracy["top1"]
    scores = api.load(odd / "first", device="cpu").predict([row["image"] for row in read])
    assert [int(row["predicted"]) for row in read] == scores.argmax(axis=1).tolist()
    assert [float(row["probability"]) for row in read] == pytest.approx(scores.max(axis=1), abs=1e-5)
    assert "cannot be written" in refusal(*arguments, tmp_path / "none/found.csv")


def test_status_tells_a_live_job_from_a_killed_one_here_and_from_another_machine(train, run, tmp_path):
    gate, directory = Gate(tmp_path), RunDirectory(run)
    with RunningJob(command(*train, gate.model)) as job:
        job.wait_until(gate.is_reached)
        (live,) = kilonet_json("status", run)
        assert (live["state"], live["step"], live["steps"]) == ("running", 5, 12) and live["images_per_s"] > 0
        assert live["best_top1"] == records(run, "val")[0]["top1"] and live["seconds_left"] >= 0
        kill(job.process.pid)
        job.end()
    assert status_of(directory).state == "failed"
    (run / "run.lock").write_text("process 7 on another-node, Slurm job 9\n")
    assert status_of(directory).state == "running"
    os.utime(run / "run.lock", (time.time() - 200,) * 2)
    assert status_of(directory).state == "failed"


@pytest.mark.slow
def test_status_gives_a_line_for_each_run(train, run, tmp_path, finished_run, odd):
    kilonet(*train, "--stop-after", 2)
    diverged = tmp_path / "diverged\n"
    kilonet(*train, "--out", diverged, "optimizer.lr=1e30", status=1)
    runs = run, diverged, finished_run, REPOSITORY / "tests/stored/run-v1"
    assert [status["state"] for status in kilonet_json("status", *runs)] == [
        "interrupted",
        "failed",
        "finished",
        "interrupted",
    ]
    done = kilonet("status", *runs, odd / "data")
    assert len(lines := done.stdout.splitlines()) == 5 and "data: not a run directory" in done.stderr
    assert re.search(r"finished +12/12 100% +[\d,]+ +- +100\.00% +100\.00%$", lines[3])
    assert "not a run directory" in refusal("status", run, tmp_path / "none")
    assert "Nothing has been recorded yet" in report_page([RunDirectory(run), RunDirectory(diverged)])


@pytest.mark.slow
def test_a_dry_run_counts_what_is_left_and_writes_nothing(train, run):
    output = kilonet(*train, "--dry-run", "-n", 2, "--workers", 1, "start_size=12", "grow_step=2").stdout
    assert re.findall(r"ms at (\d+) px, or .*, (\d+) times", output) == [("12", "4"), ("14", "4"), ("16", "4")]
    assert re.search(r"time +expect \d:\d\d:\d\d .* 12 updates", output) and "3 times" in output and not run.exists()
    kilonet(*train, "--stop-after", 5)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert "for 7 updates" in kilonet(*train, "--dry-run").stdout
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert "larger than the 48" in refusal(*train, "--dry-run", "batch=96")


@pytest.mark.slow
def test_validating_less_often_changes_no_weight(train, run, finished_run):
    assert " 2 times" in kilonet(*train, "validate_every=2", "--dry-run").stdout
    kilonet(*train, "validate_every=2")
    assert records(run, "val") == records(finished_run, "val")[1:] and saved_steps(run) == [4, 8, 12]


def test_the_list_of_recipes():
    lines = kilonet("recipes").stdout.splitlines()
    assert [line.split()[0] for line in lines] == sorted(shipped_recipes()) and any(
        "Published: 80.4%" in line for line in lines
    )
    assert kilonet("recipes", "resnet50-a3").stdout == shipped_recipes()["resnet50-a3"].read_text()


def test_imagenets_classes_are_captioned_with_their_first_word_and_others_as_they_are():
    given = "n01440764", "n01440764 tench, Tinca tinca", "n01440764 my fish", "n99999999", "cats, large"
    assert list(map(short_name, given)) == ["tench (n01440764)", "tench (n01440764)", *given[2:]]
