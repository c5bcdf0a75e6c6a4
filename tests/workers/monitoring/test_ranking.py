"""The ranking in status and the report, and what else those show of newer runs."""

import json
import re
import shutil
from html import unescape

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from kilonet_workers.monitoring.report.page import report_page
from kilonet_workers.run.directory import RunDirectory
from tests.support.commands import records, success

NET = """
from kilonet import nn

def model(classes, width=4):
    return nn.Sequential(nn.Conv2d(3, width, 3), nn.ReLU(), nn.GlobalAvgPool(), nn.Linear(width, classes))
"""


@pytest.fixture(scope="module")
def quickly(recipe, data):
    """Trains for one epoch, and replaces its top-1 by the given one."""

    def train(out, top1, *arguments, data=data):
        options = "--device", "cpu", "--workers", 0, "epochs=1"
        success("train", recipe, "--data", data, "--out", out, *options, *arguments)
        if top1 is not None:
            lines = [*records(out, "train"), records(out, "val")[0] | {"top1": top1}]
            (out / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return out

    return train


@pytest.fixture(scope="module")
def grid(quickly, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    for seed, top1 in enumerate((50, 60, 73)):
        quickly(folder / f"a{seed}", top1, f"seed={seed}")
    for seed, top1 in enumerate((70, 66, 99)):
        quickly(folder / f"b{seed}", top1, f"seed={seed}", "optimizer.lr=0.2")
    (folder / "b2/run.state").write_text("diverged\n")
    (folder / "b1/run.state").write_text("ended early\n")
    quickly(folder / "<c>", 90, "label_smoothing=0").joinpath("run.state").write_text("interrupted\n")
    return folder


def ranking_of(*paths, **options):
    table = success("status", *paths, **options).partition("\n\n")[2]
    return [re.split(r"  +", line) for line in table.splitlines()]


def test_finished_runs_are_ranked_by_their_mean_over_seeds(grid):
    spread_a, spread_b = (f"{np.std(scores, ddof=1):.2f}" for scores in ([50, 60, 73], [70, 66]))
    assert ranking_of(".", cwd=grid) == [
        ["rank", "label_smoothing", "optimizer.lr", "best top-1", "seeds", "best run"],
        ["1", "0.1", "0.2", f"68.00% ± {spread_b}", "2 of 3", "b0", "1 failed"],
        ["2", "0.1", "0.1", f"61.00% ± {spread_a}", "3", "a2"],
        ["-", "0.0", "0.1", "90.00%", "1", "<c>", "1 interrupted"],
    ]
    runs = {run["run"]: run for run in json.loads(success("status", ".", "--json", cwd=grid))}
    assert runs["a1"]["ranking"] == {
        **{"rank": 2, "keys": {"label_smoothing": 0.1, "optimizer.lr": 0.1}, "metric": "top1", "mean": 61},
        **{
            "std": pytest.approx(np.std([50, 60, 73], ddof=1)),
            "counted": ["a2", "a1", "a0"],
            "runs": ["a0", "a1", "a2"],
        },
    }
    assert (runs["b1"]["state"], runs["b1"]["detail"]) == ("finished", "ended early by a callback")
    assert runs["a1"]["jobs"][0]["command"][-1] == "seed=1"


def test_the_report_has_the_same_table_and_each_runs_command(grid, tmp_path):
    success("report", grid, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    rows = re.findall("<tr>(.*?)</tr>", re.search("Ranking by top-1.*?</table>", page, re.DOTALL)[0])
    assert [list(map(unescape, re.findall("<t[hd]>([^<]+)", row))) for row in rows] == ranking_of(grid)
    assert "<c>" not in page and re.search("<code>kilonet train .* seed=2 optimizer.lr=0.2</code>", page)


def test_only_true_repeats_share_a_row_and_only_the_same_validation_images_a_table(quickly, grid, data, tmp_path):
    moved = shutil.copytree(data, tmp_path / "moved")
    quickly(tmp_path / "a-moved", 52, "seed=7", data=moved)
    shutil.copytree(grid / "a0", tmp_path / "copy")
    quickly(tmp_path / "tuned", 80, "seed=8", "--init", grid / "a0")
    (moved / "val/blue/00.JPEG").unlink()
    quickly(tmp_path / "other-images", 99, "seed=9", data=moved)
    headings, *rows = ranking_of(grid / "a0", ".", cwd=tmp_path)
    assert headings[1:3] == ["--init", "best top-1"]
    assert [row[-3:] for row in rows] == [
        ["80.00%", "1", "tuned"],
        ["51.00% ± 1.41", "2", "a-moved"],
        ["50.00%", "1", "copy"],
    ]


def test_an_edited_model_file_is_another_setting_and_a_default_argument_differs_from_a_given_one(quickly, tmp_path):
    net = tmp_path / "net.py"
    net.write_text(NET)
    quickly(tmp_path / "a", 10, f"model={net}")
    quickly(tmp_path / "b", 20, f"model={net}", "seed=1")
    quickly(tmp_path / "wide", 30, f"model={net}", "model_args.width=8")
    net.write_text(NET.replace("ReLU", "GELU"))
    quickly(tmp_path / "edited", 40, f"model={net}", "seed=2")
    assert ranking_of(".", cwd=tmp_path) == [
        ["rank", "model_args.width", "best top-1", "seeds", "best run"],
        ["1", "-", "40.00%", "1", "edited"],
        ["2", "8", "30.00%", "1", "wide"],
        ["3", "-", "15.00% ± 7.07", "2", "b"],
    ]


def test_of_many_keys_that_differ_only_those_that_tell_the_rows_apart_are_shown(quickly, grid, tmp_path):
    keys = "batch=6", "ema_decay=0.1", "val_flip=true", "optimizer={lr: 0.3, momentum: 0.5}", "augment.erase=0.1"
    headings, *_ = ranking_of(grid / "a0", quickly(tmp_path / "far", 1, "label_smoothing=0", *keys))
    assert len(headings) == 6 and headings[-1] == "(7 keys differ)"


def test_further_validation_sets_get_curves(quickly, data, run):
    quickly(run, None, f"val_sets.hard={data / 'val'}", "ema_decay=0.5", "--tensorboard")
    chart = re.search("hard: top-1, %.*?</figure>", report_page([RunDirectory(run)]), re.DOTALL)[0]
    (record,) = records(run, "val")
    assert re.findall(r": ([\d.]+) at the end", chart) == [
        f"{record[f'hard/{key}']:.4g}" for key in ("top1", "ema_top1")
    ]
    tags = EventAccumulator(str(run / "tensorboard")).Reload().Tags()["scalars"]
    assert "val/hard/top1" in tags and "val/hard/images" not in tags


def test_multi_label_runs_are_ranked_by_map_and_apart_from_the_others(quickly, grid, data, tmp_path):
    (tables := tmp_path / "tables").mkdir()
    (tables / "dataset.yaml").write_text("multi_label: true\nlabel_column: labels\nlabel_separator: '|'\n")
    for split in ("train", "val"):
        rows = (
            f"{path},{path.parent.name}{'|even' * (int(path.stem) % 2 == 0)}\n" for path in data.glob(f"{split}/*/*")
        )
        (tables / f"{split}.csv").write_text("image,labels\n" + "".join(rows))
    low = quickly(tmp_path / "low", 99, "multi_label=true", "optimizer.lr=1e-6", data=tables)
    high = quickly(tmp_path / "high", 1, "multi_label=true", data=tables)
    scores = [f"{records(run, 'val')[0]['map']:.2f}%" for run in (high, low)]
    lines = ranking_of(low, high, grid / "a0")
    assert lines[0][2] == "best mAP" and [line[2] for line in lines[1:]] == scores
    assert re.search(f"best mAP.*\n.* {scores[1]} +99.00%", success("status", low))
    page = report_page([RunDirectory(low), RunDirectory(high)])
    assert re.search("Validation mAP.*?</figure>", page, re.DOTALL)[0].count("<polyline") == 2
    assert "Recall by class" in page and "mAP" not in report_page([RunDirectory(grid / "a0")]).partition("<img")[0]
