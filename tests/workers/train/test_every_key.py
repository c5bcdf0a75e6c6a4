"""Each recipe key, under each section name, changes a real run or is refused."""

from functools import cache
from itertools import count

import pytest
from PIL import Image

import kilonet as api
from kilonet.config.choices import KINDS
from kilonet.config.extensions import Distill
from kilonet.config.recipe import SECTIONS, Fusion, Recipe
from tests.support.commands import in_this_process, latest_tensors, records, saved_steps, success
from tests.support.datasets import write_folders

pytestmark = pytest.mark.slow

RECIPE = """\
model:
  - {type: convolutional, filters: 4, size: 3, padding: 1, batch_norm: true, activation: relu}
  - {type: convolutional, filters: 4, size: 3, padding: 1, stride: 2, activation: relu}
  - {type: convolutional, filters: 4, batch_norm: true, scale_init: 0}
  - {type: shortcut, from: -2, activation: relu}
  - {type: avgpool}
  - {type: connected, outputs: classes}
image_size: 8
epochs: 4
batch: 8
micro_batch: 4
max_bad_share: 0.2
"""
STOP = """\
import kilonet

class Stop(kilonet.Callback):
    def on_validation(self, validation):
        raise kilonet.StopTraining
"""
DARKNET = "interpolation=darknet", "augment.name=darknet"
STEPS = "schedule.policy=steps", "schedule.steps=[3]", "schedule.scales=[0.5]"

