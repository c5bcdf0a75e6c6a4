"""A user's loss and a teacher in real runs: what a run keeps of them, and what it refuses."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import kilonet as api
from kilonet.formats.runs import list_checkpoints
from kilonet.formats.snapshot import read_checkpoint, read_metadata, write_checkpoint
from kilonet.network.criterion import Criterion
from tests.support import own_code
from tests.support.commands import (
    assert_same_run,
    kilonet,
    latest_tensors,
    records,
    refusal,
    success,
)
from tests.support.datasets import write_folders, write_tagged

HEAD = "import numpy as np\nfrom kilonet import nn\n\n"
PLAIN = HEAD + "def loss(logits, targets):\n    return -(targets * nn.log_softmax(logits)).sum(-1)\n"


@pytest.fixture
def mine(tmp_path):
    return shutil.copy(own_code.__file__, tmp_path / "mine.py")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def losses(run):
    return [record["loss"] for record in records(run, "train")]


@pytest.mark.slow
@pytest.mark.parametrize(("device", "precision"), [("cpu", "fp32"), ("cuda-emu", "bf16")])
def test_a_run_of_all_own_pieces_is_the_same_on_one_rank_and_on_three_resumed_on_two(
    device, precision, mine, finished_run, tmp_path
):
    (tmp_path / "recipe.yaml").write_text(f"""
