"""What each format version wrote must keep opening. The files under stored/ are never rewritten."""

import re
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image

import kilonet
from kilonet import nn
from kilonet.errors import RecipeUse
from kilonet.formats import migrations
from kilonet.formats.runs import list_checkpoints
from kilonet.formats.snapshot import read_checkpoint, read_metadata
from kilonet.models.lookup import MODELS, load_blueprint
from kilonet_workers.data.discovery import ValidationOptions, open_data_set
from kilonet_workers.monitoring.trackers.tracked_runs import TrackedRuns
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.run.provenance import read_jobs
from tests.support import commands
from tests.support.datasets import COLOURS, contents
from tests.support.forms import write_zip_without_flags

RUN_V1 = commands.REPOSITORY / "tests/stored/run-v1"
RUN_V2 = commands.REPOSITORY / "tests/stored/run-v2"
RUN_V3 = commands.REPOSITORY / "tests/stored/run-v3"  # its checkpoints' version; the directory's is 2
RUN_V4 = commands.REPOSITORY / "tests/stored/run-v4"  # the directory's is 3, and the recipe's 2
RUN_V5 = commands.REPOSITORY / "tests/stored/run-v5"  # the directory's is 4, and the recipe's 3
RUN_V6 = commands.REPOSITORY / "tests/stored/run-v6"  # the directory's is 5, and it has been restarted once
RUN_V7 = commands.REPOSITORY / "tests/stored/run-v7"  # its checkpoints' is 6, of a model in nn whose file is gone
RUN_V8 = commands.REPOSITORY / "tests/stored/run-v8"  # its recipe's is 4: a ViT under RMSProp, with layer decay
RUN_V9 = commands.REPOSITORY / "tests/stored/run-v9"  # its checkpoints' is 7: own code, a tracker, and RUN_V7 to teach
EXPORT_V7 = commands.REPOSITORY / "tests/stored/export-v7-multi-label.safetensors"
EXPORT_V6 = commands.REPOSITORY / "tests/stored/export-v6-layers.safetensors"  # with the nodes that nn does not make
RANDOM_V3 = commands.REPOSITORY / "tests/stored/run-v3-random"  # with dropout, drop path, a crop and a frozen layer
RUN_ON_A_ZIP = commands.REPOSITORY / "tests/stored/run-v3-zip"  # whose UTF-8 names it took for code page 437
IGNORED_BF16 = commands.REPOSITORY / "tests/stored/run-v3-bf16"  # precision=bf16 on a CPU that then took it as float32
# With run-v3's versions. They were begun under shipped recipes that have changed since.
RESNET50_V1, FINETUNE = (commands.REPOSITORY / f"tests/stored/run-v3-{name}" for name in ("resnet50-v1", "finetune"))
PACK_V1, PACK_V2 = (commands.REPOSITORY / f"tests/stored/pack-v{version}" for version in (1, 2))
SMALL = (
    "model=[{type: convolutional, filters: 8, size: 3, stride: 2, batch_norm: true, activation: relu}, "
    "{type: avgpool}, {type: connected, outputs: classes}]",
    *("image_size=16", "batch=12", "micro_batch=6", "log_every=1", "epochs=3"),
)
ON_CPU = "--device", "cpu", "--workers", 0


def write_version_2_data(root, images_a_class=16):
    """Version 2 hashes the images' bytes, so they come from no encoder or generator that could change."""
    for split, count in (("train", images_a_class), ("val", 2)):
        for name, colour in COLOURS.items():
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = bytes(colour[offset % 3] + offset * (index + 7) % 50 for offset in range(20 * 20 * 3))
                (root / split / name / f"{index:02d}.ppm").write_bytes(b"P6 20 20 255\n" + pixels)
    return root


def write_zip_of(data, path):
    """Writes a zip with class names whose order depends on how they are decoded."""
    names, files = {"blue": "azur", "green": "émeraude", "red": "赤"}, {}
    for file in sorted(data.glob("*/*/*")):
        files[f"{file.parts[-3]}/{names[file.parts[-2]]}/{file.name}"] = file.read_bytes()
    return write_zip_without_flags(path, files)


