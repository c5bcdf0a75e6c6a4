"""Own losses, class weights, several labels, soft targets and distillation against PyTorch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from sklearn.utils.class_weight import compute_class_weight

import kilonet
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.backends.selection import open_backend
from kilonet.formats.criteria import with_criterion
from kilonet.formats.opening import open_snapshot
from kilonet.formats.snapshot import DataFingerprint, write_checkpoint
from kilonet.graph.ops import apply_mixup
from kilonet.runtime.replica import Replica
from tests.peers.test_modules import largest_error, state_of
from tests.support import own_code

CLASSES, IMAGES, SIZE, LR = ("ant", "bee", "cat", "dog", "eel"), 8, 12, 0.1
TAUGHT = ("fox", "eel", "Cat", "ant", "gnu", "dog", "bee")
TEACHER_ROWS, TEACHER_MEAN, TEACHER_STD = [3, 6, 2, 5, 1], [0.5, 0.4, 0.3], [0.5, 0.3, 0.2]
WEIGHTS = torch.tensor([0.5, 2, 1, 0, 3], dtype=torch.float64)
COUNTS = (1, 2, 4, 8, 16)


class Net(torch.nn.Module):
    def __init__(self, classes, width):
        super().__init__()
        torch.manual_seed(width)
        self.stem = torch.nn.Conv2d(3, width, 3, stride=2, padding=1, bias=False)
        self.norm = torch.nn.BatchNorm2d(width)
        self.conv = torch.nn.Conv2d(width, width, 3, padding=1)
        self.fc = torch.nn.Linear(width, classes)
        self.norm.running_mean.normal_(0, 0.2), self.norm.running_var.uniform_(0.2, 1), self.fc.weight.data.normal_()
        self.double()

    def forward(self, x):
        x = F.relu(self.norm(self.stem(x)))
        return self.fc((x + F.silu(self.conv(x))).mean((2, 3)))


def smoothed(targets, amount, choices=5):
    return (1 - amount) * targets + amount / choices


def focal(logits, targets):
    return -(targets * (1 - logits.softmax(1)) ** 2 * logits.log_softmax(1)).sum(1)


def sigmoid_focal(logits, targets, _):
    alpha, p = torch.linspace(0.2, 0.8, len(CLASSES)), logits.sigmoid()
    return -(alpha * targets * (1 - p) ** 1.5 * p.log() + (1 - alpha) * (1 - targets) * p**1.5 * (1 - p).log()).mean()


def divergence(logits, taught, temperature):
    soft = (logits / temperature).log_softmax(1), (taught / temperature).softmax(1)
    return temperature**2 * F.kl_div(*soft, reduction="batchmean")


def binary_divergence(logits, taught, temperature):
    both = (torch.stack([x, torch.zeros_like(x)], -1).flatten(0, 1) for x in (logits, taught))
    return divergence(*both, temperature)


def balanced():
    labels = np.repeat(range(len(COUNTS)), COUNTS)
    return torch.from_numpy(compute_class_weight("balanced", classes=np.unique(labels), y=labels))


def negatives_per_positive():
    return (20 - torch.tensor(COUNTS)) / torch.tensor(COUNTS)


def own(name):
    return f"{own_code.__file__}:{name}"


# The recipe's keys, and PyTorch's loss from the logits, the mixed targets and the teacher's logits.
CASES = {
    "focal": ({"loss": own("focal"), "label_smoothing": 0.1}, lambda x, t, _: focal(x, smoothed(t, 0.1)).mean()),
    "a slice of the classes": (
        {"loss": own("first_three")},
        lambda x, t, _: F.cross_entropy(x[:, :3], t[:, :3]) + 0.1 * x.square().mean(),
    ),
    "class weights": (
        {"class_weights": WEIGHTS.tolist(), "label_smoothing": 0.1},
        lambda x, t, _: F.cross_entropy(x, t, weight=WEIGHTS, label_smoothing=0.1),
    ),
    "balanced": ({"class_weights": "balanced"}, lambda x, t, _: F.cross_entropy(x, t, weight=balanced())),
    "weights by name with focal": (
        {"class_weights": {"ant": 0.5, "Bee": 2, "dog": 0, 4: 3}, "loss": own("focal")},
        lambda x, t, _: (focal(x, t) * (t @ WEIGHTS)).mean(),
    ),
    "weighted bce": (
        {"loss": "bce", "bce_threshold": 0.2, "class_weights": WEIGHTS.tolist()},
        lambda x, t, _: F.binary_cross_entropy_with_logits(x, (t > 0.2).double(), pos_weight=WEIGHTS),
    ),
    "several labels": ({"multi_label": True}, lambda x, t, _: F.binary_cross_entropy_with_logits(x, t)),
    "several labels, balanced": (
        {"multi_label": True, "class_weights": "balanced", "label_smoothing": 0.1},
        lambda x, t, _: F.binary_cross_entropy_with_logits(x, smoothed(t, 0.1, 2), pos_weight=negatives_per_positive()),
    ),
    "several labels, focal": ({"multi_label": True, "loss": own("sigmoid_focal")}, sigmoid_focal),
    "distillation": (
        {"distill": {}},
        lambda x, t, taught: 0.5 * F.cross_entropy(x, t) + 0.5 * divergence(x, taught, 1),
    ),
    "distillation with focal": (
        {"distill": {"weight": 0.7, "temperature": 3}, "loss": own("focal")},
        lambda x, t, taught: 0.3 * focal(x, t).mean() + 0.7 * divergence(x, taught, 3),
    ),
    "distillation of several labels": (
        {"distill": {"temperature": 2}, "multi_label": True},
        lambda x, t, taught: 0.5 * F.binary_cross_entropy_with_logits(x, t) + 0.5 * binary_divergence(x, taught, 2),
    ),
}


def snapshot_of(twin, names, path, **keys):
    keys |= {"model": own_code.__file__, "model_args": {"width": twin.fc.in_features}, "image_size": SIZE}
    path.write_text(yaml.safe_dump(keys | {"optimizer": {"weight_decay": 0}}, sort_keys=False))
    untrained = open_snapshot(str(path), may_be_untrained=True, classes=len(names))
    return replace(
        untrained, weights=state_of(twin), class_names=names, data=DataFingerprint(class_counts=COUNTS, images=20)
    )


def student_and_teacher(keys, folder):
    """kilonet's student, its twin, and the teacher's twin, which has other classes and another normalisation."""
    twin, teacher = Net(len(CLASSES), 8), Net(len(TAUGHT), 16).eval()
    if "distill" in keys:
        own_keys = {"mean": TEACHER_MEAN, "std": TEACHER_STD, "multi_label": "multi_label" in keys}
        write_checkpoint(folder / "teacher.safetensors", snapshot_of(teacher, TAUGHT, folder / "t.yaml", **own_keys))
        keys = keys | {"distill": keys["distill"] | {"teacher": "teacher.safetensors"}}
    return snapshot_of(twin, CLASSES, folder / "student.yaml", **keys), twin, teacher


def normalized(pixels, mean, std):
    return ((torch.from_numpy(pixels).double() / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)


def reference_step(loss_of, twin, teacher, pixels, targets, recipe):
    taught = teacher(normalized(pixels, TEACHER_MEAN, TEACHER_STD))[:, TEACHER_ROWS].detach()
    loss = loss_of(twin(normalized(pixels, recipe.mean, recipe.std)), torch.from_numpy(targets).double(), taught)
    twin.zero_grad()
    loss.backward()
    return loss.item(), {name: parameter.grad.numpy() for name, parameter in twin.named_parameters()}


def change_error(start, weights, twin):
    return largest_error(*({name: end[name] - start[name] for name in start} for end in (weights, state_of(twin))))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("device", "tolerance"), [("float64", 1e-5), ("cpu", 1e-4), ("cuda-emu", 1e-4)])
def test_five_updates_on_mixed_images(case, device, tolerance, tmp_path):
    keys, loss_of = CASES[case]
    student, twin, teacher = student_and_teacher(keys | {"augment": {"mixup": 1.0, "cutmix": 1.0}}, tmp_path)
    student, rng = with_criterion(student), np.random.default_rng(0)
    backend = CpuBackend(np.float64) if device == "float64" else open_backend(device, "fp32")
    replica, sgd = Replica(student.network, student.recipe, backend), torch.optim.SGD(twin.parameters(), LR, 0.9)
    replica.load(student.weights)
    for _ in range(5):
        images, rng_keys = (
            rng.integers(0, 256, (IMAGES, SIZE, SIZE, 3), np.uint8),
            rng.integers(0, 2**63, IMAGES, np.uint64),
        )
        labels = rng.integers(0, len(CLASSES), IMAGES)
        targets = np.eye(len(CLASSES))[labels]
        if student.recipe.multi_label:
            labels = targets = np.float32(rng.random(targets.shape) < 0.4)
        mixing, mixed = student.recipe.augment.mixup_params(rng_keys, SIZE, SIZE), np.empty_like(images)
        apply_mixup(images, mixing, mixed)
        targets = mixing[0, 0] * targets + (1 - mixing[0, 0]) * np.roll(targets, 1, 0)
        loss, _ = reference_step(loss_of, twin, teacher, mixed, targets, student.recipe)
        sgd.step()
        replica.accumulate(images, labels, rng_keys, IMAGES)
        replica.update(LR, 1)
        assert replica.totals().loss == pytest.approx(loss, rel=tolerance)
    error = change_error(student.weights, replica.weights(), twin)
    print(f"largest relative error {error}")
    assert error[0] < tolerance, error


@pytest.mark.parametrize("case", [*CASES, "plain"])
def test_a_models_gradients_and_steps_on_soft_targets(case, tmp_path):
    keys, loss_of = CASES.get(case, ({}, lambda x, t, _: F.cross_entropy(x, t)))
    student, twin, teacher = student_and_teacher(keys, tmp_path)
    model, sgd, rng = (
        kilonet.Model(student, "cpu"),
        torch.optim.SGD(twin.parameters(), LR, 0.9),
        np.random.default_rng(0),
    )
    for _ in range(5):
        pixels, targets = rng.integers(0, 256, (IMAGES, SIZE, SIZE, 3), np.uint8), rng.dirichlet([0.5] * 5, IMAGES)
        x = normalized(pixels, student.recipe.mean, student.recipe.std).numpy()
        loss, gradients = reference_step(loss_of, twin, teacher, pixels, targets, student.recipe)
        sgd.step()
        assert largest_error(model.gradients(x, targets), gradients)[0] < 1e-4
        assert model.train_step(x, targets, lr=LR) == pytest.approx(loss, rel=1e-4)
    assert change_error(student.weights, model.weights(), twin)[0] < 1e-4