model: mine.py
loss: mine.py:focal
class_weights: {{red: 2}}
augment: {{custom: mine.py:blur, vflip: true, rotate: 20, mixup: 0.5, cutmix: 1}}
distill: {{teacher: {finished_run}, weight: 0.3, temperature: 2}}
sampling: balanced
image_size: 12
epochs: 2
batch: 12
micro_batch: 3
log_every: 1
precision: {precision}
""")
    data = write_folders(tmp_path / "data", train=(20, 11, 5))
    train = "train", tmp_path / "recipe.yaml", "--data", data, "--device", device, "--out"
    success(*train, tmp_path / "one", "--workers", 0)
    kilonet(*train, tmp_path / "many", "--stop-after", 2, "--workers", 1, mpirun=3)
    mine.unlink()
    kilonet("resume", tmp_path / "many", "--device", device, mpirun=2)
    assert_same_run(tmp_path / "many", tmp_path / "one")
    assert len(set(losses(tmp_path / "one"))) == 6
    assert "is confirmed, bit for bit" in success("replay", tmp_path / "many", "--step", 5)


@pytest.mark.slow
def test_fine_tuning_on_several_labels_learns_and_is_the_same_on_two_ranks(recipe, finished_run, tmp_path):
    data, one = tmp_path / "data", tmp_path / "one"
    write_tagged(data, train=240, val=200)
    keys = (
        "fit_classifier=true",
        "class_weights=balanced",
        "sampling=balanced",
        "augment.mixup=0.2",
        "optimizer.lr=0.02",
    )
    train = "train", recipe, "--data", data, "--init", finished_run, "--device", "cpu", *keys, "--out"
    assert "fitted the classifier" in success(*train, one)
    kilonet(*train, tmp_path / "two", mpirun=2)
    assert_same_run(tmp_path / "two", one)
    assert records(one, "val")[-1]["map"] > 70  # chance gives 31, and each colour's own mean 87
    assert "top1" not in records(one, "train")[-1]
    assert "is confirmed, bit for bit" in success("replay", one, "--step", 2)
    assert "gives an image one label, and the student several" in refusal(
        *train, tmp_path / "taught", "distill.teacher=" + str(finished_run)
    )


def test_other_classes_drop_the_class_weights_and_the_teacher(train, recipe, run, finished_run):
    success(*train, "class_weights=[1, 2, 3]", f"distill.teacher={finished_run}", "--stop-after", 1)
    x = np.zeros((2, 3, 16, 16), np.float32)
    losses = [model.train_step(x, [0, 4]) for model in (api.load(run, classes=5), api.load(recipe, run, classes=5))]
    assert losses[0] == losses[1]


def test_cross_entropy_written_out_follows_the_fused_kernel(train, run, finished_run, tmp_path):
    (tmp_path / "Plain.py").write_text(PLAIN)
    assert f"loss    {tmp_path}/Plain.py:loss" in success(*train, "loss=Plain.py:loss", cwd=tmp_path)
    np.testing.assert_allclose(losses(run), losses(finished_run), 1e-4)
    assert (run / "code/loss/Plain.py").read_text() == PLAIN


def test_a_resume_notices_a_changed_loss(train, run, mine, tmp_path):
    own = *train, f"loss={mine}:focal"
    success(*own, "--out", tmp_path / "whole")
    success(*own, "--stop-after", 3)
    edit(mine, "    log_p = ", "    # A comment is no change.\n    log_p = ")
    assert "warning" not in success(*own, "--stop-after", 5)

    edit(mine, "** 2 * log_p", "** 3 * log_p")
    assert f"the loss, {mine}:focal, was one formula and is now another" in refusal(*own)
    assert f"warning: {mine} has changed, and the run keeps its own copy" in success("resume", run)
    assert_same_run(run, tmp_path / "whole")

    branch = success("resume", run, "--out", tmp_path / "branch", "epochs=4", f"loss={mine}:focal")
    assert "was one formula and is now another" in branch
    assert "** 3" in (tmp_path / "branch/code/loss/mine.py").read_text()
    assert "** 3" not in (run / "code/loss/mine.py").read_text()


def test_a_resume_notices_a_changed_augmentation_and_a_moved_project_is_no_change(train, run, mine, tmp_path):
    success(*train, f"augment.custom={mine}:blur", "--stop-after", 2)
    (tmp_path / "moved").mkdir()
    moved = mine.rename(tmp_path / "moved/mine.py")
    success(*train, f"augment.custom={moved}:blur", "--stop-after", 3)
    edit(moved, "uniform(0, 2)", "uniform(0, 3)")
    assert f"the hash of the code of {moved}:blur was" in refusal(*train, f"augment.custom={moved}:blur")
    assert "augment.custom was your own and is now None" in refusal(*train, "augment.custom=none")


def test_opening_a_checkpoint_runs_none_of_the_files(train, recipe, data, run, mine, tmp_path):
    ran = tmp_path / "ran"
    mine.write_text(f"{mine.read_text()}\nimport kilonet\nclass Quiet(kilonet.Callback): pass\nopen({str(ran)!r}, 'w')")
    keys = f"loss={mine}:focal", f"augment.custom={mine}:blur", f"callbacks={mine}:Quiet"
    kilonet(*train, *keys, "--stop-after", 1)
    ran.unlink()

    x, export = np.zeros((2, 3, 16, 16), np.float32), tmp_path / "export.safetensors"
    success("eval", run, "--data", data)
    success("export", run, export)
    success("report", run, "--out", tmp_path / "report.html")
    success("train", recipe, "--data", data, "--out", tmp_path / "tuned", "--init", run, "--stop-after", 1)
    assert json.loads(read_metadata(export)["code"]) == {}
    # The traced loss goes on without its file, and other recipes do not take it over.
    focal, plain = api.load(export).train_step(x, [0, 1]), api.load(recipe, run).train_step(x, [0, 1])
    assert focal < 0.8 * plain

    stored = read_checkpoint(list_checkpoints(run)[-1])
    forged = replace(stored, network=replace(stored.network, criterion=Criterion()))
    write_checkpoint(tmp_path / "forged.safetensors", forged)
    with pytest.raises(api.InputError, match="does not hold its loss"):
        api.load(tmp_path / "forged.safetensors").train_step(x, [0, 1])
    assert not ran.exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return logits * target", "line 5: NameError: name 'target' is not defined"),
        ("return np.log(logits)", "line 5: np.log cannot take a traced value"),
        ("return (logits * np.ones(4)).sum()", "line 5: has 4 numbers, one for each class, but there are 3 classes"),
        ("return (logits * np.ones((3, 3))).sum()", "line 5: an array in a loss needs a finite number for each class"),
        ("return (logits * nn.Parameter(np.ones(3))).sum()", "line 5: a loss cannot have parameters"),
        ("return logits.gather(1, targets)", "line 5: AttributeError: a traced value has no 'gather'; in a loss,"),
        ("return logits * targets", "returns the shape (N, 1, 1, 3); add up the classes with .sum(-1)"),
        ("logits.sum()", "should return each image's loss, but returns None"),
        ("return ((logits > 0) * targets).sum()", "has no gradient"),
        ("return (", "line 5: SyntaxError"),
    ],
)
def test_a_mistake_in_a_loss_is_named_before_anything_is_written(body, message, train, run, tmp_path):
    (path := tmp_path / "bad.py").write_text(f"{HEAD}def loss(logits, targets):\n    {body}\n")
    refused = refusal(*train, f"loss={path}:loss")
    assert refused.startswith(f"kilonet: {path}") and message in refused
    assert not run.exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["loss=absent.py:focal"], "absent.py: No such file"),
        (["loss=focal"], "'focal' is not known; write model, bce, or FILE.py:NAME"),
        (["loss=<focal>"], "stands for a function of a Python script"),
        (["class_weights=[1, 2]"], "class_weights: has 2 numbers, and there are 3 classes"),
        (["class_weights=[0, 0, 0]"], "class_weights: are all 0"),
        (["class_weights={gren: 2}"], "there is no class 'gren'; did you mean 'green'"),
        (["multi_label=true"], "has one label for each image; leave this key out"),
        (["distill.weight=0.3"], "distill.weight: has no effect here, as it needs a distill.teacher"),
        (["distill.teacher=resnet18"], "resnet18 alone has no weights, so give hf:timm/NAME"),
    ],
)
def test_a_key_that_cannot_work_is_refused(keys, message, train, run):
    assert message in refusal(*train, *keys)
    assert not run.exists()


def test_a_folder_named_code_is_not_written_into(train, run, mine):
    (run / "code").mkdir(parents=True)
    assert "is where a run keeps a copy of your files" in refusal(*train, f"loss={mine}:focal")


def test_a_resume_checks_the_teachers_checksum_wherever_it_is(train, run, finished_run, tmp_path):
    teacher, moved = tmp_path / "teacher.safetensors", tmp_path / "moved.safetensors"
    api.load(finished_run).save(teacher)
    log = success(*train, f"distill.teacher={finished_run}", "--out", tmp_path / "whole")
    success(*train, f"distill.teacher={teacher}", "--stop-after", 3)
    checksum = json.loads(read_metadata(list_checkpoints(run)[-1])["teacher_checksum"])
    assert f"checksum {checksum}" in log
    assert latest_tensors(run).keys() == latest_tensors(finished_run).keys()

    teacher.rename(moved)
    assert f"distill.teacher: {teacher}: no such" in refusal("resume", run)
    api.load(list_checkpoints(finished_run)[0]).save(teacher)
    assert f"and the run's teacher had {checksum}" in refusal("resume", run)
    success("resume", run, f"distill.teacher={moved}")
    assert_same_run(run, tmp_path / "whole")


def test_a_teacher_needs_the_students_classes_and_size(train, data, finished_run, tmp_path):
    other = shutil.copytree(data, tmp_path / "other")
    for split in ("train", "val"):
        (other / split / "red").rename(other / split / "rose")
    assert "has no class 'rose'; first fine-tune it" in refusal(
        *train, "--data", other, f"distill.teacher={finished_run}"
    )

    (tmp_path / "flat.yaml").write_text("model: [{type: connected, outputs: classes}]\nimage_size: 8")
    api.load(tmp_path / "flat.yaml", classes=3).save(tmp_path / "flat.safetensors")
    refused = refusal(*train, f"distill.teacher={tmp_path / 'flat.safetensors'}")
    assert "sees the student's images, but" in refused and "8 x 8 images, not 16 x 16" in refused


def test_summary_counts_the_teacher_and_the_loss(recipe, finished_run, mine):
    def summary(*keys):
        return json.loads(success("summary", recipe, "--device", "cuda", "--json", *keys))

    plain, taught = (
        summary(),
        summary(f"distill.teacher={finished_run}", f"loss={mine}:focal", "class_weights=balanced"),
    )
    assert taught["layers"] == plain["layers"]
    assert 1.3 < taught["flops_per_image"] / plain["flops_per_image"] < 1.6
    assert taught["memory_bytes"] > plain["memory_bytes"]