def test_a_version_1_checkpoint_gives_its_probabilities():
    model = kilonet.load(RUN_V1, device="cpu")
    assert (model.step, model.class_names) == (3, ["blue", "green", "red"])
    scores = model.forward(np.linspace(-1, 1, 768).reshape(1, 3, 16, 16))
    assert scores[0] == pytest.approx([0.54810494, 0.24919283, 0.20270222], abs=1e-5)


def test_a_version_1_run_resumes(tmp_path, data):
    run = shutil.copytree(RUN_V1, tmp_path / "run")
    commands.kilonet("train", run / "config.yaml", "--data", data, "--out", run, "--device", "cpu")
    assert (run / "metrics.jsonl").read_bytes().startswith((RUN_V1 / "metrics.jsonl").read_bytes())
    assert [record["step"] for record in commands.records(run, "train")] == list(range(1, 13))
    assert commands.records(run, "val")[-1]["top1"] == 100


def test_a_version_1_run_resumes_under_the_command_that_began_it(tmp_path, recipe, data):
    run = shutil.copytree(RUN_V1, tmp_path / "run")
    assert "reduce" not in recipe.read_text()
    done = commands.kilonet("train", recipe, "--data", data, "--out", run, "--device", "cpu")
    assert (
        re.search("keeping the run's decoding: unscaled.* reduce: fp32", done.stdout)
        and commands.saved_steps(run)[-1] == 12
    )


def test_a_version_2_checkpoint_gives_its_probabilities():
    model = kilonet.load(RUN_V2, device="cpu")
    assert (model.step, kilonet.load(RUN_V2, device="cpu", which="best").step) == (6, 4)
    scores = model.forward(np.linspace(-1, 1, 768).reshape(1, 3, 16, 16))
    assert scores[0] == pytest.approx([0.78216845, 0.11584733, 0.1019842], abs=1e-5)


def test_a_version_2_run_replays_and_resumes(tmp_path):
    run, data = shutil.copytree(RUN_V2, tmp_path / "run"), write_version_2_data(tmp_path / "data")
    assert commands.kilonet_json("replay", run, "--step", 2, "--data", data)["comparison"]["agreement"] != "different"
    done = commands.kilonet("train", run / "config.yaml", "--data", data, "--out", run, "--device", "cpu")
    assert "resuming after step 6" in done.stdout and "validation images have changed" not in done.stderr
    assert (run / "metrics.jsonl").read_bytes().startswith((RUN_V2 / "metrics.jsonl").read_bytes())
    assert [record["step"] for record in commands.records(run, "train")] == list(range(1, 13))


@pytest.mark.parametrize(
    ("which", "expected"), [("latest", [0.641533, 0.264228, 0.094239]), ("ema", [0.456611, 0.375654, 0.167735])]
)
def test_a_version_3_checkpoint_gives_its_probabilities(which, expected):
    model = kilonet.load(RUN_V3, device="cpu", which=which)
    assert (model.step, model.preprocessing.image_size, model.preprocessing.flip) == (6, 20, True)
    assert model.forward(np.linspace(-1, 1, 1200).reshape(1, 3, 20, 20))[0] == pytest.approx(expected, abs=1e-5)


def test_a_version_3_run_resumes_with_lambs_state_and_its_average(tmp_path):
    run, data = shutil.copytree(RUN_V3, tmp_path / "run"), write_version_2_data(tmp_path / "data")
    commands.kilonet("train", run / "config.yaml", "--data", data, "--out", run, "--device", "cpu")
    last = commands.records(run, "val")[-1]
    assert (last["step"], last["loss"], last["ema_loss"]) == pytest.approx((12, 0.47281, 0.47040), abs=1e-3)
    assert read_checkpoint(list_checkpoints(run)[-1]).recipe.gradient_bits == 40  # a new run under LAMB gets more


