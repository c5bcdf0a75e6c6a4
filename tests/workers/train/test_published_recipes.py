"""Every shipped recipe trains, and all that they use stays bitwise identical."""

import math

import pytest

import kilonet as api
from kilonet.config.catalog import shipped_recipes
from kilonet.formats.runs import list_checkpoints
from kilonet.models.lookup import load_blueprint
from tests.support.commands import assert_same_run, kilonet, kilonet_json, records, refusal

EVERYTHING = """\
model:
  - {type: convolutional, filters: 8, size: 3, padding: same, batch_norm: true, activation: relu}
  - {type: convolutional, filters: 8, size: 3, stride: 2, padding: same, batch_norm: true}
  - {type: convolutional, filters: 8, size: 3, padding: same, batch_norm: true}
  - {type: shortcut, from: -2, activation: relu}
  - {type: avgpool}
  - {type: dropout, probability: 0.1}
  - {type: connected, outputs: classes}
start_size: 8
image_size: 16
grow_step: 4
val_size: 20
val_flip: true
epochs: 3
batch: 12
micro_batch: 3
loss: bce
bce_threshold: 0.2
label_smoothing: 0.1
stochastic_depth: 0.2
blurpool: true
ema_decay: 0.6
log_every: 1
optimizer: {name: lamb, lr: 0.05, base_batch: 6, weight_decay: 0.02, clip_norm: 0.1}
schedule: {name: triangular, warmup_epochs: 0.5}
augment: {rand_magnitude: 7, trivial: true, color_jitter: 0.3, erase: 0.3, mixup: 0.2, cutmix: 1, repeats: 2}
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(shipped_recipes().keys() - {"demo"}))
def test_each_trains_a_few_steps_scaled_down(name, data, run, tmp_path):
    """With its own model where that is quick, and otherwise the smallest of its family."""
    recipe = load_blueprint(name).recipe
    size = 64 if recipe.model == "alexnet" else 32
    keys = [f"image_size={size}", f"val_size={size}", "val_resize=null", "batch=4", "max_batches=2", "log_every=1"]
    if recipe.model == "resnet50" and name != "resnet50-a1":
        keys.append("model=resnet18")
    if "patch16" in recipe.model and not recipe.needs_weights:
        keys.append("model_args.depth=1")
    if recipe.model == "convnext_tiny":
        keys.append("model=convnext_atto")
    if recipe.schedule.warmup_epochs:
        keys.append("schedule.warmup_start=0.001")
    if recipe.needs_weights:
        api.load(recipe.model, classes=10, device="cpu").save(start := tmp_path / "start.safetensors")
        keys += ["--init", start]
    kilonet("train", name, "--data", data, "--out", run, "--device", "cpu", *keys)
    assert [math.isfinite(record["loss"]) for kind in ("train", "val") for record in records(run, kind)] == [True] * 3
    for path in run.rglob("*.safetensors"):  # a gigabyte, for some
        path.unlink()


@pytest.fixture(scope="module")
def everything(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("everything")
    (folder / "recipe.yaml").write_text(EVERYTHING)
    train = "train", folder / "recipe.yaml", "--data", data, "--device", "cpu", "--out"
    kilonet(*train, folder / "run")
    return train, folder / "run"


@pytest.mark.slow
def test_everything_at_once_gives_the_same_bytes_on_three_ranks_and_across_a_resume(everything, run):
    train, alone = everything
    kilonet(*train, run, "-n", 3, "--stop-after", 6, "--workers", 1)
    kilonet(*train, run, "-n", 2)
    assert_same_run(run, alone)
    assert list_checkpoints(run)[-1].read_bytes() == list_checkpoints(alone)[-1].read_bytes()
    assert kilonet_json("replay", run, "--step", 11)["comparison"]["agreement"] == "identical"


@pytest.mark.slow
def test_the_mobile_networks_techniques_give_the_same_bytes_on_two_ranks_and_across_a_resume(everything, tmp_path):
    *train, out = everything[0]
    train += (
        "optimizer={name: rmsproptf, layer_decay: 0.8}",
        "schedule={name: exponential, decay_epochs: 0.6}",
        "augment={erase_mode: pixel, lighting: 0.1}",
        out,
    )
    kilonet(*train, tmp_path / "alone")
    kilonet(*train, tmp_path / "run", "--stop-after", 5)
    kilonet(*train, tmp_path / "run", "-n", 2)
    assert_same_run(tmp_path / "run", tmp_path / "alone")


@pytest.mark.slow
def test_the_average_is_validated_beside_the_weights_and_can_be_used(everything, data, tmp_path, finished_run):
    _, run = everything
    last = records(run, "val")[-1]
    kilonet("export", run, tmp_path / "ema.safetensors", "--which", "ema")
    losses = [
        kilonet_json("eval", model, "--data", data, "--device", "cpu")["loss"]
        for model in (run, tmp_path / "ema.safetensors")
    ]
    assert losses == [last["loss"], last["ema_loss"]] and last["loss"] != last["ema_loss"]
    with pytest.raises(api.InputError, match="holds no average"):
        api.load(finished_run, which="ema")


@pytest.mark.parametrize("name", ["sgd", "rmsproptf"])
def test_a_branch_cannot_take_another_optimisers_state(everything, run, name):
    train, parent = everything
    assert f"state of lamb, which {name} cannot use" in refusal(
        *train, run, "--from", parent, "epochs=4", f"optimizer.name={name}"
    )


def test_sizes_that_a_connected_layer_cannot_take_are_refused_at_the_start(data, run):
    model = "model=[{type: connected, outputs: classes}]"
    message = refusal(
        "train", "demo", "--data", data, "--out", run, model, "batch=4", "start_size=8", "--device", "cpu"
    )
    assert "images, not 8 x 8" in message and not run.exists()