# For each key: a value other than the run's own, and then the keys without which it is refused.
SETTINGS = {
    "model": ["[{type: connected, outputs: classes}]"],
    "image_size": [10],
    "image_width": [12, *DARKNET],
    "channels": [1, *DARKNET],
    "start_size": [4],
    "grow_epochs": ["[0, 1]", "start_size=4"],
    "grow_step": [1, "start_size=4"],
    "val_size": [12],
    "val_resize": [14],
    "val_flip": ["true"],
    "val_stretch": ["true", "image_width=12", *DARKNET],
    "interpolation": ["bicubic"],
    "decoding": ["torchvision"],
    "mean": [0.3],
    "std": [0.5],
    "holdout": [0.2],
    "sampling": ["balanced"],
    "epochs": [2],
    "max_batches": [5],
    "batch": [4],
    "micro_batch": [2],
    "seed": [1],
    "label_smoothing": [0.1],
    "loss": ["bce"],
    "bce_threshold": [0.2, "loss=bce", "label_smoothing=0.1"],
    "class_weights": ["balanced"],
    "distill.teacher": ["0"],
    "distill.which": ["ema", "distill.teacher=averaged"],
    "distill.weight": [0.9, "distill.teacher=0"],
    "distill.temperature": [3, "distill.teacher=0"],
    "callbacks": ["stop.py:Stop"],
    "stochastic_depth": [0.5],
    "blurpool": ["true"],
    "zero_init": ["false"],
    "ema_decay": [0.9],
    "fit_classifier": ["true", "--init", "weights.safetensors"],
    "freeze": [0],
    "freeze_statistics": ["true", "--init", "weights.safetensors"],
    "statistics_momentum": [0.5],
    "reduce": ["bf16"],
    "gradient_bits": [16],
    "log_every": [1],
    "validate_every": [2],
    "checkpoint_every": [1],
    "checkpoint_minutes": [1e-9, "keep_checkpoints=20"],
    "keep_checkpoints": [20],
    "optimizer.lr": [0.03],
    "optimizer.base_batch": [16],
    "optimizer.lr_scaling": ["sqrt", "optimizer.base_batch=16"],
    "optimizer.weight_decay": [0.1],
    "optimizer.decay_all": ["true"],
    "optimizer.clip_norm": [0.01],
    "optimizer.layer_decay": [0.5],
    "optimizer.alpha": [0.5],
    "optimizer.momentum": [0.5],
    "optimizer.nesterov": ["true"],
    "optimizer.trust": [0.1],
    "optimizer.epsilon": [0.1],
    "optimizer.betas": ["[0.5, 0.9]"],
    "schedule.warmup_epochs": [1],
    "schedule.warmup_start": [0.9, "schedule.warmup_epochs=1"],
    "schedule.min_lr": [0.05],
    "schedule.milestones": ["[1]"],
    "schedule.factor": [0.5],
    "schedule.decay_epochs": [1],
    "schedule.decay_rate": [0.5],
    "schedule.power": [3],
    "schedule.policy": ["poly"],
    "schedule.burn_in": [4],
    "schedule.step": [2, "schedule.policy=sigmoid"],
    "schedule.scale": [0.5, "schedule.policy=step"],
    "schedule.steps": ["[5]", *STEPS],
    "schedule.scales": ["[0.1]", *STEPS],
    "schedule.gamma": [0.5, "schedule.policy=exp"],
    "schedule.cycle": [3, "schedule.policy=sgdr"],
    "schedule.cycle_factor": [1, "schedule.policy=sgdr", "schedule.cycle=3"],
    "augment.flip": ["false"],
    "augment.vflip": ["true"],
    "augment.rotate": [30],
    "augment.custom": ["upside_down.py:turn"],
    "augment.rand_magnitude": [9],
    "augment.rand_operations": [1, "augment.rand_magnitude=9"],
    "augment.rand_deviation": [3, "augment.rand_magnitude=9"],
    "augment.rand_probability": [1, "augment.rand_magnitude=9"],
    "augment.lighting": [0.5],
    "augment.erase_mode": ["pixel", "augment.erase=0.5"],
    "augment.trivial": ["true"],
    "augment.color_jitter": [0.4],
    "augment.erase": [0.5],
    "augment.mixup": [1],
    "augment.cutmix": [1],
    "augment.mix_probability": [0.5, "augment.mixup=1"],
    "augment.repeats": [2],
    "augment.crop_scale": ["[0.5, 1]"],
    "augment.crop_ratio": ["[1, 1]"],
    "augment.reduced_decoding": ["false"],
    "augment.min_crop": [12],
    "augment.max_crop": [12],
    "augment.angle": [20],
    "augment.aspect": [0.5],
    "augment.hue": [0.2],
    "augment.saturation": [2],
    "augment.exposure": [2],
}
# Under that one name, these need more.
IN_DARKNETS_SCHEDULE = {"schedule.min_lr": ["schedule.policy=poly"], "schedule.power": ["schedule.policy=poly"]}
# Alone, these act in another way or ask for what happens anyway.
ACCEPTED_ALONE = ("val_stretch", "checkpoint_minutes", "optimizer.lr_scaling")
FUSIONS_OF_TRANSFORMERS = ("tokens", "residuals", "epilogues", "biases")
# The last two have tests of their own, with other data and with the trackers.
TESTED_APART = ("precision", "max_bad_share", "multi_label", "track")


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Gives all that a run leaves but its settings, or else the message that refuses it."""
    folder, numbers = tmp_path_factory.mktemp("keys"), count()
    write_folders(folder / "data", train=(12, 8, 5))
    (folder / "data/train/red/cut.JPEG").write_bytes(b"\xff\xd8")
    Image.new("RGBA", (20, 20)).save(folder / "data/train/red/clear.png")
    (folder / "recipe.yaml").write_text(RECIPE)
    (folder / "upside_down.py").write_text("def turn(image, rng):\n    return image.rotate(180)\n")

    @cache
    def train(*arguments):
        run = folder / str(next(numbers))
        options = "--data", "data", "--out", run, "--device", "cpu", "--workers", 0
        done = in_this_process("train", "recipe.yaml", *options, *arguments, cwd=folder)
        if done.returncode:
            assert done.returncode == 2
            return done.stderr
        tensors = {name: values.tobytes() for name, values in latest_tensors(run).items()}
        return tensors, saved_steps(run), records(run, "val"), [record["step"] for record in records(run, "train")]

    (folder / "stop.py").write_text(STOP)
    train()
    api.train(folder / "recipe.yaml", folder / "data", folder / "averaged", {"ema_decay": 0.9}, device="cpu", workers=0)
    api.load(folder / "recipe.yaml", device="cpu", classes=3).save(folder / "weights.safetensors")
    return train


def keys_in(section):
    return list(dict.fromkeys(key for kind in KINDS[section].values() for key in kind.model_fields if key != "name"))


def assert_acts(train, key, *others):
    value, *needed = SETTINGS[key]
    needed += IN_DARKNETS_SCHEDULE.get(key, []) if "schedule.name=darknet" in others else []
    without, changed = train(*others, *needed), train(*others, *needed, f"{key}={value}")
    assert not isinstance(without, str) and not isinstance(changed, str), (without, changed)
    assert changed != without
    if needed and key not in ACCEPTED_ALONE:
        assert key in str(train(*others, f"{key}={value}"))[:300]


@pytest.mark.parametrize("key", [key for key in Recipe.model_fields if key not in (*SECTIONS, *TESTED_APART)])
def test_a_key_outside_the_sections(train, key):
    assert_acts(train, key)


@pytest.mark.parametrize("key", Distill.model_fields)
def test_a_key_of_distillation(train, key):
    assert_acts(train, f"distill.{key}")


def test_model_args(train):
    smaller = "model=resnet18", "epochs=1"
    assert train(*smaller, "model_args.activation=silu")[0] != train(*smaller)[0]
    assert "model_args.activation" in train("model_args.activation=silu")


@pytest.mark.parametrize(
    ("section", "name", "key"), [(own, name, key) for own in KINDS for name in KINDS[own] for key in keys_in(own)]
)
def test_a_key_under_a_name(train, section, name, key):
    named, path = f"{section}.name={name}", f"{section}.{key}"
    if key in KINDS[section][name].model_fields:
        falls_far = ["schedule.decay_rate=0.1"] if (name, key) == ("exponential", "min_lr") else []
        assert_acts(train, path, named, *falls_far)
    else:
        value = str(SETTINGS[path][0]).replace("false", "true")  # a key that is switched off is accepted
        assert f"{path}: has no effect here, as it needs {section}.name=" in train(named, f"{path}={value}")


@pytest.mark.parametrize("section", KINDS)
def test_each_name_gives_another_run(train, section):
    policy = {"darknet": ["schedule.policy=random"]} if section == "schedule" else {}
    runs = [train(f"{section}.name={name}", *policy.get(name, [])) for name in KINDS[section]]
    assert all(runs.count(run) == 1 and not isinstance(run, str) for run in runs)


def test_the_share_of_bad_images_and_the_precision(train):
    assert "max_bad_share" in train("max_bad_share=0")
    for device in ("cpu", "cuda-emu"):
        runs = [train(f"precision={name}", "epochs=1", "--device", device) for name in ("fp32", "bf16")]
        assert runs[0] != runs[1] and not any(isinstance(run, str) for run in runs)


@pytest.mark.parametrize("key", Fusion.model_fields)
def test_a_fusion_key_changes_the_plan(key):
    model = ("deit_tiny_patch16_224", "model_args.depth=2") if key in FUSIONS_OF_TRANSFORMERS else ("resnet50",)
    plans = (success("summary", *model, "--device", "cuda", "--json", f"fusion.{key}={on}") for on in (True, False))
    assert len(set(plans)) == 2