@pytest.mark.parametrize("is_by_resume", [False, True], ids=["train", "resume"])
@pytest.mark.parametrize(
    ("stored", "began_with", "lrs", "losses"),
    [
        (
            RESNET50_V1,
            ("resnet50-v1", "optimizer.base_batch=12", "schedule.warmup_epochs=0.5"),
            [0.1] * 6,
            [0.57412, 0.39054, 0.31852, 0.24873, 0.24795, 0.12469],
        ),
        (FINETUNE, ("finetune", "--init", RESNET50_V1), [0.01, 0.005, 0.00134], [0.51558, 0.47164, 0.47476]),
        (
            RUN_V4,
            ("finetune", "--init", RESNET50_V1, "ema_decay=0.5", "optimizer.name=adam", "optimizer.lr=0.01"),
            [0.005, 0.0025, 0.00067],
            [0.03688, 0.05494, 0.05347],
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_run_goes_on_as_the_release_that_began_it_did(tmp_path, stored, began_with, lrs, losses, is_by_resume):
    run, data = shutil.copytree(stored, tmp_path / "run"), write_version_2_data(tmp_path / "data")
    command = ("resume", run) if is_by_resume else ("train", *began_with, *SMALL, "--out", run)
    commands.success(*command, "--data", data, *ON_CPU)
    later = commands.records(run, "train")[6:]
    assert [record["lr"] for record in later] == pytest.approx(lrs, abs=1e-5)
    assert [record["loss"] for record in later] == pytest.approx(losses, abs=1e-3)


@pytest.mark.parametrize(
    "stored", [RUN_V1, RUN_V2, RUN_V3, RESNET50_V1, FINETUNE, RUN_V4, RUN_V5], ids=lambda run: run.name
)
def test_a_stored_config_is_a_recipe_with_its_old_meaning_and_no_warning(stored):
    blueprint = load_blueprint(str(stored / "config.yaml"))
    blueprint.check(RecipeUse.RUN)
    recipe, written = blueprint.recipe, yaml.safe_load((stored / "config.yaml").read_text())
    assert recipe.active_keys() == read_checkpoint(list_checkpoints(stored)[-1]).recipe.active_keys()
    assert (recipe.optimizer.lr, recipe.epochs) == (written["optimizer"]["lr"], written["epochs"])
    assert not recipe.schedule.min_lr  # version 1 listed 1e-5, which only Darknet's sgdr used


def test_a_version_4_checkpoint_gives_its_probabilities():
    scores = kilonet.load(RUN_V4, device="cpu").forward(np.linspace(-1, 1, 768).reshape(1, 3, 16, 16))
    assert scores[0] == pytest.approx([0.6699155, 0.24311364, 0.0869709], abs=1e-5)


def test_a_version_5_run_gives_its_probabilities_and_resumes(tmp_path):
    scores = kilonet.load(RUN_V5, device="cpu").forward(np.linspace(-1, 1, 768).reshape(1, 3, 16, 16))
    assert scores[0] == pytest.approx([0.6630773, 0.17064007, 0.16628262], abs=1e-5)
    run = shutil.copytree(RUN_V5, tmp_path / "run")
    commands.success("resume", run, "--data", write_version_2_data(tmp_path / "data"), *ON_CPU)
    losses = [record["loss"] for record in commands.records(run, "train")[6:]]
    assert losses == pytest.approx([0.3844, 0.3260, 0.3844], abs=1e-3)


def scored_images(model, data, table):
    commands.success("eval", model, "--data", data, "--csv", table, *ON_CPU)
    return " ".join(map("".join, re.findall(r"/(\w)\w+/(\d+)\.ppm", table.read_text())))


@pytest.mark.parametrize(
    ("stored", "held"),
    [(RUN_V4, "b02 b06 b14 g09 g12 g13 r06 r07 r14"), (RUN_V5, "b04 b05 b06 b10 g02 g03 g13 g14 r00 r07 r12 r15")],
    ids=["by position", "by name"],
)
def test_a_stored_run_and_its_branch_keep_its_holdout(tmp_path, stored, held):
    photos = write_version_2_data(tmp_path / "data") / "train"
    commands.success("resume", stored, "epochs=4", "--out", tmp_path / "branch", "--data", photos, *ON_CPU)
    for model in (stored, tmp_path / "branch"):
        assert scored_images(model, photos, tmp_path / "scores.csv") == held


@pytest.mark.parametrize("stored", [RUN_V1, RUN_V2, RUN_V3, RUN_V4], ids=lambda run: run.name)
def test_an_earlier_model_decodes_as_it_was_trained(stored):
    ink, black = Image.new("RGBA", (20, 20)), Image.new("RGB", (20, 20))
    earlier, later = (kilonet.load(run, device="cpu") for run in (stored, RUN_V5))
    assert np.array_equal(earlier.predict([ink]), earlier.predict([black]))
    assert np.array_equal(later.predict([ink]), later.predict([Image.new("RGB", (20, 20), "white")]))


@pytest.mark.parametrize("stored", [RUN_V3, RUN_V4], ids=lambda run: run.name)
def test_images_that_were_skipped_change_a_runs_data_and_a_branch_goes_on(tmp_path, stored):
    run, data = shutil.copytree(stored, tmp_path / "run"), write_version_2_data(tmp_path / "data")
    Image.new("RGB", (20, 20), "blue").save(data / "train/blue/00.avif")
    message = commands.refusal("resume", run, "--data", data, *ON_CPU)
    assert "blue" in message and "--from" in message
    val = ("--val", data / "val") if stored is RUN_V3 else ()  # its images are copies of training's
    commands.success("resume", run, "--out", tmp_path / "branch", "--data", data, *val, *ON_CPU)
    assert commands.records(tmp_path / "branch", "train")[0]["step"] == 7


def test_a_branch_takes_a_zips_names_as_they_are_now_read(tmp_path):
    run, branch = shutil.copytree(RUN_ON_A_ZIP, tmp_path / "run"), tmp_path / "branch"
    data = write_zip_of(write_version_2_data(tmp_path / "data"), tmp_path / "data.zip")
    assert "émeraude" in commands.refusal("resume", run, "--data", data, *ON_CPU)
    commands.success(
        "resume", run, "optimizer.lr=1e-9", "--out", branch, "--data", data, "--val", data / "val", *ON_CPU
    )
    before, after = (kilonet.load(folder, device="cpu") for folder in (run, branch))
    assert (before.class_names, after.class_names) == (["azur", "Φ╡ñ", "├⌐meraude"], ["azur", "émeraude", "赤"])
    assert commands.records(branch, "val")[-1]["top1"] == commands.records(run, "val")[-1]["top1"] == 100


def test_a_stored_run_resumes_on_a_reading_that_is_now_in_doubt(tmp_path, recipe):
    run, data = shutil.copytree(RUN_V3, tmp_path / "run"), write_version_2_data(tmp_path / "data")
    (data / "train/blue/scan.dcm").touch()
    assert commands.in_this_process("train", recipe, "--data", data, "--out", tmp_path / "new").returncode == 2
    assert "resuming after step 6" in commands.success("resume", run, "--data", data, *ON_CPU)


def test_a_version_5_directory_resumes_and_keeps_its_restarts(tmp_path):
    run, data = shutil.copytree(RUN_V6, tmp_path / "run"), write_version_2_data(tmp_path / "data")
    assert "resuming after step 6" in commands.success("resume", run, "--data", data, *ON_CPU)
    assert commands.records(run, "train")[-1]["loss"] == pytest.approx(0.35345, abs=1e-3)
    assert "1 restart, 1 update made again; last failure: rank 0 was killed" in commands.success("status", run)


def test_all_fusions_means_those_that_the_run_began_with(tmp_path):
    run, data = shutil.copytree(RUN_V6, tmp_path / "run"), write_version_2_data(tmp_path / "data")
    assert "fusion.biases was False" in commands.refusal("resume", run, "fusion.biases=true", "--data", data, *ON_CPU)
    commands.success("resume", run, "fusion=true", "--data", data, "--stop-after", 7, *ON_CPU)
    assert not read_checkpoint(list_checkpoints(run)[-1]).recipe.fusion.biases


def test_a_migrated_list_of_layers_keeps_its_random_masks(tmp_path):
    run, data = shutil.copytree(RANDOM_V3, tmp_path / "run"), write_version_2_data(tmp_path / "data")
    for stop in (6, 12):  # the second time from a checkpoint that holds the graph
        commands.success("resume", run, "--data", data, "--stop-after", stop, *ON_CPU)
    losses = [record["loss"] for record in commands.records(run, "train")[3:]]
    # As the release that began the run went on.
    expected = [0.70031, 0.58534, 0.61957, 0.82676, 0.53828, 0.6331, 0.4884, 0.37344, 0.43758]
    assert losses == pytest.approx(expected, abs=1e-3)


def test_a_version_6_checkpoint_gives_its_probabilities_and_resumes(tmp_path):
    scores = kilonet.load(RUN_V7, device="cpu").forward(np.linspace(-1, 1, 432).reshape(1, 3, 12, 12))
    assert scores[0] == pytest.approx([0.33606496, 0.28054398, 0.38339096], abs=1e-5)
    run = shutil.copytree(RUN_V7, tmp_path / "run")
    commands.success("resume", run, "--data", write_version_2_data(tmp_path / "data"), "--stop-after", 7, *ON_CPU)
    losses = [record["loss"] for record in commands.records(run, "train")[3:]]
    assert losses == pytest.approx([1.00051, 0.84661, 0.87195, 0.73211], abs=1e-3)


def test_a_run_with_a_version_4_recipe_gives_its_probabilities_and_resumes(tmp_path):
    scores = kilonet.load(RUN_V8, device="cpu").forward(np.linspace(-1, 1, 432).reshape(1, 3, 12, 12))
    assert scores[0] == pytest.approx([0.39020622, 0.33357424, 0.2762196], abs=1e-5)
    run = shutil.copytree(RUN_V8, tmp_path / "run")
    commands.success("resume", run, "--data", write_version_2_data(tmp_path / "data"), "--stop-after", 8, *ON_CPU)
    losses = [record["loss"] for record in commands.records(run, "train")[3:]]
    assert losses == pytest.approx([1.11929, 1.10305, 1.18453, 1.09121, 1.21127], abs=1e-3)


def test_a_version_7_run_resumes_with_its_own_code_and_knows_its_teacher(tmp_path):
    scores = kilonet.load(RUN_V9, device="cpu").forward(np.linspace(-1, 1, 432).reshape(1, 3, 12, 12))
    assert scores[0] == pytest.approx([0.28007868, 0.33039886, 0.3895224], abs=1e-5)
    run, data = shutil.copytree(RUN_V9, tmp_path / "run"), write_version_2_data(tmp_path / "data")
    assert TrackedRuns(RunDirectory(run)).bookmark("mlflow")["id"] == "3ea8722fdb56422cb325afcb5ed7a638"
    log = commands.success("resume", run, f"distill.teacher={RUN_V7}", "track=[]", "--data", data, *ON_CPU)
    assert "ended early by Stop: enough, after step 7" in log
    losses = [record["loss"] for record in commands.records(run, "train")[3:]]
    assert losses == pytest.approx([0.4330, 0.2854, 0.3026, 0.2522], abs=1e-3)
    assert [(job.step, job.command[1]) for job in read_jobs(RunDirectory(run))] == [(0, "train"), (3, "resume")]


def test_a_version_7_export_gives_a_sigmoid_for_each_class():
    scores = kilonet.load(EXPORT_V7, device="cpu").forward(np.linspace(-1, 1, 432).reshape(1, 3, 12, 12))
    assert scores[0] == pytest.approx([0.994701, 0.00202475, 0.99602365], abs=1e-5)


def test_a_run_that_asked_for_bf16_and_got_float32_keeps_float32(tmp_path):
    run, data = shutil.copytree(IGNORED_BF16, tmp_path / "run"), write_version_2_data(tmp_path / "data")
    assert "float32" in kilonet.load(run, device="cpu").device
    branch, changed = tmp_path / "branch", tmp_path / "changed"
    common = "--data", data, "--val", data / "val", *ON_CPU, "--stop-after"
    commands.success("resume", run, "--out", branch, *common, 6)
    assert "cpu (bf16" in commands.success("resume", run, "--out", changed, "precision=bf16", *common, 4)
    commands.success("resume", run, *common, 4)
    assert "keeping float32" in commands.success(
        "train", run / "config.yaml", "precision=bf16", "--out", run, *common, 6
    )
    for continued in run, branch:
        losses = [record["loss"] for record in commands.records(continued, "train")[-3:]]
        assert losses == pytest.approx([0.91716206, 0.74126107, 0.63558412], abs=1e-5)


def test_a_version_6_export_of_a_list_of_layers_gives_its_scores():
    scores = kilonet.load(EXPORT_V6, device="cpu").forward(np.linspace(-1, 1, 1200).reshape(1, 3, 20, 20))
    assert scores[0, :4] == pytest.approx([0.15278256, 0.18257111, 0.13538295, 0.16240802], abs=1e-5)


def test_a_run_keeps_its_graph_when_the_shipped_model_is_written_another_way(tmp_path, monkeypatch, data):
    def small(activation):
        return lambda classes: nn.Sequential(nn.GlobalAvgPool(), activation(), nn.Linear(3, classes))

    command = "train", "resnet18", *SMALL[1:], "--data", data, *ON_CPU
    monkeypatch.setitem(MODELS, "resnet18", small(nn.Tanh))
    commands.success(*command, "--out", tmp_path / "whole")
    commands.success(*command, "--out", tmp_path / "run", "--stop-after", 2)
    monkeypatch.setitem(MODELS, "resnet18", small(nn.ReLU))
    commands.success(*command, "--out", tmp_path / "run")
    commands.assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_the_newest_sample_has_todays_versions():
    marker, config = (yaml.safe_load((RUN_V9 / name).read_text()) for name in ("run.json", "config.yaml"))
    assert (marker["format_version"], config["format_version"]) == (migrations.RUN_VERSION, migrations.RECIPE_VERSION)
    assert read_metadata(list_checkpoints(RUN_V9)[-1])["kilonet_format_version"] == str(migrations.CHECKPOINT_VERSION)
    assert yaml.safe_load((PACK_V2 / "pack.json").read_text())["format_version"] == migrations.PACK_VERSION


def test_every_stored_run_gets_a_report(tmp_path):
    commands.kilonet("report", RUN_V1, RUN_V2, RUN_V3, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert page.count("6/12 50%") == 2 and "3/12 25%" in page
    assert "Top-1 by class after step 4" in page and "layers.6" in page and page.count("data:image/jpeg") == 3


@pytest.mark.parametrize("stored", [PACK_V1, PACK_V2], ids=lambda pack: pack.name)
def test_a_stored_pack_holds_its_source_and_packing_it_again_changes_nothing(tmp_path, stored):
    pack, data = shutil.copytree(stored, tmp_path / "pack"), write_version_2_data(tmp_path / "data", images_a_class=2)
    commands.success("data", "pack", data, pack, "--shard-images", 6, "--workers", 0)
    assert all((pack / file.name).read_bytes() == file.read_bytes() for file in stored.iterdir())
    # Its validation images are copies of its training images.
    packed, source = (open_data_set(root, ValidationOptions(val=root)) for root in (stored, data))
    assert (packed.class_names, packed.fingerprint()) == (("blue", "green", "red"), source.fingerprint())
    assert contents(packed.train) + contents(packed.validation) == contents(source.train) + contents(source.validation)
