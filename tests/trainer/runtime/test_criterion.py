"""Losses that are formulas, and teachers of each family, against NumPy and against the CPU in float64."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

from kilonet import Model
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.formats.criteria import with_criterion
from kilonet.formats.files import index_names
from kilonet.formats.snapshot import Snapshot, write_checkpoint
from kilonet.models.lookup import load_blueprint
from kilonet.runtime.costs import StepCosts
from kilonet.runtime.replica import Replica
from tests.support import own_code
from tests.support.devices import on_emulator_and_gpu, open_or_skip
from tests.support.networks import relative_error

CLASSES, IMAGES, SIZE = 11, 5, 32
TEACHERS = {
    "deit_tiny_patch16_224": "{depth: 1, embed_dim: 16, num_heads: 2}",
    "convnext_atto": "{depths: [1, 1], dims: [8, 16], ls_init_value: 1}",
    own_code.__file__: "{width: 24}",
}


def snapshot_of(model, *keys):
    blueprint = load_blueprint(model, [f"image_size={SIZE}", *keys])
    network, rng = blueprint.network(CLASSES), np.random.default_rng(0)
    weights = {name: w + rng.uniform(0, 0.3, w.shape) * (w.ndim == 1) for name, w in network.initial_weights(0).items()}
    weights[network.head[0]] = rng.normal(0, 0.5, weights[network.head[0]].shape)
    return Snapshot(network, blueprint.recipe, index_names(CLASSES), {n: np.float32(w) for n, w in weights.items()})


def student_of(teacher, folder, *keys):
    write_checkpoint(folder / "teacher.safetensors", teacher)
    return with_criterion(snapshot_of(own_code.__file__, f"distill.teacher={folder}/teacher.safetensors", *keys))


def loss_and_gradient(student, backend):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (IMAGES, SIZE, SIZE, 3), np.uint8)
    replica = Replica(student.network, student.recipe, backend)
    replica.load(student.weights)
    replica.accumulate(images, rng.integers(0, CLASSES, IMAGES), np.arange(IMAGES, dtype=np.uint64), IMAGES)
    gradient = np.concatenate([values.ravel() for values in replica.gradients().values()])
    replica.update(0.1, 1)
    return replica.totals().loss, gradient


@pytest.mark.parametrize("name", TEACHERS, ids=["deit", "convnext", "own"])
def test_a_teacher_gives_the_logits_that_it_gives_alone(name, tmp_path):
    teacher = snapshot_of(name, f"model_args={TEACHERS[name]}", "mean=0.3", "std=0.6")
    student = student_of(teacher, tmp_path, "distill={weight: 1, temperature: 2}", "freeze_statistics=true")
    pixels = np.random.default_rng(0).random((IMAGES, 3, SIZE, SIZE))

    def normalized(model):
        return (pixels - np.reshape(model.recipe.mean, (3, 1, 1))) / np.reshape(model.recipe.std, (3, 1, 1))

    taught, own = (log_softmax(Model(m, "cpu").logits(normalized(m)) / 2, axis=1) for m in (teacher, student))
    expected = 4 * (np.exp(taught) * (taught - own)).sum(axis=1).mean()
    assert expected > 0.1
    assert Model(student, "cpu").train_step(normalized(student), [0] * IMAGES, lr=0) == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("device", [("cpu", "bf16"), *on_emulator_and_gpu("bf16", "fp32")])
def test_each_device_agrees_with_float64(device, tmp_path):
    name = "deit_tiny_patch16_224"
    keys = f"loss={own_code.__file__}:focal", "class_weights={'3': 4}", "augment.mixup=1", "label_smoothing=0.1"
    student = student_of(snapshot_of(name, f"model_args={TEACHERS[name]}"), tmp_path, *keys)
    (loss, gradient), expected = (
        loss_and_gradient(student, b) for b in (open_or_skip(*device), CpuBackend(np.float64))
    )
    tolerance = 1e-4 if device[1] == "fp32" else 3e-2
    assert loss == pytest.approx(expected[0], rel=tolerance)
    assert relative_error(gradient, expected[1]) < tolerance


@pytest.mark.parametrize("device", ["cpu", "cuda-emu"])
def test_in_bf16_a_formula_is_as_exact_as_the_fused_loss(device):
    """Both get the same bf16 logits, so a formula that rounded anything to bf16 would be off by about 1e-3."""
    fused = snapshot_of(own_code.__file__, "label_smoothing=0.1")
    formula = with_criterion(replace(fused, recipe=fused.recipe.model_copy(update={"class_weights": (1.0,) * CLASSES})))
    losses = [loss_and_gradient(each, open_or_skip(device, "bf16"))[0] for each in (fused, formula)]
    assert losses[1] == pytest.approx(losses[0], rel=2e-6)


def test_a_teachers_activations_use_the_students_memory(tmp_path):
    student = student_of(snapshot_of(own_code.__file__), tmp_path)
    alone, target = snapshot_of(own_code.__file__), CpuBackend(np.float32).target
    taught, plain = (StepCosts(each.network, each.recipe, target).plan.arena_bytes for each in (student, alone))
    assert taught < 1.05 * plain
